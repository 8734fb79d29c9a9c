//! What memory holds.

use streampool_pool::backend::{Driver, MemorySpec};
use streampool_pool::{Advice, MemoryKind};
use streampool_sim::ViolationKind;

use crate::{PAGE, Rig};

#[test]
fn random_transfers_match_a_plain_array() {
    const HALF: usize = 300;
    let (rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(1));
    let host = rig.driver.provider(MemorySpec::new(MemoryKind::Host)).unwrap().alloc(2 * HALF);
    // The second range straddles two mappings, whose ends are not physical neighbours.
    let bases = [rig.slab, rig.aliased_page().1.offset(PAGE - HALF), host.unwrap()];
    let mut model = bases.map(|base| rig.read(base, 2 * HALF));
    for _ in 0..2000 {
        let (to, at, len) = (rng.usize(..3), rng.usize(..HALF), rng.usize(..HALF));
        let (from, offset) = ((to + rng.usize(1..3)) % 3, rng.usize(..HALF));
        let (dst, mut bytes) = (bases[to].offset(at), vec![rng.u8(..); len]);
        match rng.u8(..3) {
            0 => raw!(rig.driver.fill(rig.a, dst, *bytes.first().unwrap_or(&0), len)),
            1 => {
                rng.fill(&mut bytes);
                // SAFETY: the bytes outlive the copy, which runs at once.
                unsafe { rig.driver.upload(rig.a, dst, bytes.as_ptr(), len) }
            }
            _ => {
                bytes.copy_from_slice(&model[from][offset..][..len]);
                raw!(rig.driver.copy(rig.a, dst, bases[from].offset(offset), len))
            }
        }
        .unwrap();
        model[to][at..][..len].copy_from_slice(&bytes);
        assert_eq!(rig.read(bases[to], 2 * HALF), model[to]);
    }
    // SAFETY: it is host memory, and no work is left on it.
    assert_eq!(unsafe { std::slice::from_raw_parts(bases[2].as_ptr::<u8>(), 2 * HALF) }, model[2]);
    rig.clean();
}

#[test]
fn contents_belong_to_the_page() {
    let rig = Rig::new();
    let (_, first, second) = rig.aliased_page();
    raw!(rig.driver.fill(rig.a, first, 7, 2).unwrap());
    assert_eq!(rig.read(second, 3), [7, 7, 0xA5]);
}

#[test]
fn a_whole_device_can_be_filled_and_copied() {
    const HALF: usize = 39 << 30;
    let rig = Rig::new();
    let base = rig.provider.alloc(2 * HALF).unwrap();
    raw! {
        rig.driver.fill(rig.a, base, 9, HALF).unwrap();
        rig.driver.copy(rig.a, base.offset(HALF), base, HALF).unwrap();
    }
    assert_eq!(rig.read(base.offset(2 * HALF - 1), 1), [9]);
    assert_eq!(rig.provider.memory_info().unwrap().free, (2 << 30) - PAGE);
}

#[test]
fn advice_is_read_back_and_needs_shared_memory() {
    let rig = Rig::new();
    let ptr = rig.driver.provider(MemorySpec::new(MemoryKind::Shared)).unwrap().alloc(64).unwrap();
    let advise = |ptr, len, flag| raw!(rig.driver.hints().unwrap().advise(rig.a, ptr, len, flag));
    advise(ptr, 32, Advice::SET_READ_MOSTLY).unwrap();
    advise(ptr, 64, Advice::SET_PREFERRED_LOCATION).unwrap();
    advise(ptr, 16, Advice::CLEAR_READ_MOSTLY).unwrap();
    let (one, both) =
        (Advice::SET_PREFERRED_LOCATION, Advice::SET_PREFERRED_LOCATION | Advice::SET_READ_MOSTLY);
    assert_eq!([0, 16, 32].map(|at| rig.sim.advice(ptr.offset(at))), [one, both, one]);
    advise(rig.slab, 1, Advice::SET_READ_MOSTLY).unwrap_err();
    rig.caught(ViolationKind::BadCall);
}
