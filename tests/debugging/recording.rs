//! What a recording holds, and what becomes of its file.

use std::collections::HashSet;
use std::fs;

use streampool::sim::{CaptureMode, Sim};
use streampool::{GraphMemory, MemoryKind, On, Pool, start_recording, stop_recording};

use crate::{Rig, apart};

const HEADER: &str = "op,id,bytes,stream,pool,line,tag\n";

/// Runs `body` apart, and compares the rows of `run.csv`, where `P` is the first pool.
#[track_caller]
fn expect(settings: &str, rows: &str, body: impl FnOnce()) {
    let Some(ended) = apart(settings, body) else { return };
    assert_eq!(ended.said(), "");
    let rows = rows.split_whitespace().map(|row| row.replace('P', "sim:0/device/1") + ",,\n");
    assert_eq!(ended.file("run.csv"), HEADER.to_owned() + &rows.collect::<String>());
}

fn rig() -> Rig {
    Rig::stalled(Sim::builder().devices(2), "")
}

fn cycle(rig: &Rig, size: usize) {
    drop(rig.pool.alloc(&rig.queues::<1>()[0], size).unwrap());
}

#[test]
fn uses_and_waits_are_recorded_and_failed_calls_are_not() {
    let rows = "alloc,1,100,0,P record,2,,0, wait,2,,1, use,1,,1, free,1,100,0,
                alloc,3,200,1,P record,4,,1, wait,4,,0, record,5,,0, free,3,200,0,";
    expect("record=run.csv", rows, || {
        let rig = rig();
        let ([a, b], pool) = (rig.queues(), &rig.pool);
        let ptr = pool.alloc_raw(&a, 100).unwrap();
        b.wait(&a.record().unwrap()).unwrap();
        pool.record_use(&b, ptr.offset(50)).unwrap();
        pool.alloc_raw(&a, 1 << 50).unwrap_err();
        pool.alloc_raw(&a, 0).unwrap();
        // SAFETY: an interior pointer is refused.
        unsafe { pool.free_raw(&a, ptr.offset(1)).unwrap_err() };
        // SAFETY: the block is live, and has no work.
        unsafe { pool.free_raw(&a, ptr).unwrap() };
        // SAFETY: a second free is refused.
        unsafe { pool.free_raw(&a, ptr).unwrap_err() };
        let (ptr, ready) = pool.alloc_raw_after(&b, 200, &[]).unwrap();
        // SAFETY: the free waits for the allocation.
        unsafe { pool.free_raw_after(&a, ptr, &[ready]).unwrap() };
    });
}

#[test]
fn a_recording_starts_with_the_live_blocks_and_forgets_earlier_events() {
    let rows = "alloc,1,10,none,P alloc,2,20,0,P alloc,3,40,0,P free,2,20,0,";
    expect("", rows, || {
        let rig = rig();
        let ([queue], pool) = (rig.queues(), &rig.pool);
        let _idle = pool.alloc_sync(10).unwrap();
        let early = pool.alloc(&queue, 20).unwrap();
        drop(pool.alloc(&queue, 3000).unwrap());
        start_recording("first.csv").unwrap();
        let event = queue.record().unwrap();
        stop_recording().unwrap();

        start_recording("run.csv").unwrap();
        queue.wait(&event).unwrap();
        let late = pool.alloc(&queue, 40).unwrap();
        drop(early);
        stop_recording().unwrap();
        drop(late);
    });
}

#[test]
fn every_sort_of_queue_has_its_stream() {
    let rows = "alloc,1,8,0,P free,1,8,0, alloc,2,8,0,P free,2,8,0, alloc,3,8,1,P free,3,8,1,
                alloc,4,8,2,P free,4,8,2, alloc,5,8,3,P free,5,8,3,
                alloc,6,8,none,P free,6,8,none, alloc,7,8,none,P free,7,8,idle,
                alloc,8,8,4,P free,8,8,4,";
    expect("record=run.csv", rows, || {
        let rig = rig();
        let (device, pool, sim) = (&rig.device, &rig.pool, rig.sim());
        // SAFETY: the block is fresh.
        let cycle = |on: On| unsafe { pool.free_raw(on, pool.alloc_raw(on, 8).unwrap()) }.unwrap();
        // SAFETY: the stream is never destroyed.
        let bare = unsafe { On::bare(device, sim.create_stream(0)) };
        let per_thread = || cycle(On::per_thread(device).unwrap());
        cycle(bare);
        cycle(bare);
        per_thread();
        std::thread::scope(|scope| _ = scope.spawn(per_thread));
        cycle((&device.default_queue().unwrap()).into());
        cycle(On::no_queue());
        // SAFETY: the block is fresh, and on no queue.
        unsafe { pool.free_idle(pool.alloc_raw(On::no_queue(), 8).unwrap()) }.unwrap();

        let ([queue], memory) = (rig.queues(), GraphMemory::new(device));
        let _capture = memory.announce(&queue).unwrap();
        // SAFETY: the test has only device memory.
        unsafe { sim.begin_capture(&queue, CaptureMode::Global) };
        cycle((&queue).into());
        assert!(sim.end_capture(&queue).is_some());
    });
}

#[test]
fn pools_and_devices_are_named_and_the_checker_s_own_work_is_left_out() {
    let rows = "alloc,1,8,0,sim:0/host/2 alloc,2,16,1,sim:1/device/4 use,2,,0,
                free,2,16,1, free,1,8,0,";
    expect("record=run.csv,check=true", rows, || {
        let devices = Sim::builder().devices(2).build().platform().devices();
        let [a, b] = [0, 1].map(|at| devices[at].create_queue().unwrap());
        let _first = devices[0].default_pool(MemoryKind::Host).unwrap().alloc(&a, 8).unwrap();
        let second = Pool::builder(&devices[1]).build().unwrap().alloc(&b, 16).unwrap();
        second.record_use(&a).unwrap();
    });
}

