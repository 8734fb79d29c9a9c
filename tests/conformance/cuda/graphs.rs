//! Allocating and freeing while a real CUDA graph is captured.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use streampool::{Backing, DevicePtr, Error, GraphMemory, On, Pool, Request};

use super::sys::{Gpu, Graph, Mode, blocking_stream};
use crate::fixture::{Case, Fixture, KIB, MIB, Outcome, cases, needs};
use crate::hold::A_MOMENT;
use crate::lane::{Kind, Lane};

const SIZE: usize = 3 * MIB;

/// Whether the pool is told of a capture, or finds it on a bare stream.
#[derive(Clone, Copy, Debug)]
enum Style {
    Announced,
    Bare,
}

pub fn all() -> Vec<Case> {
    let styles = [Style::Announced, Style::Bare];
    let modes = [Mode::Global, Mode::ThreadLocal, Mode::Relaxed];
    let every_way = || styles.into_iter().flat_map(|style| modes.map(|mode| (style, mode)));
    cases![
        addresses_last_for_a_thousand_replays for every_way(),
        other_threads_use_the_pool_meanwhile for every_way(),
        running_out_of_memory_leaves_the_capture_valid for every_way(),
        blocks_are_reused_within_a_capture for styles,
        forked_streams_do_not_share_blocks for styles,
        an_outside_block_is_used_and_freed_in_a_capture for styles,
        memory_returns_only_after_the_last_replay for styles,
        a_block_outlives_its_graph for styles,
        graphs_share_their_memory,
        a_free_with_no_queue_leaves_a_capture_valid,
        the_legacy_stream_is_left_alone_during_a_capture,
    ]
}

/// A stream to capture, and the memory of its graphs.
struct Recorder {
    lane: Lane,
    memory: Option<GraphMemory>,
}

impl Recorder {
    fn new(t: &Fixture, style: Style) -> Outcome<Self> {
        Ok(match style {
            Style::Announced => {
                Self { lane: t.lane(Kind::Registered)?, memory: Some(GraphMemory::new(&t.device)) }
            }
            Style::Bare => Self { lane: t.lane(Kind::Bare)?, memory: None },
        })
    }

    fn capture<T>(&self, mode: Mode, body: impl FnOnce(&Lane) -> T) -> (Graph, T) {
        let announce = |memory: &GraphMemory| memory.announce(self.lane.queue()).unwrap();
        let _announced = self.memory.as_ref().map(announce);
        Graph::capture(self.lane.raw, mode, || body(&self.lane))
    }

    /// Destroys the graphs, and lets go of their memory.
    fn release(self, graphs: impl Sized) -> Outcome<Lane> {
        drop(graphs);
        if let Some(memory) = self.memory {
            memory.release(self.lane.on())?;
        }
        Ok(self.lane)
    }
}

/// A zeroed counter in each of `size` bytes.
fn counters(t: &Fixture, lane: &Lane, size: usize) -> DevicePtr {
    let ptr = t.scratch(size);
    lane.fill(ptr, size, 0);
    lane.synchronize();
    ptr
}

/// Enqueues adding `step` to the counters, by way of a temporary block.
fn add(pool: &Pool, lane: &Lane, counters: DevicePtr, size: usize, step: u8) -> DevicePtr {
    let temporary = lane.filled(pool, size, step);
    Gpu::get(0).accumulate(lane.raw, counters, temporary, size);
    lane.free(pool, temporary);
    temporary
}

/// The last step of a case that adds. With no kernels, the case says that it could not finish.
#[track_caller]
fn expect_sums(t: &Fixture, sums: DevicePtr, total: u8) -> Outcome {
    let otherwise = "needs a kernel; with a copy in its place, all held but the unchecked sums";
    needs(Gpu::get(0).runs_kernels(), otherwise).map(|()| t.expect(sums, SIZE, total))
}

fn expect_all_returned(t: &Fixture, pool: &Pool) {
    t.eventually(|| {
        t.device.synchronize().unwrap();
        pool.trim(0).unwrap();
        (pool.stats().graph_owned, pool.stats().reserved) == (0, 0)
    });
}

