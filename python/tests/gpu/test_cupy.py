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


def test_a_free_is_kept_from_others_until_a_reader_that_nobody_declared_is_done(cupy, pool, stall):
    owner, reader, third = (cupy.cuda.Stream(non_blocking=True) for _ in range(3))
    with reader:
        stall()
    with owner:
        freed = cupy.cuda.alloc(64 * MIB).ptr
        assert cupy.cuda.alloc(64 * MIB).ptr == freed
    with third:
        assert abs(cupy.cuda.alloc(64 * MIB).ptr - freed) >= 64 * MIB
    assert pool.trim() < 64 * MIB
    assert not reader.done


def test_memory_goes_round_again_after_a_capture_whose_graph_lives_on(cupy, pool):
    stream, source = cupy.cuda.Stream(non_blocking=True), cupy.ones(8)
    (source + 1).get()
    with stream:
        stream.begin_capture()
        source + 1
        graph = stream.end_capture()
    cupy.cuda.alloc(256 * MIB)
    cupy.cuda.Device().synchronize()
    assert pool.stats().pending < 256 * MIB
    graph.launch()


def test_every_array_is_aligned_for_a_texture(cupy):
    needed = cupy.cuda.runtime.getDeviceProperties(0)["textureAlignment"]
    arrays = [cupy.empty(size, "u1") for size in (1, 200, 1200, 4 * MIB + 4) for _ in range(4)]
    assert {array.data.ptr % needed for array in arrays} == {0}


def test_free_blocks_are_counted_and_a_limit_never_raises(cupy, pool, stall):
    own, pinned = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
    cupy.cuda.alloc_pinned_memory(MIB)
    release, before = stall(), own.n_free_blocks()
    cupy.cuda.alloc(1024 * MIB)
    assert own.n_free_blocks() > before and pinned.n_free_blocks() > 0
    own.set_limit(512 * MIB)
    assert own.get_limit() == 512 * MIB < own.total_bytes()
    release()
    cupy.cuda.Device().synchronize()
    assert own.total_bytes() <= 512 * MIB


@pytest.mark.parametrize("first_line", ["", "import streampool; streampool.install()"])
def test_hooks_and_the_limit_in_the_environment_act_as_natively(cupy, python, first_line):
    program = f"""
        {first_line}
        import cupy, pytest
        seen = []

        class Hook(cupy.cuda.MemoryHook):
            name = "hook"

            def malloc_postprocess(self, **facts):
                seen.append((facts["size"], facts["mem_size"], facts["mem_ptr"]))

            def free_postprocess(self, **facts):
                seen.append((facts["mem_size"], facts["mem_ptr"]))

        with Hook():
            ptr = cupy.cuda.alloc(1000).ptr
        assert seen == [(1000, 1024, ptr), (1024, ptr)]

        own, kept = cupy.get_default_memory_pool(), cupy.cuda.alloc(48 << 20)
        assert own.get_limit() == 64 << 20
        pytest.raises(cupy.cuda.memory.OutOfMemoryError, cupy.cuda.alloc, 48 << 20)
        del kept
        cupy.cuda.alloc(48 << 20)
        own.set_limit(0)
        cupy.cuda.alloc(96 << 20)
    """
    python(program, env={"CUPY_GPU_MEMORY_LIMIT": str(64 * MIB)})
