//! Who holds the memory, as an answer and in the error.

use streampool::internal::{Library, Line, attribute, find_lines_with};
use streampool::sim::Sim;
use streampool::{Buffer, Error, Holder, Pool, Queue, tag};

use crate::{Rig, apart};

const MIB: usize = 1 << 20;

thread_local! {
    static HERE: std::cell::RefCell<String> = const { std::cell::RefCell::new(String::new()) };
}

/// Allocates as a plug-in does, while the interpreter is at `line`.
fn alloc(pool: &Pool, queue: &Queue, size: usize, library: Library, line: &str) -> Buffer {
    find_lines_with(|| HERE.with_borrow(|it| if it.is_empty() { None } else { Line::new(it) }));
    HERE.set(line.into());
    let buffer = pool.alloc(queue, size).unwrap();
    attribute(pool, None, buffer.ptr(), size, library);
    HERE.take();
    buffer
}

/// Runs `body` in a process of its own, since a process has one interpreter.
fn alone(body: impl FnOnce()) {
    apart("", body).inspect(|ended| assert_eq!(ended.said(), ""));
}

fn listed(all: &[Holder]) -> Vec<(&str, usize)> {
    all.iter().map(|it| (it.name.as_str(), it.size)).collect()
}

#[test]
fn each_way_to_free_a_block_takes_it_from_its_holder() {
    alone(|| {
        let rig = Rig::stalled(Sim::builder(), "");
        let ([home, away], pool) = (rig.queues(), &rig.pool);
        let kept = alloc(pool, &home, 2 * MIB, Library::CuPy, "kept.py:1");
        for size in [512, 4 * MIB] {
            for way in 0..5 {
                let mut block = alloc(pool, &home, size, Library::Rmm, "gone.py:2");
                assert!(listed(&pool.holders().lines).contains(&("gone.py:2", size)));
                match way {
                    0 => {}
                    1 | 2 => block.move_to(&away).unwrap(),
                    _ => block.record_use(&away).unwrap(),
                }
                drop(block);
                // It may be the same block, and must not have the same holder.
                let native = pool.alloc(&home, size).unwrap();
                if way == 4 {
                    pool.record_use(&away, native.ptr()).unwrap();
                }
                let holders = pool.holders();
                assert_eq!(listed(&holders.lines), [("kept.py:1", 2 * MIB)]);
                assert_eq!((holders.used, holders.unattributed), (2 * MIB + size, size));
            }
        }
        drop(kept);
        assert_eq!(pool.holders().libraries, []);
        drop((home, away));
        rig.finish();
    });
}

#[test]
fn two_answers_give_what_grew() {
    alone(|| {
        let rig = Rig::stalled(Sim::builder(), "");
        let ([queue], pool) = (rig.queues(), &rig.pool);
        let _steady = alloc(pool, &queue, 8 * MIB, Library::CuPy, "steady.py:1");
        let shrinking = alloc(pool, &queue, 2 * MIB, Library::Numba, "shrinking.py:1");
        let before = streampool::holders();
        drop(shrinking);
        let _tag = tag("cache");
        let _leak = [(); 3].map(|()| alloc(pool, &queue, 2 * MIB, Library::PyTorch, "leak.py:7"));
        let growth = streampool::holders().since(&before);
        assert_eq!(listed(&growth.lines), [("leak.py:7", 6 * MIB)]);
        assert_eq!(listed(&growth.libraries), [("PyTorch", 6 * MIB)]);
        assert_eq!((listed(&growth.tags), growth.used), (vec![("cache", 6 * MIB)], 4 * MIB));
    });
}

