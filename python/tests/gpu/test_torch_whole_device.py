"""Libraries that each need most of the GPU."""

import ctypes

import pytest
import streampool
from torch_cases import after, block, torch

cupy = pytest.importorskip("cupy")


@pytest.mark.whole_device
@after(streampool.install)
def test_one_librarys_idle_memory_serves_another_and_a_trim_serves_outsiders():
    free = torch.cuda.mem_get_info()[0]
    for _ in range(2):
        assert block(free * 9 // 10).fill_(1)[-1] == 1
        assert cupy.full(free * 6 // 10, 2, dtype=cupy.uint8)[-1] == 2

    driver, ptr, out_of_memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), 2
    half = ctypes.c_size_t(free // 2)
    assert driver.cuMemAlloc_v2(ctypes.byref(ptr), half) == out_of_memory
    torch.cuda.empty_cache()
    assert driver.cuMemAlloc_v2(ctypes.byref(ptr), half) == 0
