//! What holds between any exporter and importer. The importer is made last, so that it goes first.

use crate::actor::Command::*;
use crate::actor::Handle;
use crate::side::{Stage, a_moment, eventually};
use crate::{Cases, MIB, named};

pub const ALL: Cases<fn(&Stage)> = named![
    both_sides_see_the_same_bytes,
    a_block_of_many_pages_opens_whole,
    a_widely_aligned_block_opens_at_its_start,
    the_importers_queue_waits_for_the_exporters_writes,
    a_freed_block_waits_for_the_close_and_the_work_before_it,
    an_open_block_stays_put_under_pressure,
    opens_are_counted,
    a_block_that_stays_open_is_handed_over_again_and_again,
    blocks_on_one_page_share_its_mapping,
    a_withdrawn_or_freed_handle_is_stale,
    an_isolated_block_has_its_memory_to_itself,
];

fn both_sides_see_the_same_bytes(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    for (name, size) in [1, 4096, MIB + 1, 5 * MIB].into_iter().enumerate() {
        exporter.filled(100 + name, size, 1);
        let handle = exporter.exported(name, size, 2);
        importer.open(name, &handle);
        importer.holds(name, 2);
        importer.tell(Fill(name, 3));
        assert!(exporter.is_open(&handle));
        importer.tell(Drop(name));
        eventually("it is closed", || !exporter.is_open(&handle));
        exporter.holds(name, 3);
        exporter.holds(100 + name, 1);
    }
}

/// More pages than one message has descriptors.
fn a_block_of_many_pages_opens_whole(stage: &Stage) {
    let (exporter, importer) = (stage.side_with("slack=0"), stage.side());
    importer.open(0, &exporter.exported(0, 140 * MIB, 7));
    importer.holds(0, 7);
}

fn a_widely_aligned_block_opens_at_its_start(stage: &Stage) {
    let (exporter, importer) = (stage.side_with("alignment=2MiB"), stage.side());
    for name in 0..3 {
        importer.open(name, &exporter.exported(name, 3 * MIB, 7));
        importer.holds(name, 7);
    }
}

fn the_importers_queue_waits_for_the_exporters_writes(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    exporter.filled(0, 3 * MIB, 1);
    exporter.tell(Hold);
    exporter.tell(Fill(0, 2));
    let handle = exporter.ask(Export(0));
    importer.open(0, &handle);
    a_moment();
    assert!(!importer.ask::<bool>(IsIdle));
    exporter.tell(Release);
    importer.holds(0, 2);
}

fn a_freed_block_waits_for_the_close_and_the_work_before_it(stage: &Stage) {
    const SIZE: usize = 4 * MIB;
    let (exporter, importer) = (stage.side(), stage.side());
    let addr = exporter.filled(0, SIZE, 1);
    importer.open(0, &exporter.ask(Export(0)));
    exporter.tell(Drop(0));
    importer.holds(0, 1);
    importer.tell(Hold);
    importer.tell(Fill(0, 2));
    importer.tell(Drop(0));
    a_moment();
    let stats = exporter.trimmed();
    assert_eq!((stats.used, stats.pending, stats.exported), (0, SIZE, SIZE));
    assert!(exporter.filled(1, SIZE, 3).abs_diff(addr) >= SIZE);

    importer.tell(Release);
    eventually("it comes back", || exporter.stats().exported == 0);
    exporter.holds(1, 3);
    exporter.tell(Drop(1));
    assert_eq!(exporter.trimmed().reserved, 0);
}

fn an_open_block_stays_put_under_pressure(stage: &Stage) {
    let (exporter, importer) = (stage.side_with("limit=16MiB"), stage.side());
    importer.open(0, &exporter.exported(0, 8 * MIB, 1));
    exporter.tell(Drop(0));
    for size in [2, 8, 4, 8] {
        exporter.filled(1, size * MIB, 2);
        exporter.tell(Drop(1));
    }
    exporter.refuses(Alloc(1, 16 * MIB), "8.0 MiB exported");
    exporter.refuses(Alloc(1, 16 * MIB), "close exported blocks");
    importer.holds(0, 1);
    importer.tell(Drop(0));
    eventually("it all fits", || exporter.try_to(Alloc(1, 16 * MIB)).is_ok());
}