fn addresses_last_for_a_thousand_replays(t: &Fixture, (style, mode): (Style, Mode)) -> Outcome {
    let (pool, recorder) = (t.pool()?, Recorder::new(t, style)?);
    let (lane, sums) = (&recorder.lane, counters(t, &recorder.lane, SIZE));
    // Frees from before the capture, which tempt the pool to query or to wait.
    let [other] = t.lanes();
    other.free(&pool, other.filled(&pool, SIZE, 9));
    lane.free(&pool, lane.filled(&pool, KIB, 9));

    let (graph, ()) = recorder.capture(mode, |lane| {
        add(&pool, lane, sums, SIZE, 1);
        let zeroed = lane.alloc(&pool, Request::new(KIB).zeroed());
        Gpu::get(0).accumulate(lane.raw, sums, zeroed, KIB);
        lane.fill(zeroed, KIB, 0xFF);
        lane.free(&pool, zeroed);
    });
    t.device.synchronize()?;
    pool.trim(0)?;
    assert!(pool.stats().graph_owned >= SIZE);
    let canaries =
        [SIZE, KIB, SIZE, KIB, 2 * SIZE].map(|size| (lane.filled(&pool, size, 0xCA), size));
    (0..1000).for_each(|_| graph.launch(lane.raw));
    lane.synchronize();

    for (canary, size) in canaries {
        t.expect(canary, size, 0xCA);
        lane.free(&pool, canary);
    }
    recorder.release(graph)?;
    expect_all_returned(t, &pool);
    expect_sums(t, sums, (1000 % 256) as u8)
}

fn other_threads_use_the_pool_meanwhile(t: &Fixture, (style, mode): (Style, Mode)) -> Outcome {
    let (pool, recorder) = (t.pool()?, Recorder::new(t, style)?);
    let sums = counters(t, &recorder.lane, SIZE);
    recorder.lane.free(&pool, recorder.lane.filled(&pool, SIZE, 9));
    let (stop, rounds) = (AtomicBool::new(false), AtomicUsize::new(0));
    let churn = |kind| -> Outcome {
        for round in (0..).take_while(|_| !stop.load(SeqCst)) {
            let (lane, size) = (t.lane(kind)?, 700 << (round * 5 % 14));
            let ptr = lane.filled(&pool, size, round as u8);
            lane.on().record()?.synchronize()?;
            lane.free(&pool, ptr);
            if round % 8 == 7 {
                pool.trim(0)?;
            }
            rounds.fetch_add(1, SeqCst);
        }
        Ok(())
    };
    let graph = thread::scope(|scope| -> Outcome<_> {
        let threads = [Kind::Registered, Kind::Bare].map(|kind| scope.spawn(move || churn(kind)));
        let captured = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            recorder.capture(mode, |lane| {
                for _ in 0..10 {
                    add(&pool, lane, sums, SIZE, 1);
                    let seen = rounds.load(SeqCst);
                    t.eventually(|| {
                        rounds.load(SeqCst) > seen + 8
                            || threads.iter().any(|one| one.is_finished())
                    });
                }
            })
        }));
        if let Ok((graph, ())) = &captured {
            (0..20).for_each(|_| graph.launch(recorder.lane.raw));
            recorder.lane.synchronize();
        }
        stop.store(true, SeqCst);
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
        Ok(captured.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).0)
    })?;
    recorder.release(graph)?;
    expect_all_returned(t, &pool);
    expect_sums(t, sums, 200)
}

