"""A leak planted in a loop is named by file and line, in the error and in `top`."""

import pytest

PROGRAM = """\
import json, os, subprocess, sys, streampool
streampool.install()
{setup}
kept = []
try:
    while True:
        {step}
        kept.append({leak})
except {error} as error:
    print(error)
top = [sys.executable, "-m", "streampool", "top", str(os.getpid()), "--json"]
[seen] = json.loads(subprocess.check_output(top))
assert seen["holders"][0]["name"] == "program.py:8", seen
holders = streampool.holders()
assert next(iter(holders.libraries)) == "{library}", holders
# The context alone takes hundreds of megabytes.
assert holders.elsewhere > 100 << 20, holders
assert holders.outside_pools is None or holders.outside_pools > 100 << 20, holders
"""
TORCH = {
    "library": "PyTorch",
    "setup": "import torch; model = torch.nn.Linear(1024, 1024).cuda()",
    "step": "x = torch.randn(256, 1024, device='cuda'); model(x).square().sum().backward()",
    "leak": "torch.nn.functional.pad(x, (0, 7168))",
    "error": "RuntimeError",
}
CUPY = {
    "library": "CuPy",
    "setup": "import cupy",
    "step": "x = cupy.ones((256, 1024), 'f4'); (x * x).sum()",
    "leak": "cupy.tile(x, 8)",
    "error": "cupy.cuda.memory.OutOfMemoryError",
}


@pytest.mark.parametrize("case", ["torch", "torch on the hook", "cupy"])
def test_a_leak_is_named(python, tmp_path, case):
    pytest.importorskip(case.split()[0])
    env = {"STREAMPOOL": "limit=1GiB"}
    if case.endswith("hook"):
        env |= {"CXX": "false", "XDG_CACHE_HOME": str(tmp_path)}
    program = PROGRAM.format_map(CUPY if case == "cupy" else TORCH)
    start, _, largest, *_ = python(program, env=env).stdout.splitlines()
    assert largest.endswith("  program.py:8")
    assert case == "cupy" or start.startswith("CUDA out of memory. Tried to allocate ")
