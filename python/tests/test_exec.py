"""The wheel's ``exec``, JAX's plug-in and the example for ONNX Runtime, on the CUDA rig."""

import re
import signal
import subprocess
import sys
import textwrap

import pytest

EXEC = [sys.executable, "-m", "streampool", "exec"]


def test_the_wheel_preloads_into_a_program_that_is_not_python():
    done = subprocess.run([*EXEC, "cat", "/proc/self/maps"], capture_output=True, text=True)
    assert "streampool/libstreampool_preload.so" in done.stdout
    assert done.stderr == ""


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ])
def test_the_program_does_not_inherit_pythons_signals(sent):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [*EXEC, "sh", "-c", f"ulimit -c 0; kill -{sent.value} $$"]
    assert subprocess.run(command, preexec_fn=as_in_a_terminal).returncode == -sent


def test_python_gets_install_and_one_pool_with_its_native_code(on_rig):
    program = """
        import ctypes, sys
        assert sys.modules["streampool._imports"]._actions.keys() >= {"torch", "cupy"}
        import streampool
        cuda, context, ptr = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
        cuda.cuInit(0)
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        cuda.cuCtxSetCurrent(context)
        with streampool.tag("native"):
            assert cuda.cuMemAlloc_v2(ctypes.byref(ptr), 8 << 20) == 0
        pool = streampool.Device("cuda").default_pool()
        assert pool.stats().used == 8 << 20
        streampool.sleep("native")
        assert pool.stats().reserved == 0
        streampool.wake()
        assert cuda.cuMemFree_v2(ptr) == 0
        assert pool.stats().used == 0

        # A stream that the program made is registered, so its pairs need no call to the driver.
        stream, calls = ctypes.c_void_p(), []
        cuda.cuStreamCreate(ctypes.byref(stream), 1)
        for _ in range(20):
            assert cuda.cuMemAllocAsync(ctypes.byref(ptr), 4096, stream) == 0
            assert cuda.cuMemFreeAsync(ptr, stream) == 0
            calls.append(pool.stats().driver_calls)
        assert pool.stats().allocs == 21 and calls[1] == calls[-1]
    """
    assert on_rig(program, under=EXEC).stderr == ""


def test_a_block_from_the_pool_itself_has_its_own_range_and_handle(on_rig):
    program = """
        import ctypes, streampool
        from ctypes import byref, c_size_t
        cuda, context, MIB = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), 1 << 20
        cuda.cuInit(0)
        cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
        cuda.cuCtxSetCurrent(context)
        assert cuda.cuMemAlloc_v2(byref(c_size_t()), 4096) == 0
        device, handles, places = streampool.Device("cuda"), set(), set()
        queue = device.create_queue()
        for _ in range(2):
            block = device.default_pool().alloc(queue, 100 * MIB)
            base, size, inside = c_size_t(), c_size_t(), c_size_t(block.ptr + 50 * MIB)
            assert cuda.cuMemGetAddressRange_v2(byref(base), byref(size), inside) == 0
            assert (base.value, size.value) == (block.ptr, 100 * MIB)
            for _ in range(2):
                handle = ctypes.create_string_buffer(64)
                assert cuda.cuIpcGetMemHandle(handle, inside) == 0
                handles.add(handle.raw)
            places.add(block.ptr)
            block.free()
        assert (len(places), len(handles)) == (1, 2)
    """
    assert on_rig(program, under=EXEC).stderr == ""


def test_a_probe_does_not_silence_the_report_of_a_full_pool(on_rig):
    program = """
        import ctypes
        cuda, context, ptr = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
        cuda.cuInit(0)
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        cuda.cuCtxSetCurrent(context)
        for mib, status in [(100, 2), (90, 2), (60, 0), (60, 2), (50, 2)]:
            assert cuda.cuMemAlloc_v2(ctypes.byref(ptr), mib << 20) == status
    """
    said = on_rig(program, under=EXEC, env={"STREAMPOOL": "limit=64MiB"}).stderr
    assert re.findall("Live blocks: (.*)", said) == ["0 B", "60.0 MiB"]


