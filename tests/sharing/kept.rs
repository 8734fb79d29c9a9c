//! Mappings outlast their blocks. They must show the right pages, and cost the exporter no memory.

use streampool::Backing;

use crate::actor::Command::*;
use crate::actor::Handle;
use crate::side::{Side, Stage, eventually};
use crate::{Cases, MIB, named};

pub const ALL: Cases<fn(&Stage)> = named![
    one_trim_gets_back_what_was_closed,
    a_trim_leaves_what_is_open_and_recalls_the_rest,
    each_importer_must_unmap_a_page,
    moved_and_replaced_pages_are_mapped_anew,
    kept_memory_serves_any_request_under_a_limit,
    a_dropped_pool_gets_its_memory_back,
];

/// Those that need real processes.
pub const APART: Cases<fn(&Stage)> = named![
    a_stopped_importers_pages_are_counted_and_usable,
    a_killed_importer_that_had_closed_costs_nothing,
    a_killed_exporters_pages_are_unmapped,
    later_messages_start_no_thread_and_make_no_socket,
    a_guest_opens_kept_pages_while_the_exporter_is_stopped,
    a_guests_block_waits_for_the_work_before_its_close,
    an_importer_with_few_addresses_keeps_nothing,
];

/// Hands over a block of `byte`s, which both sides then let go of. Neither waits for the other.
fn pass(exporter: &Side, importer: &Side, size: usize, byte: u8) {
    importer.open(0, &exporter.exported(0, size, byte));
    importer.holds(0, byte);
    importer.tell(Drop(0));
    importer.tell(Synchronize);
    exporter.tell(Drop(0));
}

/// The same, and waits until the exporter has heard of the close.
fn pass_and_settle(exporter: &Side, importer: &Side, size: usize, byte: u8) {
    pass(exporter, importer, size, byte);
    eventually("it comes back", || exporter.stats().exported == 0);
}

fn has_mappings(stage: &Stage, importer: &Side) -> Option<bool> {
    let on_host = stage.is_host().then(|| importer.ask::<[usize; 3]>(Resources)[1] > 0);
    on_host.or(stage.sim().map(|sim| sim.usage().held > 0))
}

fn one_trim_gets_back_what_was_closed(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    for (byte, size) in (1..).zip([4096, 5 * MIB, 40 * MIB].repeat(3)) {
        pass(&exporter, &importer, size, byte);
        assert_ne!(has_mappings(stage, &importer), Some(false));
        exporter.tell(EmptyCache);
        assert_eq!(exporter.stats().reserved, 0);
        assert_ne!(has_mappings(stage, &importer), Some(true));
    }
}

fn a_trim_leaves_what_is_open_and_recalls_the_rest(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    importer.open(1, &exporter.exported(1, 4096, 1));
    exporter.tell(Drop(1));
    pass(&exporter, &importer, 20 * MIB, 2);
    assert_eq!(exporter.trimmed().reserved, 2 * MIB);
    importer.holds(1, 1);
}

fn each_importer_must_unmap_a_page(stage: &Stage) {
    let (exporter, importers) = (stage.side(), [stage.side(), stage.side()]);
    for importer in &importers {
        pass_and_settle(&exporter, importer, 4 * MIB, 1);
    }
    assert_eq!(exporter.trimmed().reserved, 0);
    assert!(importers.iter().all(|importer| has_mappings(stage, importer) != Some(true)));
}

/// The limit makes pages move round the blocks that stay, and trims replace them.
fn moved_and_replaced_pages_are_mapped_anew(stage: &Stage) {
    let (exporter, importer) = (stage.side_with("limit=64MiB,slack=0"), stage.side());
    let mut open = [None; 4];
    for (step, byte) in (0..60).zip(1..) {
        let name = step * step / 3 % 4;
        if let Some(byte) = open[name].replace(byte) {
            importer.holds(name, byte);
            importer.tell(Drop(name));
            importer.tell(Synchronize);
            exporter.tell(Drop(name));
        }
        if step % 16 == 15 {
            exporter.tell(Trim);
        }
        let size = (3 + step * 7 % 9) * MIB;
        importer.open(name, &exporter.exported(name, size, byte));
        importer.holds(name, byte);
    }
    assert!(stage.backing == Backing::Slabs || !stage.moves_pages() || exporter.stats().moves > 0);
}

fn kept_memory_serves_any_request_under_a_limit(stage: &Stage) {
    let (exporter, importer) = (stage.side_with("limit=32MiB"), stage.side());
    for (byte, size) in (1..).zip([MIB, 32 * MIB, 3 * MIB, 4096, 32 * MIB]) {
        pass(&exporter, &importer, size, byte);
    }
    exporter.tell(AllocIsolated(1, 32 * MIB));
}