fn running_out_of_memory_leaves_the_capture_valid(
    t: &Fixture,
    (style, mode): (Style, Mode),
) -> Outcome {
    let (pool, recorder) = (t.pool_with(|pool| pool.limit(32 * MIB))?, Recorder::new(t, style)?);
    let (sums, [other]) = (counters(t, &recorder.lane, SIZE), t.lanes());
    let live = other.alloc(&pool, 8 * MIB);
    let cached = [(); 3].map(|()| other.filled(&pool, 8 * MIB, 9));
    cached.into_iter().for_each(|ptr| other.free(&pool, ptr));
    other.queue().synchronize()?;

    let (graph, ()) = recorder.capture(mode, |lane| {
        let refusal = pool.alloc_raw(lane.on(), 28 * MIB);
        assert!(matches!(refusal, Err(Error::OutOfMemory(_))), "{refusal:?}");
        // This fits only in memory that the other queue has freed, which slabs cannot join.
        let size = if t.backing == Backing::Pages { 20 * MIB } else { 8 * MIB };
        lane.free(&pool, lane.alloc(&pool, size));
        add(&pool, lane, sums, SIZE, 5);
    });
    graph.launch(recorder.lane.raw);
    recorder.lane.synchronize();
    other.free(&pool, live);
    recorder.release(graph)?;
    expect_sums(t, sums, 5)
}

fn blocks_are_reused_within_a_capture(t: &Fixture, style: Style) -> Outcome {
    let (pool, recorder) = (t.pool_with(|pool| pool.limit(4 * SIZE))?, Recorder::new(t, style)?);
    let sums = counters(t, &recorder.lane, SIZE);
    let (graph, ()) = recorder.capture(Mode::Global, |lane| {
        for step in 1..=20 {
            add(&pool, lane, sums, SIZE, step);
        }
    });
    graph.launch(recorder.lane.raw);
    recorder.lane.synchronize();
    recorder.release(graph)?;
    expect_sums(t, sums, (1..=20).sum())
}

/// A second stream joins unannounced. The two branches may run at once.
fn forked_streams_do_not_share_blocks(t: &Fixture, style: Style) -> Outcome {
    let (pool, recorder) = (t.pool()?, Recorder::new(t, style)?);
    let branch = t.lane(recorder.lane.kind)?;
    let sums = [counters(t, &branch, SIZE), counters(t, &branch, SIZE)];
    branch.free(&pool, branch.filled(&pool, SIZE, 9));
    let (graph, (first, second)) = recorder.capture(Mode::Global, |lane| {
        branch.wait(&lane.mark());
        let blocks = (add(&pool, &branch, sums[0], SIZE, 1), add(&pool, lane, sums[1], SIZE, 2));
        lane.wait(&branch.mark());
        blocks
    });
    assert!(first.addr().abs_diff(second.addr()) >= SIZE);

    let canary = branch.filled(&pool, SIZE, 0xCA);
    branch.synchronize();
    (0..100).for_each(|_| graph.launch(recorder.lane.raw));
    recorder.lane.synchronize();
    t.expect(canary, SIZE, 0xCA);
    branch.free(&pool, canary);
    recorder.release(graph)?;
    expect_all_returned(t, &pool);
    expect_sums(t, sums[0], 100)?;
    expect_sums(t, sums[1], 200)
}

fn an_outside_block_is_used_and_freed_in_a_capture(t: &Fixture, style: Style) -> Outcome {
    let (pool, recorder) = (t.pool()?, Recorder::new(t, style)?);
    let (sums, [owner]) = (counters(t, &recorder.lane, SIZE), t.lanes());
    let input = owner.filled(&pool, SIZE, 3);
    owner.synchronize();
    let (graph, during) = recorder.capture(Mode::ThreadLocal, |lane| {
        Gpu::get(0).accumulate(lane.raw, sums, input, SIZE);
        pool.record_use(lane.on(), input).unwrap();
        owner.free(&pool, input);
        owner.filled(&pool, SIZE, 0xCA)
    });
    t.device.synchronize()?;
    pool.trim(0)?;
    let after = owner.filled(&pool, SIZE, 0xCA);
    owner.synchronize();
    graph.launch(recorder.lane.raw);
    recorder.lane.synchronize();
    [during, after].into_iter().for_each(|ptr| owner.free(&pool, ptr));
    recorder.release(graph)?;
    expect_all_returned(t, &pool);
    expect_sums(t, sums, 3)
}

