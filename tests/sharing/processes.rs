//! What needs real processes: kills, stops, forks, and what each one has open.

use std::time::Duration;

use crate::actor::Command::{self, *};
use crate::actor::Handle;
use crate::side::{Side, Stage, a_moment, eventually};
use crate::{Cases, MIB, named};

pub const ALL: Cases<fn(&Stage)> = named![
    a_killed_importers_bytes_are_never_reused,
    a_killed_importers_live_block_is_not_reused_either,
    mappings_outlive_a_killed_exporter,
    a_killed_exporter_leaves_no_queue_waiting,
    an_open_with_no_queue_waits_on_the_host,
    a_stopped_peer_stalls_nobody_else,
    a_forked_child_keeps_no_socket,
    nothing_listens_early_or_is_left_over,
    thousands_of_handles_are_open_at_once,
    synchronizing_sends_more_closes_than_the_socket_holds,
];

/// Sockets, shared memory files and threads.
fn resources(side: &Side) -> [usize; 3] {
    side.ask(Resources)
}

fn a_killed_importers_bytes_are_never_reused(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    exporter.filled(0, 4096, 1);
    let lost = exporter.filled(1, 4096, 2);
    let handle = exporter.ask(Export(0));
    importer.open(1, &exporter.ask(Export(1)));
    importer.open(0, &handle);
    importer.tell(Drop(0));
    eventually("one is closed", || !exporter.is_open(&handle));
    exporter.tell(Drop(1));
    let sockets = resources(&exporter)[0];
    importer.kill();
    eventually("the exporter knows", || resources(&exporter)[0] < sockets);

    assert_eq!(exporter.trimmed().exported, 2 * 4096);
    (2..40).for_each(|name| assert_ne!(exporter.filled(name, 4096, 3), lost));
    exporter.holds(0, 1);
    (2..40).chain([0]).for_each(|name| exporter.tell(Drop(name)));
    // The page is empty now, and goes back with no trim.
    exporter.tell(Synchronize);
    let stats = exporter.stats();
    assert_eq!((stats.exported, stats.reserved), (0, 0));
}

fn a_killed_importers_live_block_is_not_reused_either(stage: &Stage) {
    let (exporter, importer) = (stage.side_with("limit=8MiB"), stage.side());
    let handle = exporter.exported(0, 8 * MIB, 1);
    importer.open(0, &handle);
    importer.kill();
    eventually("the exporter knows", || exporter.try_to(IsOpen(handle.clone())).is_err());
    exporter.refuses(IsOpen(handle), "ImporterGone");
    exporter.holds(0, 1);
    exporter.tell(Drop(0));
    assert_eq!(exporter.stats().exported, 8 * MIB);
    // It fits only because the old pages go back to the driver.
    exporter.tell(Alloc(1, 8 * MIB));
    assert_eq!(exporter.stats().exported, 0);
    if stage.is_host() {
        exporter.holds(1, 0);
    }
}

fn mappings_outlive_a_killed_exporter(stage: &Stage) {
    let (exporter, importer, latecomer) = (stage.side(), stage.side(), stage.side());
    let (open, unopened) = (exporter.exported(0, 5 * MIB, 1), exporter.exported(1, 4096, 2));
    importer.open(0, &open);
    importer.holds(0, 1);
    exporter.kill();
    latecomer.refuses(Open(0, open.clone()), "ExporterGone");
    importer.refuses(Open(1, unopened), "ExporterGone");
    eventually("opening again fails too", || importer.try_to(OpenSync(open.clone())).is_err());
    importer.holds(0, 1);
    importer.tell(Fill(0, 3));
    importer.holds(0, 3);
    importer.tell(Drop(0));
    importer.tell(Synchronize);
}

fn a_killed_exporter_leaves_no_queue_waiting(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    exporter.filled(0, MIB, 1);
    exporter.tell(Hold);
    importer.open(0, &exporter.ask(Export(0)));
    assert!(!importer.ask::<bool>(IsIdle));
    exporter.kill();
    importer.refuses(Read(0), "Unfinished");
    eventually("it is reported", || importer.ask::<Vec<String>>(Reports) == ["Share(Unfinished)"]);
}

fn an_open_with_no_queue_waits_on_the_host(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    exporter.filled(0, MIB, 1);
    exporter.tell(Hold);
    importer.send(&OpenSync(exporter.ask(Export(0))));
    assert_eq!(importer.answer(Duration::from_millis(100)), None);
    exporter.tell(Release);
    importer.answer(Duration::from_secs(30)).unwrap().unwrap();
}

