"""The real CuPy on the CUDA rig, where it can make arrays but not compute."""

import textwrap
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(find_spec("cupy") is None, reason="cupy is not installed")

# CUDA's runtime refuses the rig, so the few calls that an allocation makes are answered here.
START = """
import copy, ctypes, gc, threading, weakref
from cupy_backends.cuda.api import runtime

ordinal = 0
answers = {"getDevice": lambda _: ordinal, "getDeviceCount": lambda _: 2}
answers = {name: ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(it) for name, it in answers.items()}
for name, answer in answers.items():
    ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(runtime.__pyx_capi__[name]), answer)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(answer))
runtime.getDevice, runtime.setDevice = lambda: ordinal, lambda _: None

import streampool
from streampool import _native
if not NATIVE:
    _native.CuPyHook = type("", (), {"find": lambda *_: None})
streampool.install()
import cupy

pool = streampool.Device("cuda").default_pool()
queues = []

def stream(kind=cupy.cuda.ExternalStream):
    queues.append(pool.device.create_queue())
    made = object.__new__(kind)
    cupy.cuda.stream._BaseStream.__init__(made, queues[-1].native, 0)
    return made

def empty(size=4096):
    return cupy.empty(size, "u1")

# From its second call on a stream, a thread keeps the GIL where it can.
empty()
assert isinstance(empty().data.mem, cupy.cuda.UnownedMemory) != NATIVE
"""


@pytest.fixture(params=[True, False], ids=["native", "through Python"])
def check(on_rig, request):
    def run(program, **env):
        program = f"NATIVE = {request.param}{START}{textwrap.dedent(program)}"
        assert on_rig(program, env=env).stderr == ""

    return run


def test_an_array_has_its_block_until_its_last_view_goes(check):
    check("""
        for ordinal in [0, 1]:
            own = streampool.Device("cuda", ordinal).default_pool()
            for size in [0, 1, 4096, 4096, 3 << 20, 3 << 20]:
                array = empty(size)
                memory, view = copy.copy(array.data.mem), array[1:]
                assert memory.size == size and memory.device_id == array.data.device_id == ordinal
                assert isinstance(memory, cupy.cuda.BaseMemory) and memory.ptr == array.data.ptr
                del array, memory
                assert own.stats().requested == size
                del view
                assert own.stats().used == 0
    """)


def test_a_block_is_put_down_to_its_line(check):
    check("""
        kept = [cupy.empty(4096, "u1") for _ in range(3)]
        holders = pool.holders()
        assert (holders.libraries, [*holders.lines.values()]) == ({"CuPy": 12288}, [12288])
        del kept
        assert not pool.holders().lines
    """)


def test_a_free_waits_for_the_stream_that_is_then_current(check):
    check("""
        driver, side = ctypes.CDLL("libcuda.so.1"), stream()
        word = pool.device.default_pool("host").alloc_sync(4)
        gate = ctypes.c_uint.from_address(word.ptr)
        gate.value = 0
        assert driver.cuStreamWaitValue32_v2(*map(ctypes.c_void_p, [side.ptr, word.ptr]), 1, 0) == 0
        address = empty().data.ptr
        array = empty()
        assert array.data.ptr == address
        with side:
            del array
            assert empty().data.ptr != address
        others = [empty() for _ in range(100)]
        assert address not in [other.data.ptr for other in others]
        gate.value = 1
        pool.device.synchronize()
    """)


def test_an_array_keeps_its_stream_unless_that_is_external(check):
    check("""
        for kind in [cupy.cuda.stream._BaseStream, cupy.cuda.ExternalStream]:
            with stream(kind) as side:
                array = empty()
            side = weakref.ref(side)
            assert (side() is None) == (kind is cupy.cuda.ExternalStream)
            del array
            assert (side(), pool.stats().used) == (None, 0)
    """)


def test_arrays_are_freed_by_exceptions_other_threads_and_the_exit(check):
    check("""
        try:
            [empty(), 1 / 0]
        except ZeroDivisionError:
            assert pool.stats().used == 0
        arrays = [empty()]
        other = threading.Thread(target=arrays.clear)
        other.start()
        other.join()
        assert pool.stats().used == 0
        with stream():
            arrays.append(empty())
        arrays.append(empty())
    """)


def test_hooks_are_told_and_a_shortage_collects_garbage(check):
    check("""
        sizes = []
        class Hook(cupy.cuda.MemoryHook):
            def malloc_postprocess(self, size, **_):
                sizes.append(size)
        with Hook():
            empty()
        assert sizes == [4096]

        gc.disable()
        pool.set_limit(64 << 20)
        for _ in range(3):
            cycle = [empty(40 << 20)]
            cycle.append(cycle)
            del cycle
        try:
            empty(100 << 20)
        except cupy.cuda.memory.OutOfMemoryError as error:
            assert isinstance(error, streampool.OutOfMemoryError)
        else:
            raise AssertionError
    """)


@pytest.mark.parametrize(
    "current", ["cupy.cuda.Stream.null", "stream(cupy.cuda.stream._BaseStream)", "stream()"]
)
def test_warm_calls_keep_the_gil(check, current):
    check(f"""
        import sys
        sys.setswitchinterval(1000)
        gate, ran = threading.Lock(), []
        gate.acquire()
        threading.Thread(target=lambda: ran.append(gate.acquire())).start()

        def churn():
            for _ in range(2000):
                [empty(size) for size in (256, 9 << 20, 3 << 20)]

        with {current}:
            churn()
            gate.release()
            churn()
            assert not ran, "another thread got the GIL"
    """)


def test_each_thread_may_have_its_own_default_stream(check):
    program = """
        arrays = [empty()]
        address = arrays[0].data.ptr
        with cupy.cuda.Stream.null:
            arrays.clear()
            assert empty().data.ptr == address
    """
    check(program, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1")
