"""Our buffers and queues in other libraries."""

import threading

import numpy as np
import pytest
import streampool
from streampool import Advice, Pool


@pytest.mark.parametrize("protocol", ["from_dlpack", "asarray"])
@pytest.mark.parametrize("consumer", ["legacy", "per thread", "own"])
def test_the_consumer_follows_the_buffers_queue(cupy, gpu, stall, protocol, consumer):
    pool, queue = Pool(gpu), gpu.create_queue()
    buffer = pool.alloc(queue, 4096, zeroed=True)
    streams = {"legacy": cupy.cuda.Stream.null, "per thread": cupy.cuda.Stream.ptds}
    with cupy.cuda.Stream.from_external(queue):
        release = stall()
    buffer.fill(9)
    threading.Timer(0.1, release).start()
    with streams.get(consumer) or cupy.cuda.Stream(non_blocking=True):
        array = getattr(cupy, protocol)(buffer)
        assert array.data.ptr == buffer.ptr
        buffer.free()
        del buffer
        assert (array.get() == 9).all()
    assert pool.stats().used == 4096
    del array
    assert pool.stats().used == 0


def test_dlpack_neither_blocks_the_host_nor_frees_under_the_consumer(cupy, gpu, stall):
    pool, queue, consumer = Pool(gpu), gpu.create_queue(), cupy.cuda.Stream(non_blocking=True)
    kept, buffer = pool.alloc(queue, 4096), pool.alloc(queue, 4096)
    freed = buffer.ptr
    with consumer:
        stall()
        cupy.from_dlpack(buffer)
    del buffer
    assert pool.alloc(queue, 4096).ptr not in (freed, kept.ptr)
    assert not consumer.done


def test_stream_numbers_are_dlpacks(gpu):
    buffer = Pool(gpu).alloc(gpu.default_queue(), 8)
    assert buffer.__dlpack_device__() == (2, 0)
    assert buffer.__cuda_array_interface__["stream"] == 1
    for stream in [None, -1, 1, 2]:
        buffer.__dlpack__(stream=stream)
    for stream in [0, -2]:
        with pytest.raises(ValueError, match="forbids"):
            buffer.__dlpack__(stream=stream)
    with pytest.raises(BufferError):
        buffer.__dlpack__(dl_device=(1, 0))


@pytest.mark.parametrize("kind", ["host", "shared"])
def test_numpy_sees_memory_that_the_host_can_reach(gpu, kind):
    buffer = Pool(gpu, kind).alloc(gpu.create_queue(), 4096)
    buffer.fill(3)
    assert np.from_dlpack(buffer).sum() == np.from_dlpack(buffer, device="cpu").sum() == 3 * 4096


@pytest.mark.filterwarnings("error")
def test_shared_memory_takes_hints(gpu):
    buffer = Pool(gpu, "shared").alloc(gpu.create_queue(), 1 << 20, zeroed=True)
    buffer.advise(Advice.SET_READ_MOSTLY)
    buffer.prefetch("host").synchronize()
    with pytest.raises(streampool.AdapterSpecificWarning):
        buffer.advise(Advice.BIAS_UNCACHED)


def test_numbas_array_keeps_the_queue_that_it_was_shown(numba_cuda, gpu):
    buffer = Pool(gpu).alloc(gpu.create_queue(), 4)
    buffer.fill(8)
    array = numba_cuda.as_cuda_array(buffer)
    buffer.move_to(gpu.create_queue())
    buffer.free()
    assert array.copy_to_host().tolist() == [8] * 4


def test_a_wrapped_stream_lives_as_long_as_its_buffers(cupy, gpu):
    stream = cupy.cuda.Stream(non_blocking=True)
    buffer = Pool(gpu).alloc(gpu.wrap_queue(stream), 4)
    assert buffer.queue.native == stream.ptr
    del stream
    buffer.fill(2)
    assert buffer.read() == b"\2" * 4


def test_another_process_writes_through_cupy(cupy, gpu, python):
    buffer = Pool(gpu, shareable=True).alloc(gpu.create_queue(), 4)
    buffer.fill(1)
    program = f"""
        import cupy, streampool
        gpu = streampool.Device("cuda")
        array = cupy.from_dlpack(gpu.open(gpu.create_queue(), {buffer.export()!r}))
        array += 1
    """
    assert python(program).stderr == ""
    assert buffer.read() == b"\2" * 4
