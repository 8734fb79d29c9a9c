"""Tensors on several streams, PyTorch's own and others'."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

from torch_cases import (
    A_WHILE,
    GIB,
    MIB,
    block,
    filled,
    holds,
    like_native,
    load_kernels,
    on_streampool,
    torch,
)


def external_stream():
    """A stream that PyTorch did not make, and a function that destroys it."""
    torch.zeros(1, device="cuda")
    driver, handle, non_blocking = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), 1
    assert driver.cuStreamCreate(ctypes.byref(handle), non_blocking) == 0
    return torch.cuda.ExternalStream(handle.value), lambda: driver.cuStreamDestroy_v2(handle)


def survives_a_free_during_its_use(side, declare):
    load_kernels()
    copy, source = filled(0), filled(1)
    side.wait_stream(torch.cuda.current_stream())
    if declare:
        source.record_stream(side)
    with torch.cuda.stream(side):
        torch.cuda._sleep(A_WHILE)
        copy.copy_(source)
    del source
    overwriters = [filled(2) for _ in range(8)]
    torch.cuda.synchronize()
    return holds(copy, 1) and holds(overwriters[0], 2)


@like_native
def test_record_stream_covers_work_up_to_the_free():
    for side in (torch.cuda.Stream(), external_stream()[0]):
        assert survives_a_free_during_its_use(side, declare=True)
        with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
            assert survives_a_free_during_its_use(side, declare=True)


@on_streampool
def test_that_race_is_real_without_record_stream():
    assert not survives_a_free_during_its_use(torch.cuda.Stream(), declare=False)


def outlives_its_external_stream():
    load_kernels()
    copy = filled(0)
    stream, destroy = external_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        source = filled(1)
        torch.cuda._sleep(A_WHILE)
        copy.copy_(source)
    assert destroy() == 0
    del source
    # The driver gives this one the same handle.
    with torch.cuda.stream(external_stream()[0]):
        overwriters = [filled(2) for _ in range(8)]
    torch.cuda.synchronize()
    assert holds(copy, 1)
    assert holds(overwriters[0], 2)


@on_streampool
def test_a_tensor_outlives_its_external_stream():
    outlives_its_external_stream()


@like_native
def test_a_third_stream_does_not_get_what_a_second_still_reads():
    load_kernels()
    reader, third = torch.cuda.Stream(), torch.cuda.Stream()
    for owner in (torch.cuda.current_stream(), torch.cuda.Stream(), external_stream()[0]):
        copy = filled(0)
        with torch.cuda.stream(owner):
            source = filled(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(reader):
            torch.cuda._sleep(A_WHILE)
            copy.copy_(source)
        del source
        with torch.cuda.stream(third):
            overwriters = [filled(2) for _ in range(8)]
        assert not reader.query()
        torch.cuda.synchronize()
        assert holds(copy, 1) and holds(overwriters[0], 2)
        del overwriters
        torch.cuda.empty_cache()


@like_native
def test_an_external_stream_has_back_at_once_what_is_freed_while_it_is_not_current():
    load_kernels()
    stream, addresses = external_stream()[0], set()
    torch.cuda._sleep(A_WHILE)
    for _ in range(50):
        with torch.cuda.stream(stream):
            tensor = block(256 * MIB)
        addresses.add(tensor.data_ptr())
        del tensor
    return len(addresses)


@on_streampool
def test_a_free_gives_its_thread_no_context():
    stream = external_stream()[0]
    with torch.cuda.stream(stream):
        tensors = [block(MIB), block(MIB)]
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        tensors.append(block(MIB))
    tensors.append(block(MIB))
    for index in range(1, 4):
        tensors[index].record_stream(torch.cuda.Stream())

    def free():
        tensors.clear()
        context = ctypes.c_void_p()
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(free).result() is None


def test_the_race_detector_hears_of_each_tensor(python):
    program = """
        import streampool, time, torch
        streampool.install()
        streams, addresses = [torch.cuda.Stream(), torch.cuda.Stream()], set()
        for step in range(8):
            with torch.cuda.stream(streams[step % 2]):
                addresses.add(torch.ones(16 << 20, device="cuda").data_ptr())
            time.sleep(0.05)
        assert len(addresses) < 4
    """
    assert python(program, env={"TORCH_CUDA_SANITIZER": "1"}).stderr == ""


@on_streampool
def test_a_busy_external_stream_reuses_its_own_memory():
    load_kernels()
    with torch.cuda.stream(external_stream()[0]):
        torch.cuda._sleep(A_WHILE)
        assert len({block(256 * MIB).data_ptr() for _ in range(50)}) == 1


@on_streampool
def test_streams_share_what_they_free():
    for _ in range(8):
        with torch.cuda.stream(torch.cuda.Stream()):
            block(GIB).fill_(1)
        torch.cuda.synchronize()
    assert torch.cuda.max_memory_reserved() <= 2.2 * GIB


@on_streampool
def test_threads_on_their_own_streams_keep_their_values_under_a_limit():
    torch.cuda.set_per_process_memory_fraction(GIB / torch.cuda.mem_get_info()[1])

    def churn(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            wrong = torch.zeros((), device="cuda", dtype=torch.int64)
            for step in range(300):
                count = 1 + (step * 7919 * value) % (4 * MIB)
                first, second = filled(value, count), filled(-value, count)
                wrong += (first != -second).sum()
            return int(wrong)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(churn, (101, 202, 303, 404))) == [0] * 4
    assert torch.cuda.memory_allocated() == 0
