//! Running out of descriptors or patience, on the host.

use libtest_mimic::Trial;
use streampool::Backing;

use crate::actor::Command::*;
use crate::side::{Stage, Venue, eventually};
use crate::{MIB, plain};

pub fn trials() -> [Trial; 2] {
    let on_host = |name: &str, case: fn(&Stage)| {
        let run = move || Stage::run(Venue::Processes("host"), Backing::Pages, case);
        plain(format!("limits::{name}"), run)
    };
    [
        on_host("too_few_descriptors_fail_one_open", too_few_descriptors_fail_one_open),
        // It takes ten seconds.
        on_host("a_stopped_exporter_times_out", a_stopped_exporter_times_out)
            .with_ignored_flag(true),
    ]
}

fn too_few_descriptors_fail_one_open(stage: &Stage) {
    let (exporter, importer) = (stage.side_with("slack=0"), stage.side());
    exporter.tell(Alloc(0, 128 * MIB));
    let (large, small): (Vec<u8>, _) = (exporter.ask(Export(0)), exporter.exported(1, 100, 1));
    importer.open(1, &small);
    importer.tell(LimitFiles(32));
    importer.refuses(Open(0, large.clone()), "Too many open files");
    eventually("its hold ends", || !exporter.is_open(&large));
    assert!(exporter.is_open(&small));
    importer.holds(1, 1);
}

fn a_stopped_exporter_times_out(stage: &Stage) {
    let (exporter, importer) = (stage.side(), stage.side());
    let handles = [0, 1, 2].map(|name| exporter.exported(name, MIB, name as u8));
    importer.open(0, &handles[0]);
    exporter.signal(libc::SIGSTOP);
    crate::side::a_moment();
    importer.refuses(Open(1, handles[1].clone()), "Timeout");
    exporter.signal(libc::SIGCONT);
    // The late answer is not taken for this one's, and its hold is ended.
    importer.open(2, &handles[2]);
    importer.holds(2, 2);
    assert_eq!(handles.map(|handle| exporter.is_open(&handle)), [true, false, true]);
}
