//! Contexts, streams and events.

use std::thread;

use super::rule;
use crate::calls::*;

fn id_of(stream: usize) -> u64 {
    let mut id = 0u64;
    cu!(cuStreamGetId(stream, &raw mut id));
    id
}

#[test]
fn a_destroyed_streams_handle_is_reused_and_its_id_is_not() {
    rule(|| {
        let first = new_stream();
        let id = id_of(first);
        cu!(cuStreamDestroy_v2(first));
        assert_eq!(new_stream(), first);
        assert_ne!(id_of(first), id);
    });
}

#[test]
fn each_thread_has_a_default_stream_once_it_has_a_context() {
    rule(|| {
        let theirs = thread::spawn(|| {
            let mut out = 0u64;
            cu!(cuStreamGetId(2, &raw mut out) => CUDA_ERROR_INVALID_CONTEXT);
            cu!(cuMemAlloc_v2(&raw mut out, MIB) => CUDA_ERROR_INVALID_CONTEXT);
            enter(0);
            (id_of(0), id_of(2))
        });
        let (legacy, per_thread) = theirs.join().unwrap();
        assert!(legacy == id_of(1) && per_thread != id_of(2));
        was_found("no context is current");
    });
}

#[test]
fn an_event_is_recorded_only_in_its_context_and_waited_for_in_any() {
    rule(|| {
        let event = mark(new_stream());
        let other = get!(cuCtxCreate_v2(0, 0));
        let stream = new_stream();
        cu!(cuEventRecord(event, stream) => CUDA_ERROR_INVALID_HANDLE);
        cu!(cuStreamWaitEvent(stream, event, 0));
        cu!(cuStreamDestroy_v2(stream));
        cu!(cuCtxDestroy_v2(other));
        was_found("another context");
    });
}

#[test]
fn the_legacy_stream_waits_only_for_blocking_streams() {
    rule(|| {
        let (blocking, other) = (get!(cuStreamCreate(0)), new_stream());
        let holds = (Hold::new(blocking), Hold::new(other));
        let legacy = mark(0);
        cu!(cuEventQuery(legacy) => CUDA_ERROR_NOT_READY);
        holds.0.blocks(|| cu!(cuEventSynchronize(legacy)));
        cu!(cuStreamQuery(other) => CUDA_ERROR_NOT_READY);
    });
}

#[test]
fn an_event_over_the_context_covers_earlier_work_and_holds_up_no_stream() {
    rule(|| {
        let (earlier, later, event) = (new_stream(), new_stream(), mark(0));
        let hold = Hold::new(earlier);
        cu!(cuCtxRecordEvent(get!(cuCtxGetCurrent()), event));
        cu!(cuEventSynchronize(mark(0)));
        let _later = Hold::new(later);
        hold.blocks(|| cu!(cuEventSynchronize(event)));
    });
}

#[test]
fn a_green_context_is_part_of_the_primary_one() {
    rule(|| {
        let (primary, (green, stream)) = (get!(cuCtxGetCurrent()), green_stream(0));
        let mut found = [0usize; 3];
        cu!(cuStreamGetCtx(stream, &raw mut found[0]));
        cu!(cuStreamGetCtx_v2(stream, &raw mut found[1], &raw mut found[2]));
        assert_eq!(found, [get!(cuCtxFromGreenCtx(green)), primary, green]);
        assert_ne!(found[0], primary);

        let (ptr, whole, hold) = (get!(cuMemAlloc_v2(MIB)), mark(0), Hold::new(stream));
        cu!(cuMemsetD8Async(ptr, 7, MIB, stream));
        cu!(cuCtxRecordEvent(primary, whole));
        for event in [mark(stream), whole] {
            cu!(cuEventQuery(event) => CUDA_ERROR_NOT_READY);
        }
        hold.blocks(|| cu!(cuCtxSynchronize()));
        assert_eq!(byte_at(ptr), 7);
    });
}

#[test]
fn copies_to_pageable_memory_and_within_the_host_block() {
    rule(|| {
        let (stream, mut pageable) = (new_stream(), [0u8; 64]);
        let (device, pinned) = (get!(cuMemAlloc_v2(MIB)), get!(cuMemHostAlloc(MIB, 3)));
        Hold::new(stream).blocks(|| cu!(cuMemcpyAsync(pageable.as_mut_ptr(), device, 64, stream)));
        Hold::new(stream).blocks(|| cu!(cuMemcpyAsync(pinned, pinned + 64, 64, stream)));

        let hold = Hold::new(stream);
        pageable.fill(5);
        cu!(cuMemcpyAsync(device, pageable.as_ptr(), 64, stream));
        cu!(cuMemcpyAsync(pinned, device, 64, stream));
        std::hint::black_box(&mut pageable).fill(6);
        hold.blocks(|| cu!(cuStreamSynchronize(stream)));
        assert_eq!(byte_at(device), 5);
    });
}
