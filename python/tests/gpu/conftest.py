import ctypes
import gc

import pytest
import streampool


@pytest.fixture(autouse=True)
def gpu():
    try:
        return streampool.Device("cuda")
    except streampool.UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def pool(gpu):
    """The default pool, empty but for what earlier tests still hold."""
    pool = gpu.default_pool()
    gc.collect()
    gpu.synchronize()
    pool.trim()
    yield pool
    pool.set_limit(None)


def taken_over(library, module):
    streampool.install(library)
    return pytest.importorskip(module)


@pytest.fixture
def cupy():
    return taken_over("cupy", "cupy")


@pytest.fixture
def numba_cuda():
    return taken_over("numba", "numba.cuda")


@pytest.fixture
def rmm():
    return taken_over("rmm", "rmm")


STALL = r"""
extern "C" __global__ void stall(volatile int *go) {
    for (long long start = clock64(); !*go && clock64() - start < 10000000000;) {}
}
"""


@pytest.fixture
def stall(cupy, gpu):
    """Holds CuPy's current stream until the result is called, or for some seconds at most."""
    kernel = cupy.RawKernel(STALL, "stall")
    kernel.compile()
    memory = cupy.cuda.alloc_pinned_memory(4)
    flag = ctypes.c_int.from_address(memory.ptr)
    flag.value = 0

    def release():
        flag.value = 1

    def stall():
        kernel((1,), (1,), (memory.ptr,))
        return release

    yield stall
    release()
    gpu.synchronize()
