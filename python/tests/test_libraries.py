"""The real CuPy, Numba and RMM, as far as they go with no GPU."""

from importlib.util import find_spec

import pytest

TAKEN_OVER = {
    "cupy": "type(cupy.cuda.get_allocator().__self__).__module__ == 'streampool._cupy'",
    "numba.cuda": "numba.cuda.cudadrv.driver._memory_manager.__module__ == 'streampool._numba'",
    "rmm": "type(rmm.mr.get_per_device_resource(1)) is rmm.mr.CallbackMemoryResource",
}

REPLACE = {
    "cupy": "cupy.cuda.set_allocator(cupy.cuda.malloc_managed)",
    "numba.cuda": "numba.cuda.set_memory_manager(numba.cuda.cudadrv.driver.NumbaCUDAMemoryManager)",
    "rmm": "rmm.mr.set_per_device_resource(0, rmm.mr.ManagedMemoryResource())",
}

# With no driver, a call to it would have raised.
DRIVER_IS_NOT_STARTED = """
import ctypes, ctypes.util
if driver := ctypes.util.find_library("cuda"):
    assert ctypes.CDLL(driver).cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
"""


@pytest.fixture(params=TAKEN_OVER)
def module(request):
    package = request.param.partition(".")[0]
    if find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    return request.param


@pytest.mark.parametrize("first", [True, False], ids=["install first", "import first"])
def test_a_library_is_taken_over_with_no_driver_call(python, module, first):
    steps = ["import streampool; streampool.install()", f"import {module}"]
    program = [*(steps if first else steps[::-1]), steps[0], f"assert {TAKEN_OVER[module]}"]
    assert python("\n".join([*program, DRIVER_IS_NOT_STARTED])).stderr == ""


def test_the_users_own_allocator_is_not_replaced(python, module):
    program = f"import streampool, {module}; {REPLACE[module]}; streampool.install()"
    assert "streampool.TooLateError" in python(program, status=1).stderr


def test_numbas_simulator_is_left_alone(python):
    if find_spec("numba") is None:
        pytest.skip("numba is not installed")
    program = "import streampool, numba.cuda; streampool.install(); numba.cuda.device_array(4)"
    python(program, env={"NUMBA_ENABLE_CUDASIM": "1"})