#[test]
fn pytorchs_small_blocks_are_sampled_and_the_answer_says_so() {
    alone(|| {
        let rig = Rig::stalled(Sim::builder(), "");
        let ([queue], pool) = (rig.queues(), &rig.pool);
        let small = |_| alloc(pool, &queue, 512, Library::PyTorch, "small.py:1");
        let _all: Vec<_> = (0..1600).map(small).collect();
        let holders = pool.holders();
        assert!((70..130).contains(&(holders.lines[0].size / 512)), "{holders}");
        assert_eq!(holders.lines[0].size + holders.unattributed, 1600 * 512);
        assert_eq!(listed(&holders.libraries), [("PyTorch", 1600 * 512)]);
        assert!(holders.to_string().contains("no line; 1 in 16 tensors under 256.0 KiB has one"));
    });
}

#[test]
fn the_error_names_the_holders_within_the_bytes_that_c_has() {
    alone(|| {
        let rig = Rig::stalled(Sim::builder(), "limit=128MiB");
        let ([queue], pool) = (rig.queues(), &rig.pool);
        let other = Pool::builder(&rig.device).initial_size(32 * MIB).build().unwrap();
        let block = |n: usize| {
            let _tag = tag(&format!("\x1b[2J{}{n}", "tag".repeat(100)));
            let line = format!("{}train.py:{n}", "folder/".repeat(100));
            alloc(pool, &queue, 2 * n * MIB, Library::PyTorch, &line)
        };
        let _all: Vec<_> = (1..8).map(block).collect();
        let Err(Error::OutOfMemory(error)) = pool.alloc(&queue, 100 * MIB) else { panic!() };
        assert_eq!(error.holders, pool.holders());
        assert_eq!(error.holders.other_pools, other.stats().reserved);
        let text = error.to_string();
        assert!(text.starts_with("out of memory: asked for 100.0 MiB"), "{text}");
        assert!(text.contains("/train.py:7\n   12.0 MiB  folder/"), "{text}");
        assert!(
            text.contains("12.0 MiB  3 more\nBy library: PyTorch 56.0 MiB\nBy tag: "),
            "{text}"
        );
        assert!(text.ends_with("\nAlso on the device: other pools 32.0 MiB"), "{text}");
        // PyTorch's hook puts about 120 bytes before it.
        assert!(text.len() < 900 && !text.contains('\x1b'), "{text}");
    });
}

#[test]
fn native_callers_get_stacks_when_they_ask() {
    #[inline(never)]
    fn leak_weights(rig: &Rig) -> Buffer {
        rig.pool.alloc_sync(MIB).unwrap()
    }
    alone(|| {
        let [plain, asking] = ["", "stacks=true"].map(Rig::host);
        let _leaks = [&plain, &asking].map(leak_weights);
        let (plain, asking) = (plain.pool.holders(), asking.pool.holders());
        assert_eq!((plain.lines.len(), plain.unattributed), (0, MIB));
        assert!(plain.to_string().contains("native code needs STREAMPOOL=stacks=true"));
        let innermost = asking.lines[0].name.split(" < ").next().unwrap();
        assert!(
            innermost.contains("leak_weights (") && innermost.contains("holders.rs:"),
            "{asking}"
        );
        assert_eq!((asking.lines[0].size, asking.unattributed), (MIB, 0));
    });
}

#[test]
fn a_recording_has_lines_and_tags_in_quotes_where_they_need_them() {
    let Some(ended) = apart("", || {
        let rig = Rig::stalled(Sim::builder(), "");
        let ([queue], pool) = (rig.queues(), &rig.pool);
        let guard = tag("say \"hi\"");
        let _early = alloc(pool, &queue, 8, Library::CuPy, "a,b.py:1");
        drop(guard);
        streampool::start_recording("run.csv").unwrap();
        let _late = alloc(pool, &queue, 9, Library::PyTorch, "train.py:12");
        streampool::stop_recording().unwrap();
    }) else {
        return;
    };
    assert_eq!(ended.said(), "");
    let rows = "op,id,bytes,stream,pool,line,tag\n\
                alloc,1,8,0,P,\"a,b.py:1\",\"say \"\"hi\"\"\"\nalloc,2,9,0,P,train.py:12,\n";
    assert_eq!(ended.file("run.csv").replace("sim:0/device/1", "P"), rows);
}
