//! What ends a capture in error, and how long a graph lives.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use super::rule;
use crate::calls::*;

/// Whether a capture on a new stream survives `during`, which is given that stream.
fn survives(flags: u32, mode: u32, during: impl FnOnce(usize)) -> bool {
    let (stream, mut graph) = (get!(cuStreamCreate(flags)), 0usize);
    cu!(cuStreamBeginCapture_v2(stream, mode));
    during(stream);
    let status = status!(cuStreamEndCapture(stream, &raw mut graph));
    if status != CUDA_SUCCESS {
        assert_eq!((status, graph), (CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, 0));
        was_found("the capture was invalidated");
    }
    status == CUDA_SUCCESS
}

fn in_mode<T>(mut mode: u32, call: impl FnOnce() -> T) -> T {
    cu!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
    let value = call();
    cu!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
    value
}

#[test]
fn unsafe_calls_depend_on_the_modes_of_the_capture_and_the_thread() {
    rule(|| {
        let event = mark(new_stream());
        cu!(cuCtxSynchronize());
        let query = || status!(cuEventQuery(event));
        let wait = || status!(cuEventSynchronize(event));
        let alloc = || status!(cuMemAlloc_v2(std::ptr::from_mut(&mut 0usize), MIB));
        for call in [&query as &(dyn Fn() -> CUresult + Sync), &wait, &alloc] {
            for (capture, caller, elsewhere, allowed) in [
                (GLOBAL, GLOBAL, false, false),
                (GLOBAL, GLOBAL, true, false),
                (GLOBAL, THREAD_LOCAL, false, false),
                (GLOBAL, THREAD_LOCAL, true, true),
                (GLOBAL, RELAXED, false, true),
                (THREAD_LOCAL, GLOBAL, false, false),
                (THREAD_LOCAL, GLOBAL, true, true),
                (RELAXED, GLOBAL, false, true),
            ] {
                let expected =
                    if allowed { CUDA_SUCCESS } else { CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED };
                let check = || assert_eq!(in_mode(caller, call), expected);
                let survived = survives(NON_BLOCKING, capture, |_| match elsewhere {
                    true => thread::scope(|scope| {
                        scope.spawn(|| {
                            enter(0);
                            check();
                        });
                    }),
                    false => check(),
                });
                assert_eq!(survived, allowed, "{capture}, {caller}, {elsewhere}");
            }
        }
    });
}

#[test]
fn some_calls_end_a_capture_in_any_mode() {
    rule(|| {
        let (context, outside) = (get!(cuCtxGetCurrent()), mark(new_stream()));
        let unsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        let isolation = CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
        let calls: [&dyn Fn(usize); _] = [
            &|stream| cu!(cuStreamGetId(stream, std::ptr::from_mut(&mut 0u64)) => unsupported),
            &|stream| cu!(cuStreamQuery(stream) => unsupported),
            &|_| cu!(cuCtxSynchronize() => unsupported),
            &|_| cu!(cuCtxRecordEvent(context, outside) => unsupported),
            &|stream| cu!(cuEventQuery(mark(stream)) => CUDA_ERROR_CAPTURED_EVENT),
            &|stream| cu!(cuStreamWaitEvent(stream, outside, 0) => isolation),
        ];
        for (index, call) in calls.into_iter().enumerate() {
            let during = |stream| {
                in_mode(RELAXED, || call(stream));
                let (mut status, invalidated) = (0u32, 2);
                cu!(cuStreamIsCapturing(stream, &raw mut status));
                assert_eq!(status, invalidated, "call {index}");
            };
            assert!(!survives(NON_BLOCKING, RELAXED, during));
        }
    });
}

#[test]
fn pages_can_be_made_and_moved_during_a_capture() {
    rule(|| {
        assert!(survives(NON_BLOCKING, GLOBAL, |_| {
            let page = Properties::device(0).create(PAGE);
            cu!(cuMemUnmap(map_and_grant(&[page], 0), PAGE));
            cu!(cuMemRelease(page));
        }));
    });
}

#[test]
fn the_legacy_stream_may_only_be_asked_while_a_blocking_stream_captures() {
    rule(|| {
        let (event, implicit) = (mark(0), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        let ask = |_| cu!(cuStreamIsCapturing(0, std::ptr::from_mut(&mut 0u32)) => implicit);
        assert!(survives(0, RELAXED, ask));
        assert!(!survives(0, RELAXED, |_| cu!(cuEventRecord(event, 0) => implicit)));
        assert!(survives(NON_BLOCKING, RELAXED, |_| cu!(cuEventRecord(event, 0))));
    });
}

#[test]
fn a_graph_keeps_its_objects_until_its_last_launch_has_finished() {
    static GONE: AtomicBool = AtomicBool::new(false);
    extern "C" fn destroy(_: usize) {
        GONE.store(true, SeqCst);
    }
    rule(|| {
        let (stream, ptr) = (new_stream(), get!(cuMemAlloc_v2(MIB)));
        let (mut status, mut id, mut graph) = (0u32, 0u64, 0usize);
        fill(ptr, 1, MIB);
        cu!(cuStreamBeginCapture_v2(stream, GLOBAL));
        cu!(cuMemsetD8Async(ptr, 2, MIB, stream));
        cu!(cuStreamGetCaptureInfo_v2(stream, &raw mut status, &raw mut id, &raw mut graph, 0, 0));
        let object = get!(cuUserObjectCreate(0, destroy as *const (), 1, 1));
        cu!(cuGraphRetainUserObject(graph, object, 1, 1));
        cu!(cuStreamEndCapture(stream, &raw mut graph));
        assert_eq!(byte_at(ptr), 1);

        let executable = get!(cuGraphInstantiateWithFlags(graph, 0));
        cu!(cuGraphDestroy(graph));
        let hold = Hold::new(stream);
        cu!(cuGraphLaunch(executable, stream));
        cu!(cuGraphExecDestroy(executable));
        hold.blocks(|| eventually(|| GONE.load(SeqCst)));
        assert_eq!(byte_at(ptr), 2);
    });
}
