"""Compiles the C++ layer against the installed PyTorch, once for each version of either."""

import ctypes
import fcntl
import hashlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

from .. import _library

_SOURCES = Path(__file__).with_name("layer")
_OLDEST = (2, 11)


class BuildError(Exception):
    """The layer cannot be had here. The message says why."""


def command(torch_dir: Path, output: Path) -> list[str]:
    """The compiler's command line for the PyTorch package at `torch_dir`."""
    return [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-s"),
        f"-I{_library.include_dir()}",
        *("-isystem", str(torch_dir / "include"), "-isystem", str(_cuda_headers(torch_dir))),
        *("-idirafter", str(_SOURCES / "stand_in")),
        *(str(_SOURCES / "allocator.cpp"), "-o", str(output)),
        # These are loaded before the layer, and the CUDA runtime with them, so it needs no paths.
        *(f"-L{torch_dir / 'lib'}", "-lc10", "-lc10_cuda", str(_library.path())),
        *("-Wl,--no-as-needed", *map(str, torch_dir.glob("lib/libtorch_cpu.so"))),
    ]


def _cuda_headers(torch_dir: Path) -> Path:
    """Those of the runtime that pip installed for PyTorch, or else of a toolkit."""
    packages = [Path(folder) / "nvidia" for folder in (str(torch_dir.parent), *sys.path)]
    toolkits = [os.environ.get("CUDA_HOME", ""), sys.prefix, "/usr/local/cuda", "/usr"]
    roots = [root for folder in packages for root in sorted(folder.glob("cu*"))]
    for toolkit in (Path(folder) for folder in toolkits if folder):
        roots += [toolkit, *toolkit.glob("targets/*")]
    for root in roots:
        if (root / "include/cuda_runtime_api.h").exists():
            return root / "include"
    raise BuildError("cuda_runtime_api.h was not found; set CUDA_HOME")


def _cached(version: str) -> Path:
    digest = hashlib.sha256(os.uname().machine.encode())
    header = Path(_library.include_dir()) / "streampool.h"
    for source in (Path(__file__), header, *sorted(_SOURCES.rglob("*.[ch]*"))):
        digest.update(source.read_bytes())
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "streampool", f"torch-{version}-{digest.hexdigest()[:16]}.so")


def _build(torch_dir: Path, layer: Path) -> None:
    layer.parent.mkdir(parents=True, exist_ok=True)
    # Ranks that start together wait for one compiler. The lock goes with a process that dies.
    with open(layer.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if layer.exists():
            return
        # Machines may share the folder but not the lock, so each writes a file of its own.
        partial = layer.with_suffix(f".{os.uname().nodename}.part")
        arguments = command(torch_dir, partial)
        result = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            log = layer.with_suffix(".log")
            log.write_text(f"{shlex.join(arguments)}\n{result.stderr}")
            raise BuildError(f"{arguments[0]} failed; its output is in {log}")
        partial.replace(layer)


def load() -> ctypes.CDLL:
    """The layer, which is built first unless it is in the cache."""
    import torch

    if not torch.version.cuda:
        raise BuildError("it is for PyTorch's CUDA builds")
    if torch.__version__ < _OLDEST:
        raise BuildError("it needs PyTorch {}.{} or later".format(*_OLDEST))
    try:
        layer = _cached(f"{torch.__version__}-{torch.version.git_version[:12]}")
        if not layer.exists():
            _build(Path(torch.__file__).parent, layer)
        return ctypes.CDLL(str(layer))
    except OSError as error:
        raise BuildError(error) from error
