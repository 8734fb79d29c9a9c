"""Who holds the memory: lines, libraries and tags, in an answer, an error and a recording."""

import csv
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import streampool
from streampool._native import Block

MIB = 1 << 20


def line_above():
    return f"test_holders.py:{inspect.currentframe().f_back.f_lineno - 1}"


def lines(holders):
    return {name.rpartition("/")[2]: size for name, size in holders.lines.items()}


def test_the_error_names_a_leak_with_nothing_switched_on(device):
    pool, queue, leak = streampool.Pool(device, limit="32MiB"), device.create_queue(), []
    with pytest.raises(streampool.OutOfMemoryError) as error:
        while True:
            pool.alloc(queue, MIB).free()
            leak.append(pool.alloc(queue, 4 * MIB))
    assert f"{line_above()}\nBy library: streampool.Pool " in str(error.value)
    assert list(lines(pool.holders()).values()) == [len(leak) * 4 * MIB]


def test_each_plug_ins_blocks_go_under_its_library(host):
    pool, queue = streampool.Pool(host), host.create_queue()
    blocks = [
        Block.on_stream(pool, 8 * MIB, queue.native),
        Block.on_stream(pool, 6 * MIB, queue.native, rmm=True),
        Block.synchronous(pool, 4 * MIB),
    ]
    holders = pool.holders()
    libraries = [("CuPy", 8 * MIB), ("RMM", 6 * MIB), ("Numba", 4 * MIB)]
    assert list(holders.libraries.items()) == libraries
    assert (len(holders.lines), holders.unattributed, holders.used) == (3, 0, 18 * MIB)
    blocks.clear()
    assert pool.holders().libraries == {}


def test_two_answers_show_what_grew(device):
    pool, queue = streampool.Pool(device), device.create_queue()
    with pool.alloc(queue, 8 * MIB), streampool.tag("cache"):
        cache = pool.alloc_growable(queue, 1 << 30)
        where, before = line_above(), pool.holders()
        cache.resize(64 * MIB)
        growth = pool.holders().since(before)
    assert lines(growth) == {where: growth.used}
    assert growth.tags == {"cache": growth.used} and growth.used >= 64 * MIB
    assert where in str(growth)


def test_code_that_is_compiled_anew_has_its_own_lines(host):
    pool, kept, expected = streampool.Pool(host), [], {}
    for number, name in enumerate(["cell", "célula", "单元", "🙂"] * 20):
        source = "\n" * number + "kept.append(pool.alloc_sync(512))"
        exec(compile(source, name, "exec"), {"kept": kept, "pool": pool})
        expected[f"{name}:{number + 1}"] = 512
    assert pool.holders().lines == expected


def test_a_line_is_the_users_own_or_else_that_of_the_installed_program(python, tmp_path):
    packages = tmp_path / "site-packages"
    (packages / "rmm").mkdir(parents=True)
    (packages / "rmm/__init__.py").write_text("def empty(pool): return pool.alloc_sync(512)")
    (packages / "server.py").write_text("import rmm\ndef serve(pool): return rmm.empty(pool)")
    program = """
        import concurrent.futures, rmm, server, streampool
        streampool._lines.skip(rmm)
        pool = streampool.Pool(streampool.Device("host"))
        kept = [server.serve(pool) for _ in range(2)]
        kept.append(concurrent.futures.ThreadPoolExecutor().submit(server.serve, pool).result())
        assert pool.holders().lines == {"program.py:5": 1024, "server.py:2": 512}, pool.holders()
    """
    python(program, env={"PYTHONPATH": ":".join([str(packages), *sys.path])})


def test_metrics_are_flat_and_sum_a_devices_pools(python):
    python("""
        import streampool
        device = streampool.Device("host")
        pools = [streampool.Pool(device, limit="64MiB"), streampool.Pool(device, "host")]
        pools.append(streampool.Pool(device, limit="32MiB"))
        kept = [pool.alloc_sync(1024) for pool in pools]
        metrics = streampool.metrics()
        assert metrics["streampool/host0/device/used_bytes"] == streampool.holders().used == 2048
        assert metrics["streampool/host0/device/limit_bytes"] == 96 << 20
        assert metrics["streampool/host0/host/allocs_total"] == 1
        assert {type(value) for value in metrics.values()} == {int}
    """)


def test_a_recording_has_pythons_lines(python, tmp_path):
    program = """
        import streampool
        with streampool.tag("weights, tied"):
            streampool.Device("host").default_pool().alloc_sync(100)
    """
    python(program, env={"STREAMPOOL": "record=run.csv"})
    alloc, free = csv.DictReader((tmp_path / "run.csv").read_text().splitlines())
    assert (alloc["line"], alloc["tag"]) == ("program.py:4", "weights, tied")
    assert (free["line"], free["tag"]) == ("", "")
    python(["-m", "streampool", "replay", "run.csv", "--backend", "sim"])


def test_attribution_can_be_turned_off(host):
    pool = streampool.Pool(host, stacks=False)
    with pool.alloc_sync(MIB):
        holders = pool.holders()
    assert (holders.lines, holders.libraries, holders.unattributed) == ({}, {}, MIB)


RIG = Path(__file__).parents[2] / "target/debug/streampool-cuda-rig"
# As `nvml.h` declares them. It lists another process first.
NVML = """
#include <stdlib.h>
#include <string.h>
typedef struct { unsigned pid; unsigned long long used; unsigned gpu, compute; } Process;
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {
    return strcmp(uuid, "GPU-01010101-0101-0101-0101-010101010101") ? 6 : (*device = device, 0);
}
int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, Process *all) {
    if (*count < 2) return *count = 2, 7;
    all[0] = (Process){0, 1 << 30}, all[1] = (Process){atoi(getenv("PID")), atoll(getenv("USED"))};
    return *count = 2, 0;
}
"""
ON_THE_HOOK = """
import ctypes, os, streampool
MIB, library = 1 << 20, ctypes.CDLL(streampool.library_path())
library.streampool_last_error.restype = ctypes.c_char_p
pool = streampool.Device("cuda").default_pool()
unpooled, driver, context = ctypes.c_void_p(), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert driver.cuCtxSetCurrent(context) == 0
assert driver.cuMemAlloc_v2(ctypes.byref(unpooled), 96 * MIB) == 0
os.environ.update(PID=str(os.getpid()), USED=str(96 * MIB))
while library.streampool_torch_alloc(16 * MIB, 0, None):
    pass
print(library.streampool_last_error().decode())
# In a PID namespace, the driver has another number for us.
os.environ["PID"] = "4194305"
holders = pool.holders()
assert (holders.elsewhere, holders.outside_pools) == (96 * MIB, None), holders
"""


@pytest.mark.skipif(not RIG.exists(), reason="needs `cargo build -p streampool-cuda-rig`")
def test_the_hooks_error_has_the_line_and_what_lies_outside_the_pool(tmp_path):
    compile = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(compile, input=NVML, text=True, check=True)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "STREAMPOOL": "limit=64MiB"}
    command = [RIG, sys.executable, "-c", ON_THE_HOOK]
    start, *holders = subprocess.check_output(command, env=env, text=True).splitlines()
    assert start.startswith("CUDA out of memory. Tried to allocate 16.00 MiB. GPU 0 has a total")
    assert holders == [
        "Live blocks: 64.0 MiB",
        "   64.0 MiB  <string>:11",
        "By library: PyTorch 64.0 MiB",
        "Also on the device: the rest of this process 32.0 MiB, other processes 64.0 MiB",
    ]