fn a_stopped_peer_stalls_nobody_else(stage: &Stage) {
    let (exporter, stopped, importer) = (stage.side(), stage.side(), stage.side());
    // It is owed more messages than its socket holds.
    exporter.tell(Many((0..600).flat_map(|name| [Alloc(name, 4096), Fill(name, 1)]).collect()));
    exporter.tell(Hold);
    let handles: Vec<Handle> = exporter.ask(Many((0..600).map(Export).collect()));
    stopped.tell(Many(handles.into_iter().enumerate().map(|(name, it)| Open(name, it)).collect()));
    importer.open(1, &stopped.exported(1000, 4096, 2));
    stopped.signal(libc::SIGSTOP);
    a_moment();
    exporter.tell(Release);

    let handle = exporter.exported(1, MIB, 3);
    importer.tell(Drop(1));
    importer.open(0, &handle);
    stopped.signal(libc::SIGCONT);
    importer.holds(0, 3);
    importer.tell(Drop(0));
    eventually("it is closed", || !exporter.is_open(&handle));
    stopped.holds(599, 1);
}

fn a_forked_child_keeps_no_socket(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    // The driver may have sockets of its own.
    let before = [&exporter, &importer].map(|side| resources(side)[0]);
    let (theirs, ours) = (importer.exported(5, 4096, 2), exporter.exported(0, MIB, 1));
    importer.open(0, &ours);
    exporter.open(5, &theirs);
    importer.holds(0, 1);
    assert_eq!(resources(&importer)[0], before[1] + 3);
    assert_eq!(importer.ask::<usize>(Fork), before[1]);

    // The child has dropped its copies, which changes nothing for the parent.
    a_moment();
    assert!(exporter.is_open(&ours));
    importer.holds(0, 1);
    exporter.holds(5, 2);
    // Nor does it hide the parent's death.
    importer.kill();
    eventually("the exporter knows", || exporter.try_to(IsOpen(ours.clone())).is_err());
}

fn nothing_listens_early_or_is_left_over(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    let (idle, [sockets, ..]) = (resources(&importer), resources(&exporter));
    exporter.filled(0, 20 * MIB, 1);
    assert_eq!((resources(&exporter)[0], resources(&exporter)[2]), (sockets, 0));
    let handle = exporter.ask(Export(0));
    let listening = resources(&exporter);
    assert_eq!(listening[0], sockets + 1);
    for _ in 0..3 {
        importer.open(0, &handle);
        assert_ne!(resources(&importer), idle);
        importer.tell(Drop(0));
        eventually("it is closed", || !exporter.is_open(&handle));
    }
    // A connection keeps its latest descriptor, which only the host's back end gives such a name.
    let connected = resources(&exporter);
    assert_eq!(connected[..2], [sockets + 2, listening[1] + usize::from(stage.is_host())]);
    let latecomer = stage.side();
    latecomer.open(0, &handle);
    drop(latecomer);
    eventually("one connection is left", || resources(&exporter)[..2] == connected[..2]);
    drop(exporter);
    eventually("the importer has nothing", || resources(&importer) == idle);
}

fn thousands_of_handles_are_open_at_once(stage: &Stage) {
    const BLOCKS: usize = 2000;
    let (exporter, importer) = (stage.side(), stage.side());
    exporter.tell(LimitFiles(256));
    importer.tell(LimitFiles(256));
    let each = |command: &dyn Fn(usize) -> Command| Many((0..BLOCKS).map(command).collect());
    exporter.tell(each(&|name| Many(vec![Alloc(name, 4096 + name), Fill(name, name as u8)])));
    let handles: Vec<Handle> = exporter.ask(each(&Export));
    importer.tell(each(&|name| Open(name, handles[name].clone())));
    exporter.tell(each(&Drop));
    (0..BLOCKS).step_by(97).for_each(|name| importer.holds(name, name as u8));
    // So that all the closes fall due at once, which is more than the socket holds.
    importer.tell(Hold);
    importer.tell(Fill(0, 0));
    importer.tell(each(&Drop));
    importer.tell(Release);
    eventually("all come back", || exporter.stats().exported == 0);
    assert_eq!(exporter.trimmed().reserved, 0);
}

fn synchronizing_sends_more_closes_than_the_socket_holds(stage: &Stage) {
    const BLOCKS: usize = 600;
    let (exporter, importer) = (stage.side(), stage.side());
    let each = |command: &dyn Fn(usize) -> Command| Many((0..BLOCKS).map(command).collect());
    exporter.tell(each(&|name| Alloc(name, 4096)));
    let handles: Vec<Handle> = exporter.ask(each(&Export));
    importer.tell(each(&|name| Open(name, handles[name].clone())));
    importer.tell(Synchronize);
    exporter.signal(libc::SIGSTOP);
    // Closes that fall due together would share a message.
    importer.send(&each(&|name| Many(vec![Drop(name), Synchronize])));
    // The importer ends as soon as that returns.
    if importer.answer(Duration::from_millis(500)).is_none() {
        exporter.signal(libc::SIGCONT);
        importer.answer(Duration::from_secs(30)).unwrap().unwrap();
    }
    importer.kill();
    exporter.signal(libc::SIGCONT);
    handles.iter().for_each(|handle| eventually("it is closed", || !exporter.is_open(handle)));
}