fn opens_are_counted(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    let (first, second) = (exporter.exported(0, 3 * MIB, 1), exporter.ask::<Handle>(Export(0)));
    assert_ne!(first, second);
    let addr = importer.open(0, &first);
    assert_eq!((importer.open(1, &first), importer.open(2, &second)), (addr, addr));
    importer.tell(Drop(0));
    importer.tell(Drop(2));
    importer.tell(Synchronize);
    a_moment();
    assert!(exporter.is_open(&first));
    importer.holds(1, 1);
    importer.tell(Drop(1));
    eventually("it is closed", || !exporter.is_open(&first));
    importer.open(0, &first);
    importer.holds(0, 1);
}

fn a_block_that_stays_open_is_handed_over_again_and_again(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    let first = exporter.exported(0, 4096, 0);
    let addr = importer.open(0, &first);
    exporter.tell(Withdraw(first.clone()));
    for frame in 1..20 {
        exporter.tell(Fill(0, frame));
        assert_eq!(importer.open(1, &exporter.ask(Export(0))), addr);
        importer.holds(1, frame);
    }
    // Only the latest handles are remembered.
    importer.refuses(Open(2, first), "Stale");
    exporter.tell(Drop(0));
    importer.tell(Drop(1));
    importer.holds(0, 19);
    assert_eq!(exporter.stats().exported, 4096);
    importer.tell(Drop(0));
    eventually("it comes back", || exporter.stats().exported == 0);
}

fn blocks_on_one_page_share_its_mapping(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    let addrs = [0, 1].map(|name| exporter.filled(name, 4096, name as u8));
    assert_eq!(addrs[0] + 4096, addrs[1]);
    let mapped = || stage.sim().map(|sim| sim.usage().mappings + sim.usage().slabs);
    let before = mapped();
    let opened = [0, 1].map(|name| importer.open(name, &exporter.ask(Export(name))));
    assert_eq!((opened[0] + 4096, mapped()), (opened[1], before.map(|count| count + 1)));
    importer.tell(Drop(0));
    importer.tell(Synchronize);
    importer.holds(1, 1);
    importer.tell(Drop(1));
    importer.tell(Synchronize);
    assert_eq!(importer.open(0, &exporter.ask(Export(0))), opened[0]);
    assert_eq!(mapped(), before.map(|count| count + 1));
}

fn a_withdrawn_or_freed_handle_is_stale(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    let (first, second) = (exporter.exported(0, 4096, 1), exporter.ask::<Handle>(Export(0)));
    importer.open(0, &second);
    exporter.tell(Withdraw(first.clone()));
    exporter.refuses(Withdraw(first.clone()), "Stale");
    importer.refuses(Open(1, first), "Stale");
    exporter.tell(Withdraw(second));
    importer.holds(0, 1);

    let freed = exporter.exported(1, 8192, 2);
    exporter.tell(Withdraw(exporter.ask(Export(1))));
    exporter.tell(Drop(1));
    // A new block at the same address does not revive it.
    exporter.exported(1, 8192, 3);
    importer.refuses(Open(1, freed), "Stale");
}

fn an_isolated_block_has_its_memory_to_itself(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    exporter.filled(0, 4096, 1);
    let before = exporter.stats().reserved;
    let addr: usize = exporter.ask(AllocIsolated(1, 100));
    let stats = exporter.stats();
    assert_eq!((stats.reserved, stats.used), (before + 2 * MIB, 4096 + 2 * MIB));
    assert!(!(addr..addr + 2 * MIB).contains(&exporter.filled(2, 4096, 2)));
    importer.open(1, &exporter.ask(Export(1)));
    importer.holds(1, 0);
    exporter.tell(Drop(1));
    importer.tell(Drop(1));
    eventually("it goes back with no trim", || {
        exporter.tell(Synchronize);
        exporter.stats().reserved == before
    });
}
