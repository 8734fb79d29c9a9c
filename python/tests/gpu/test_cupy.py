"""A block that is reused too early shows as its address coming back while its stream is held."""

import gc
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import streampool

MIB = 1 << 20


def address(cupy):
    return cupy.cuda.alloc(4096).ptr


def test_routines_give_numpys_answers_from_the_pool(cupy, pool):
    values, before = np.random.default_rng(1).random((64, 64)), pool.stats()
    array = cupy.asarray(values)
    assert pool.stats().requested == before.requested + values.nbytes
    assert cupy.get_default_memory_pool().used_bytes() == pool.stats().used
    assert np.allclose(cupy.sort(array.ravel()).get(), np.sort(values.ravel()))
    assert np.allclose(cupy.fft.fft(array).get(), np.fft.fft(values))
    assert np.allclose((array @ array).get(), values @ values)
    assert cupy.empty(0).data.ptr == 0


def test_a_stream_reuses_its_own_frees_and_others_do_not(cupy, pool, stall):
    busy, idle = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    kept = cupy.cuda.alloc(4096)
    with busy:
        stall()
        freed = address(cupy)
    with idle:
        assert address(cupy) != freed
    with busy:
        assert address(cupy) == freed != kept.ptr
    assert not busy.done


@pytest.mark.parametrize("how", ["current", "declared"])
def test_a_use_on_another_stream_holds_the_block(cupy, pool, stall, how):
    home, other = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    with home:
        blocks = [cupy.cuda.alloc(4096)]
    freed = blocks[0].ptr
    with other:
        stall()
    if how == "declared":
        pool.record_use(pool.device.wrap_queue(other), freed)
    with other if how == "current" else home:
        blocks.clear()
    with home:
        assert address(cupy) != freed
    assert not other.done


@pytest.mark.filterwarnings("ignore:ExternalStream")
@pytest.mark.parametrize("external", [False, True])
def test_an_array_outlives_its_stream(cupy, pool, stall, capfd, external):
    used, stream = pool.stats().used, cupy.cuda.Stream(non_blocking=True)
    with cupy.cuda.ExternalStream(stream.ptr) if external else stream:
        block = cupy.cuda.alloc(4096)
        stall()
    freed = block.ptr
    del stream
    del block
    assert pool.stats().used == used
    assert address(cupy) != freed
    assert capfd.readouterr().err == ""


def test_an_array_from_another_threads_default_stream(cupy, pool, stall):
    def work():
        with cupy.cuda.Stream.ptds:
            block = cupy.cuda.alloc(4096)
            stall()
            return [block]

    with ThreadPoolExecutor(1) as threads, cupy.cuda.Stream.ptds:
        blocks = threads.submit(work).result()
        freed = blocks.pop().ptr
        with cupy.cuda.Stream(non_blocking=True):
            assert address(cupy) != freed
        assert address(cupy) != freed


def test_threads_with_per_thread_default_streams_keep_their_values(cupy, python):
    program = """
        import streampool, cupy, queue
        from concurrent.futures import ThreadPoolExecutor
        streampool.install()
        passed = queue.Queue()

        def work(seed):
            total = cupy.zeros(1 << 20, "i4")
            with cupy.cuda.Stream.null:
                for _ in range(200):
                    part = cupy.full(1 << 20, seed, "i4")
                    total += part
                    passed.put(part)
                    passed.get()
            return bool((total == 200 * seed).all())

        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(work, range(1, 5)))
    """
    assert python(program, env={"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}).stderr == ""


@pytest.mark.parametrize("mode", ["Relaxed", "Global"])
def test_a_graph_keeps_its_memory_until_it_is_gone(cupy, numba_cuda, pool, mode):
    stream, source = cupy.cuda.Stream(), cupy.ones(MIB, "f4")
    ((source + 1) * 2).get()
    others = [numba_cuda.device_array(MIB), cupy.empty(MIB)]
    with stream:
        stream.begin_capture(getattr(cupy.cuda.runtime, f"streamCaptureMode{mode}"))
        result = (source + 1) * 2
        others.pop()
        with ThreadPoolExecutor(1) as threads:
            threads.submit(others.clear).result()
        graph = stream.end_capture()
        assert pool.stats().graph_owned >= 8 * MIB

        bystanders = [cupy.full(MIB, 7, "f4") for _ in range(8)]
        source.fill(2)
        graph.launch()
        assert (result == 6).all()
        assert all((bystander == 7).all() for bystander in bystanders)
    del graph, result
    deadline = time.monotonic() + 10
    while pool.stats().graph_owned:
        assert time.monotonic() < deadline
        pool.device.synchronize()


def test_a_failed_capture_loses_nothing(cupy, pool):
    used, stream = pool.stats().used, cupy.cuda.Stream()
    with stream:
        stream.begin_capture()
        block = cupy.cuda.alloc(4096)
        pytest.raises(RuntimeError, stream.synchronize)
        del block
        pytest.raises(RuntimeError, stream.end_capture)
    address(cupy)
    pool.device.synchronize()
    assert pool.stats().used == used


def test_an_array_may_be_dropped_in_a_host_callback(cupy, pool, capfd):
    used, stream = pool.stats().used, cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.launch_host_func(list.clear, [cupy.cuda.alloc(4096)])
    stream.synchronize()
    address(cupy)
    assert (pool.stats().used, capfd.readouterr().err) == (used, "")


def test_running_out_collects_garbage_and_then_raises_both_errors(cupy, pool):
    own, limit = cupy.get_default_memory_pool(), pool.stats().reserved + 64 * MIB
    own.set_limit(limit)
    assert own.get_limit() == limit
    gc.disable()
    try:
        cycle = [cupy.cuda.alloc(48 * MIB)]
        cycle.append(cycle)
        del cycle
        kept = cupy.cuda.alloc(48 * MIB)
    finally:
        gc.enable()
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="raise the pool's limit") as caught:
        cupy.cuda.alloc(48 * MIB)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), streampool.OutOfMemoryError)
    del kept
    own.set_limit(0)
    assert own.free_bytes() >= 48 * MIB
    own.free_all_blocks()
    assert own.total_bytes() <= limit - 64 * MIB


def test_pinned_memory_comes_from_the_host_pool(cupy, gpu):
    import cupyx

    pinned = gpu.default_pool("host")
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    used = pinned.stats().used
    array = cupyx.zeros_pinned(4 * MIB, "u1")
    assert pinned.stats().used == used + 4 * MIB
    cupy.full(4 * MIB, 5, "u1").get(out=array)
    assert (array == 5).all()

    copies = [cupy.asarray(np.full(MIB, number, "u1")) for number in range(50)]
    assert [int(copy.max()) for copy in copies] == [int(c.min()) for c in copies] == [*range(50)]
    pinned.set_limit(pinned.stats().reserved)
    try:
        with pytest.warns(Warning, match="synchronous transfer"):
            assert cupy.asarray(np.ones(pinned.stats().reserved + 1, "u1")).all()
    finally:
        pinned.set_limit(None)