# As XLA does, it takes cuGetProcAddress from dlsym, and the rest from that.
PLUG_IN = r"""
#include <dlfcn.h>
#include <stddef.h>
#define CALL(name, ...) ((int (*)())find(#name))(__VA_ARGS__)
static void *context, *pool, *stream;
static void *find(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *found;
    ((int (*)())FIND(driver, "cuGetProcAddress_v2"))(name, &found, 13000, 0L, NULL);
    return found;
}
int start(int with_pool) {
    size_t threshold = -1;
    if (dlsym(RTLD_DEFAULT, "puts") == NULL) return -1;
    CALL(cuInit, 0);
    CALL(cuDevicePrimaryCtxRetain, &context, 0);
    CALL(cuCtxSetCurrent, context);
    CALL(cuStreamCreate, &stream, 1);
    CALL(cuDeviceGetDefaultMemPool, &pool, 0);
    return with_pool ? CALL(cuMemPoolSetAttribute, pool, 4, &threshold) : 0;
}
int allocate(void **ptr, int size) {
    return CALL(cuMemAllocFromPoolAsync, ptr, (size_t)size, pool, stream);
}
int release(void *ptr) { return CALL(cuMemFreeAsync, ptr, stream); }
"""
JAX = {
    "jaxlib/__init__.py": "",
    "jax/__init__.py": "from ._src.xla_bridge import client",
    "jaxlib/xla_client.py": """
        import ctypes
        class Device:
            memory_stats = None
        def load_pjrt_plugin_dynamically(plugin_name, library_path):
            global library
            library = ctypes.CDLL(library_path)
        def make_c_api_client(plugin_name, options=None, distributed_client=None):
            assert library.start(options["allocator"] == "cuda_async") == 0
            library.options = options
            return library
    """,
    "jax/_src/xla_bridge.py": """
        from jaxlib import xla_client
        _backend_factories = {}
        def client():
            _backend_factories["cuda"] = None
            xla_client.load_pjrt_plugin_dynamically("cuda", "./plugin.so")
            return xla_client.make_c_api_client("cuda", {"allocator": "default", "more": 1}, None)
    """,
}


@pytest.fixture
def stand_in_for_jax(tmp_path):
    def make(*flags, find="dlsym"):
        for name, text in JAX.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        flags = ["-std=gnu11", "-shared", "-fPIC", "-D_GNU_SOURCE", f"-DFIND={find}", *flags]
        command = ["cc", *flags, "-o", tmp_path / "plugin.so", "-x", "c", "-"]
        subprocess.run(command, input=PLUG_IN, text=True, check=True)

    return make


@pytest.mark.parametrize("flags", [["-Wl,-z,lazy"], ["-fno-plt", "-Wl,-z,now,-z,relro"]])
def test_jax_allocates_from_the_pool_with_nothing_preloaded(on_rig, stand_in_for_jax, flags):
    stand_in_for_jax(*flags)
    program = """
        import ctypes, streampool
        streampool.install()
        import jax
        xla, ptr = jax.client(), ctypes.c_void_p()
        assert xla.options.items() >= {"preallocate": False, "more": 1}.items()
        pool = streampool.Device("cuda").default_pool()
        assert pool.stats().reserved == 0
        with streampool.tag("weights"):
            assert xla.allocate(ctypes.byref(ptr), 40 << 20) == 0
        assert pool.stats().used == 40 << 20
        assert xla.allocate(ctypes.byref(ctypes.c_void_p()), 40 << 20) == 2
        streampool.sleep("weights")
        assert pool.stats().reserved == 0
        streampool.wake()
        assert xla.release(ptr) == 0
        pool.alloc_sync(60 << 20)
    """
    done = on_rig(program, env={"STREAMPOOL": "limit=64MiB"})
    assert "Warning" not in done.stderr


UNSEEN = '((void *(*)(void *, const char *))dlvsym(RTLD_DEFAULT, "dlsym", "GLIBC_2.34"))'


@pytest.mark.parametrize(
    ("find", "before", "env", "cause"),
    [
        (UNSEEN, "", {}, "XLA's calls do not reach the pool"),
        ("dlsym", "", {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}, "ALLOCATOR is platform"),
        ("dlsym", "jax.client()", {}, "JAX has already looked for its devices"),
    ],
)
def test_jax_is_left_alone_aloud(on_rig, stand_in_for_jax, find, before, env, cause):
    stand_in_for_jax(find=find)
    program = f"""
        import jax, streampool
        {before}
        try:
            streampool.install(*NAMES, strict=True)
            print(jax.client().options["allocator"])
        except streampool.Error as error:
            print(error)
    """
    done = on_rig(program.replace("NAMES", "[]"), env=env)
    assert done.stdout == "default\n"
    assert "jax keeps its own allocator" in done.stderr
    assert cause in done.stderr
    assert cause in on_rig(program.replace("NAMES", "['jax']"), env=env).stdout


def test_the_example_for_onnx_runtime_allocates_and_frees(on_rig, examples):
    (example,) = examples("jax-onnx.md")[1:]
    calls = """
        def function(name, *types):
            return ctypes.CFUNCTYPE(*types)(int(options["gpu_external_" + name]))
        allocate = function("alloc", ctypes.c_void_p, ctypes.c_size_t)
        ptr = allocate(1 << 20)
        assert ptr and pool.stats().used == 1 << 20
        assert allocate(1 << 40) is None
        function("free", None, ctypes.c_void_p)(ptr)
        function("free", None, ctypes.c_void_p)(None)
        assert pool.stats().used == 0
    """
    without_onnx = [line for line in example.splitlines() if "onnxruntime" not in line]
    assert on_rig("\n".join(without_onnx) + textwrap.dedent(calls)).stderr == ""
