"""The real JAX and its CUDA plug-in on the CUDA rig, where they can move arrays but not compute."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RIG = HERE.parents[1] / "target/debug/deps/libstreampool_cuda_rig.so"

PROGRAM = """
import time, jax, numpy, pytest, streampool
from jax._src import hardware_utils
hardware_utils.has_visible_nvidia_gpu = lambda: True
MIB = 1 << 20

(device,) = jax.devices("cuda")
pool = streampool.Device("cuda").default_pool()
assert pool.stats().reserved == 0

with streampool.tag("weights"):
    weights = jax.device_put(numpy.full(32 * MIB, 7, "u1")).block_until_ready()
assert pool.stats().used == 32 * MIB
figures = {"bytes_in_use": 32 * MIB, "bytes_limit": 256 * MIB, "pool_bytes": pool.stats().reserved}
assert device.memory_stats().items() >= figures.items()
assert "<string>:12" in str(pool.holders()), pool.holders()
assert jax.devices("cpu")[0].memory_stats() is None

assert streampool.sleep("weights").released >= 32 * MIB
streampool.wake()
with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
    jax.device_put(numpy.zeros(300 * MIB, "u1")).block_until_ready()
assert numpy.asarray(weights)[-1] == 7

del weights
# XLA keeps an array until a thread of its own has seen the copy from it end.
deadline = time.monotonic() + 30
while pool.stats().used and time.monotonic() < deadline:
    time.sleep(0.01)
assert device.memory_stats()["bytes_in_use"] == pool.stats().used == 0
pool.alloc_sync(250 * MIB)
"""


@pytest.mark.parametrize("command", [["run"], ["exec", sys.executable]])
def test_its_arrays_are_the_pools(python, tmp_path, command):
    if find_spec("jax_cuda13_plugin") is None or not RIG.exists():
        pytest.skip("needs JAX's plug-in for CUDA 13, and the CUDA rig from `cargo test`")
    for name, flag in [
        ("libcuda.so.1", RIG),
        ("libcudart.so.13", "-DRUNTIME"),
        ("libnvidia-ml.so.1", "-DRUNTIME"),
    ]:
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", tmp_path / name]
        subprocess.run(["cc", *flags, HERE / "lenient_driver.c", flag], check=True)
    env = {
        "LD_LIBRARY_PATH": str(tmp_path),
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "STREAMPOOL": "limit=256MiB",
        "STREAMPOOL_CUDA_RIG_SWITCHES": "gpus=1",
    }
    said = python(["-m", "streampool", *command, "-c", PROGRAM], env=env).stderr
    assert "CUDA rig:" not in said
    assert "keeps its own allocator" not in said