fn memory_returns_only_after_the_last_replay(t: &Fixture, style: Style) -> Outcome {
    let (pool, recorder) = (t.pool()?, Recorder::new(t, style)?);
    let (sums, [other]) = (counters(t, &recorder.lane, SIZE), t.lanes());
    let (graph, _) = recorder.capture(Mode::Global, |lane| add(&pool, lane, sums, SIZE, 1));
    graph.launch(recorder.lane.raw);
    let hold = t.hold(&recorder.lane);
    graph.launch(recorder.lane.raw);
    let lane = recorder.release(graph)?;

    thread::sleep(A_MOMENT);
    let canaries = [(); 3].map(|()| other.filled(&pool, SIZE, 0xCA));
    other.synchronize();
    hold.release();
    lane.synchronize();
    for canary in canaries {
        t.expect(canary, SIZE, 0xCA);
        other.free(&pool, canary);
    }
    expect_all_returned(t, &pool);
    expect_sums(t, sums, 2)
}

/// A graph's output is allocated in the capture, and freed long after.
fn a_block_outlives_its_graph(t: &Fixture, style: Style) -> Outcome {
    let (pool, recorder) = (t.pool()?, Recorder::new(t, style)?);
    let (graph, output) = recorder.capture(Mode::Global, |lane| lane.filled(&pool, SIZE, 6));
    graph.launch(recorder.lane.raw);
    let lane = recorder.release(graph)?;
    t.device.synchronize()?;
    thread::sleep(A_MOMENT);
    pool.trim(0)?;
    lane.free(&pool, lane.filled(&pool, SIZE, 0xFF));
    lane.synchronize();
    t.expect(output, SIZE, 6);
    lane.free(&pool, output);
    expect_all_returned(t, &pool);
    Ok(())
}

fn graphs_share_their_memory(t: &Fixture) -> Outcome {
    let (pool, recorder) = (t.pool()?, Recorder::new(t, Style::Announced)?);
    let sums = counters(t, &recorder.lane, SIZE);
    let capture =
        |step| recorder.capture(Mode::Global, |lane| add(&pool, lane, sums, SIZE, step)).0;
    let first = capture(1);
    let owned = pool.stats().graph_owned;
    let second = capture(10);
    assert_eq!(pool.stats().graph_owned, owned);
    for graph in [&first, &second, &first, &second] {
        graph.launch(recorder.lane.raw);
    }
    recorder.lane.synchronize();
    recorder.release((first, second))?;
    expect_all_returned(t, &pool);
    expect_sums(t, sums, 22)
}

/// As when a garbage collector runs in the middle of a capture.
fn a_free_with_no_queue_leaves_a_capture_valid(t: &Fixture) -> Outcome {
    let (pool, recorder) = (t.pool()?, Recorder::new(t, Style::Announced)?);
    let (sums, garbage) =
        (counters(t, &recorder.lane, SIZE), pool.alloc_raw(On::no_queue(), SIZE)?);
    let (graph, ()) = recorder.capture(Mode::Global, |lane| {
        // SAFETY: no work uses the block.
        unsafe { pool.free_raw(On::no_queue(), garbage) }.unwrap();
        thread::sleep(A_MOMENT);
        add(&pool, lane, sums, SIZE, 1);
    });
    recorder.release(graph)?;
    expect_all_returned(t, &pool);
    Ok(())
}

/// Any use of the legacy stream would end the capture of a blocking stream.
fn the_legacy_stream_is_left_alone_during_a_capture(t: &Fixture) -> Outcome {
    let (pool, legacy, [other]) = (t.pool()?, t.lane(Kind::Legacy)?, t.lanes());
    let blocking = blocking_stream(t);
    let sums = counters(t, &blocking, SIZE);
    legacy.free(&pool, legacy.filled(&pool, SIZE, 9));
    let (graph, _) = Graph::capture(blocking.raw, Mode::Global, || {
        other.free(&pool, other.filled(&pool, SIZE, 9));
        add(&pool, &blocking, sums, SIZE, 4)
    });
    graph.launch(blocking.raw);
    blocking.synchronize();
    expect_sums(t, sums, 4)
}