fn a_dropped_pool_gets_its_memory_back(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    pass_and_settle(&exporter, &importer, 4 * MIB, 1);
    exporter.tell(Pool(String::new()));
    eventually("it is released", || {
        exporter.tell(Synchronize);
        has_mappings(stage, &importer) != Some(true)
    });
}

fn a_stopped_importers_pages_are_counted_and_usable(stage: &Stage) {
    let (exporter, importer) = (stage.side_with("limit=16MiB"), stage.side());
    pass_and_settle(&exporter, &importer, 16 * MIB, 1);
    importer.stop();
    for _ in 0..2 {
        assert_eq!(exporter.trimmed().reserved, 16 * MIB);
    }
    exporter.filled(1, 16 * MIB, 2);
    importer.signal(libc::SIGCONT);
    importer.open(1, &exporter.ask(Export(1)));
    importer.holds(1, 2);
    importer.tell(Drop(1));
    exporter.tell(Drop(1));
    eventually("it all goes back", || exporter.trimmed().reserved == 0);
}

fn a_killed_importer_that_had_closed_costs_nothing(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    pass_and_settle(&exporter, &importer, 4 * MIB, 1);
    importer.kill();
    let stats = exporter.trimmed();
    assert_eq!((stats.reserved, stats.exported), (0, 0));
}

fn a_killed_exporters_pages_are_unmapped(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    let idle: [usize; 3] = importer.ask(Resources);
    pass_and_settle(&exporter, &importer, 4 * MIB, 1);
    exporter.kill();
    eventually("the importer has nothing", || importer.ask::<[usize; 3]>(Resources) == idle);
}

fn later_messages_start_no_thread_and_make_no_socket(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    let identities = || [&exporter, &importer].map(|side| side.ask::<Vec<String>>(Identities));
    pass_and_settle(&exporter, &importer, 4096, 1);
    let first = identities();
    assert!(first.iter().all(|it| !it.is_empty()));
    for byte in 2..5 {
        exporter.tell(Trim);
        pass_and_settle(&exporter, &importer, 4096, byte);
        assert_eq!(identities(), first);
    }
}

fn for_guest(exporter: &Side, size: usize, byte: u8) -> Option<Handle> {
    exporter.filled(0, size, byte);
    exporter.tell(Synchronize);
    exporter.ask(ExportForGuest(0))
}

/// Gives a guest's handle for a block whose pages the importer has kept. Slabs have none.
fn warm_for_guest(stage: &Stage, exporter: &Side, importer: &Side) -> Option<Handle> {
    pass_and_settle(exporter, importer, 4 * MIB, 1);
    let handle = for_guest(exporter, 4 * MIB, 2);
    assert_eq!(handle.is_none(), stage.backing == Backing::Slabs);
    handle
}

fn a_guest_opens_kept_pages_while_the_exporter_is_stopped(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    let Some(handle) = warm_for_guest(stage, &exporter, &importer) else { return };
    assert_eq!(exporter.ask::<Handle>(ExportForGuest(0)), handle);
    exporter.stop();
    importer.tell(OpenForGuest(0, handle));
    importer.holds(0, 2);
    // The guest would let the block be freed after the close, which the exporter must not overtake.
    importer.send(&Drop(0));
    assert_eq!(importer.answer(std::time::Duration::from_millis(100)), None);
    exporter.signal(libc::SIGCONT);
    importer.answer(std::time::Duration::from_secs(30)).unwrap().unwrap();

    // New pages at the same addresses are not taken for the old ones.
    exporter.tell(Drop(0));
    eventually("it all goes back", || exporter.trimmed().reserved == 0);
    importer.tell(OpenForGuest(0, for_guest(&exporter, 4 * MIB, 3).unwrap()));
    importer.holds(0, 3);
    importer.tell(Drop(0));
}

fn a_guests_block_waits_for_the_work_before_its_close(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    let Some(handle) = warm_for_guest(stage, &exporter, &importer) else { return };
    importer.tell(Many(vec![OpenForGuest(0, handle), Hold, Drop(0)]));
    exporter.tell(Drop(0));
    assert_eq!(exporter.trimmed().exported, 4 * MIB);
    importer.tell(Release);
    eventually("it all goes back", || exporter.trimmed().reserved == 0);
}

fn an_importer_with_few_addresses_keeps_nothing(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    importer.tell(LimitAddresses(1 << 46));
    for (byte, size) in (1..).zip([4096, 300 * MIB, 4096]) {
        pass(&exporter, &importer, size, byte);
        assert_ne!(has_mappings(stage, &importer), Some(true));
    }
}
