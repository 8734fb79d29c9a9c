import numpy as np
import pytest
import streampool

MIB = 1 << 20


def test_numbas_kernels_run_on_the_pool_and_views_keep_their_block(numba_cuda, pool, monkeypatch):
    from numba import cuda

    # numba-cuda 0.30 compiles nothing without this name, which NumPy 2.5 has dropped.
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)
    used = pool.stats().used
    array = numba_cuda.to_device(np.arange(1024, dtype=np.float32))

    @cuda.jit
    def double(values):
        values[cuda.grid(1)] *= 2

    double[512, 2](array)
    tail = array[1000:]
    del array
    assert pool.stats().used == used + 4096
    assert tail.copy_to_host().tolist() == [*range(2000, 2048, 2)]
    del tail
    assert pool.stats().used == used
    assert numba_cuda.pinned_array(4).shape == (4,)


def test_numbas_free_follows_every_stream(numba_cuda, cupy, pool, stall):
    array, stream = numba_cuda.device_array(512), cupy.cuda.Stream(non_blocking=True)
    freed = cupy.asarray(array).data.ptr
    with stream:
        stall()
    del array
    assert numba_cuda.device_array(512).__cuda_array_interface__["data"][0] != freed
    assert not stream.done


def test_numba_counts_cached_memory_as_free_and_can_run_out(numba_cuda, pool):
    context = numba_cuda.current_context()
    numba_cuda.device_array(1 << 30, "u1")
    pool.device.synchronize()
    info = context.get_memory_info()
    assert pool.stats().cached <= info.free <= info.total
    with pytest.raises(streampool.OutOfMemoryError):
        numba_cuda.device_array(2 * info.total, "u1")
    with pytest.raises(streampool.UnsupportedError, match="backing=slabs"):
        numba_cuda.device_array(8).get_ipc_handle()


def test_numba_sees_a_free_that_it_waited_for_itself(numba_cuda, pool):
    context = numba_cuda.current_context()
    numba_cuda.device_array(1 << 30, "u1")
    numba_cuda.synchronize()
    assert context.get_memory_info().free > 1 << 30
    assert (pool.stats().pending, pool.stats().cached >= 1 << 30) == (0, True)


def test_numba_frees_nothing_while_cleanup_is_deferred(numba_cuda, pool):
    used, array = pool.stats().used, numba_cuda.device_array(4096, "u1")
    with numba_cuda.defer_cleanup():
        with numba_cuda.defer_cleanup():
            del array
        assert pool.stats().used == used + 4096
    assert pool.stats().used == used


def test_numbas_ipc_works_on_slabs(numba_cuda, python):
    program = """
        import multiprocessing, numpy, streampool
        from concurrent.futures import ProcessPoolExecutor
        from numba import cuda
        streampool.install()

        def read(handle):
            with handle as array:
                return array.copy_to_host().tolist()

        if __name__ == "__main__":
            arrays = [cuda.to_device(numpy.full(2, number)) for number in range(2)]
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as workers:
                assert workers.submit(read, arrays[1].get_ipc_handle()).result() == [1, 1]
    """
    python(program, env={"STREAMPOOL": "backing=slabs"})


def test_rmms_buffers_come_from_the_pool_and_can_run_out(rmm, pool):
    used = pool.stats().used
    counted = rmm.mr.StatisticsResourceAdaptor(rmm.mr.get_current_device_resource())
    buffers = [rmm.DeviceBuffer.to_device(b"abc"), rmm.DeviceBuffer(size=MIB, mr=counted)]
    buffers[0].resize(4096)
    assert buffers[0].tobytes()[:3] == b"abc"
    assert (pool.stats().used, counted.allocation_counts.current_bytes) == (used + MIB + 4096, MIB)
    with pytest.raises(MemoryError, match="the pool holds"):
        rmm.DeviceBuffer(size=2 * pool.device.total_memory)
    buffers.clear()
    assert pool.stats().used == used


def test_rmm_frees_in_stream_order(rmm, cupy, pool, stall):
    from rmm.pylibrmm.stream import Stream

    busy, idle = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    kept = rmm.DeviceBuffer(size=4096)
    with busy:
        stall()
    freed = rmm.DeviceBuffer(size=4096, stream=Stream(busy)).ptr
    assert rmm.DeviceBuffer(size=4096, stream=Stream(idle)).ptr != freed
    assert rmm.DeviceBuffer(size=4096, stream=Stream(busy)).ptr == freed != kept.ptr
    assert not busy.done
