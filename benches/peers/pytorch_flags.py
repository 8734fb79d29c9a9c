"""Prints the installed PyTorch's version, then the g++ flags for pytorch.cpp, one a line."""

import importlib.metadata
import importlib.util
import os
import shutil
import sys
from pathlib import Path

# Importing torch takes seconds, and only its files are needed.
spec = importlib.util.find_spec("torch")
if spec is None:
    sys.exit("python3 has no torch")
torch = Path(spec.origin).parent
if not (torch / "lib/libc10_cuda.so").exists():
    sys.exit(f"the torch in {torch} was built without CUDA")

wheels = [torch.parent / "nvidia" / name for name in ("cu13", "cuda_runtime")]
nvcc = shutil.which("nvcc")
toolkits = [
    os.environ.get("CUDA_HOME"),
    nvcc and Path(nvcc).resolve().parents[1],
    "/usr/local/cuda",
]
toolkits = [Path(root) for root in toolkits if root]

# The runtime must be the one that torch loads; its wheel lacks some headers that a toolkit has.
runtimes = [path for root in wheels + toolkits for path in sorted(root.glob("lib*/libcudart.so.*"))]
headers = [root for root in toolkits + wheels if (root / "include/crt/host_defines.h").exists()]
if not runtimes or not headers:
    sys.exit("found no CUDA runtime and headers; set CUDA_HOME")

print(importlib.metadata.version("torch"))
print(f"-I{torch}/include", f"-I{headers[0]}/include", sep="\n")
print(f"-L{torch}/lib", "-lc10_cuda", "-lc10", runtimes[0], sep="\n")
print(f"-Wl,-rpath,{torch}/lib:{runtimes[0].parent}")