#[test]
fn a_killed_process_leaves_every_row() {
    let Some(ended) = apart("record=run.csv", || {
        cycle(&rig(), 8);
        // SAFETY: it has no preconditions.
        unsafe { libc::raise(libc::SIGKILL) };
    }) else {
        return;
    };
    assert_eq!(ended.output.status.code(), None);
    assert_eq!(
        ended.file("run.csv"),
        format!("{HEADER}alloc,1,8,0,sim:0/device/1,,\nfree,1,8,0,,,\n")
    );
}

#[test]
fn a_forked_child_writes_a_file_of_its_own() {
    let Some(ended) = apart("record=run.csv", || {
        let parent = rig();
        let inherited = parent.pool.alloc_sync(8).unwrap();
        // SAFETY: this process runs one case, so no other thread holds a lock.
        match unsafe { libc::fork() } {
            0 => {
                drop(inherited);
                cycle(&rig(), 16);
                // SAFETY: it has no preconditions.
                unsafe { libc::_exit(0) }
            }
            child => {
                // SAFETY: the status may be null.
                assert_eq!(unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) }, child);
                fs::rename(format!("run.{child}.csv"), "child.csv").unwrap();
            }
        }
    }) else {
        return;
    };
    assert!(ended.said().starts_with("streampool: run.csv exists, so recording to run."));
    let file = |size, stream, pool| {
        format!(
            "{HEADER}alloc,1,{size},{stream},sim:0/device/{pool},,\nfree,1,{size},{stream},,,\n"
        )
    };
    assert_eq!(ended.file("run.csv"), file(8, "none", 1));
    assert_eq!(ended.file("child.csv"), file(16, "0", 2));
}

#[test]
fn no_file_is_ever_overwritten() {
    let body = || {
        let own = format!("run.{}.csv", std::process::id());
        ["run.csv", &own].iter().for_each(|name| fs::write(name, "kept").unwrap());
        let refusal = |path| start_recording(path).unwrap_err().to_string();
        assert!(refusal("run.csv").contains("cannot create run.csv: File exists"));
        assert!(refusal("no/run.csv").contains("No such file"));
        assert!(refusal("run.csv.gz").contains("plain text"));
        cycle(&rig(), 8);
        assert!(refusal("other.csv").contains("already recording to run."));
        assert!(["run.csv", &own].iter().all(|name| fs::read(name).unwrap() == b"kept"));
        assert!(fs::read_to_string(own.replace(".csv", "-1.csv")).unwrap().contains("free,1,8"));

        stop_recording().unwrap();
        cycle(&rig(), 8);
        assert_eq!(fs::read_dir(".").unwrap().count(), 3, "the environment starts it only once");
    };
    apart("record=run.csv", body).inspect(|ended| _ = ended.said());
}

#[test]
fn a_path_that_cannot_be_written_is_an_error_from_the_first_pool() {
    let body = || {
        fs::create_dir("folder").unwrap();
        let error = Pool::builder(&Sim::new().platform().device(0).unwrap()).build().unwrap_err();
        assert!(error.to_string().contains("`record`: cannot create folder"), "{error}");
    };
    apart("record=folder", body).inspect(|ended| _ = ended.said());
}

#[test]
fn a_full_disk_ends_the_recording_at_a_whole_row_and_nothing_else() {
    let Some(ended) = apart("record=run.csv", || {
        let limit = libc::rlimit { rlim_cur: 1000, rlim_max: 1000 };
        // SAFETY: ignoring a signal runs no handler.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        // SAFETY: `limit` is a valid structure.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
        let rig = rig();
        (0..100).for_each(|_| cycle(&rig, 8));
        assert!(stop_recording().unwrap_err().to_string().contains("cannot write run.csv"));
        stop_recording().unwrap();
    }) else {
        return;
    };
    assert_eq!(ended.said().matches("the recording has stopped").count(), 1);
    let text = ended.file("run.csv");
    assert!(text.len() > 950 && text.ends_with('\n'), "{text}");
}

#[test]
fn recordings_that_start_and_stop_under_threads_are_consistent() {
    let body = || {
        let (rig, done) = (Rig::host(""), std::sync::atomic::AtomicBool::new(false));
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    let [queue] = rig.queues();
                    while !done.load(std::sync::atomic::Ordering::Relaxed) {
                        drop([8, 8, 4096].map(|size| rig.pool.alloc(&queue, size).unwrap()));
                    }
                });
            }
            for name in (0..20).map(|round| format!("{round}.csv")) {
                start_recording(&name).unwrap();
                while fs::metadata(&name).unwrap().len() < 2000 {
                    std::thread::sleep(std::time::Duration::from_millis(1));
                }
                stop_recording().unwrap();
            }
            done.store(true, std::sync::atomic::Ordering::Relaxed);
        });
    };
    let Some(ended) = apart("", body) else { return };
    assert_eq!(ended.said(), "");
    for text in (0..20).map(|round| ended.file(&format!("{round}.csv"))) {
        let mut live = HashSet::new();
        for row in text.lines().skip(1).map(|row| row.split(',').collect::<Vec<_>>()) {
            let block = (row[1], row[2]);
            assert!(if row[0] == "alloc" { live.insert(block) } else { live.remove(&block) });
        }
        // Each thread has three blocks, and may have been in a call as the recording began.
        assert!(live.len() <= 12, "{live:?}");
    }
}
