//! What the plug-ins ask of a pool: its layout, and a limit that only stops growth.

use streampool_pool::Backing;
use streampool_pool::internal::{PoolInternals, Segment};

use crate::{MIB, Rig, stalled};

#[test]
fn segments_add_up_to_what_is_reserved_and_hold_the_live_blocks() {
    for backing in [Backing::Pages, Backing::Slabs] {
        let rig = Rig::new(stalled(), |pool| pool.backing(backing));
        let queues = rig.queues::<1>();
        let mut kept = rig.checkerboard(&queues, 16, 8 * MIB);
        kept.extend(rig.checkerboard(&queues, 16, 4096));
        kept.push((0, rig.alloc(&queues[0], 48 * MIB)));
        let segments = rig.pool.segments().unwrap();
        let bytes: usize = segments.iter().map(|segment| segment.range.len()).sum();
        assert_eq!(bytes, rig.pool.stats().reserved);
        for (_, block) in kept {
            let block = block.ptr.addr()..block.ptr.addr() + block.len;
            let holds = |it: &&Segment| it.range.start <= block.start && block.end <= it.range.end;
            assert_eq!(segments.iter().find(holds).unwrap().small, block.len() == 4096);
        }
    }
}

#[test]
fn a_growth_limit_below_the_live_bytes_only_stops_growth() {
    let rig = Rig::new(stalled(), |pool| pool);
    let [queue] = rig.queues();
    let [first, _second] = [(); 2].map(|()| rig.alloc(&queue, 64 * MIB));
    rig.pool.limit_growth(Some(96 * MIB)).unwrap();
    rig.refusal(&queue, 16 * MIB);
    rig.free(&queue, first);
    rig.alloc(&queue, 16 * MIB);
    rig.pool.limit_growth(None).unwrap();
    rig.alloc(&queue, 256 * MIB);
}
