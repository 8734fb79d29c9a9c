"""Compiles the C++ layer against the installed PyTorch, once for each version of either."""

import argparse
import ctypes
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from .. import _library

_SOURCES = Path(__file__).with_name("layer")
_OLDEST = (2, 9)
USAGE = "python -m streampool build-torch-layer"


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


def _attempt(arguments: list[str]) -> str:
    """A line that changes with the command, and with the compiler that it would run."""
    compiler = shutil.which(arguments[0])
    if compiler is None:
        raise BuildError(f"there is no compiler `{arguments[0]}`; install one, or set CXX")
    return f"{shlex.join(arguments)}  # {compiler}, of {os.stat(compiler).st_mtime_ns}\n"


def _build(torch_dir: Path, layer: Path, *, retry: bool = False) -> None:
    layer.parent.mkdir(parents=True, exist_ok=True)
    # Ranks that start together wait for one compiler. The lock goes with a process that dies.
    with open(layer.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if layer.exists():
            return
        log, attempt = layer.with_suffix(".log"), _attempt(command(torch_dir, layer))
        failure = BuildError(f"the compiler failed, as {log} shows. `{USAGE}` tries again")
        if not retry and log.exists() and log.read_text().startswith(attempt):
            raise failure
        # Machines may share the folder but not the lock, so each writes a file of its own.
        partial = layer.with_suffix(f".{os.uname().nodename}.part")
        arguments = command(torch_dir, partial)
        result = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
        if result.returncode < 0:
            raise BuildError(f"the compiler was killed by signal {-result.returncode}")
        if result.returncode != 0:
            log.write_text(attempt + result.stderr)
            raise failure
        partial.replace(layer)
        log.unlink(missing_ok=True)


def load(*, retry: bool = False) -> ctypes.CDLL:
    """The layer, which is built first unless it is in the cache or that has failed before."""
    import torch

    if not torch.version.cuda:
        raise BuildError("it is for PyTorch's CUDA builds")
    if torch.__version__ < _OLDEST:
        raise BuildError("it needs PyTorch {}.{} or later".format(*_OLDEST))
    try:
        layer = _cached(f"{torch.__version__}-{torch.version.git_version[:12]}")
        if not layer.exists():
            _build(Path(torch.__file__).parent, layer, retry=retry)
        return ctypes.CDLL(str(layer))
    except OSError as error:
        raise BuildError(error) from error


def main(arguments: list[str]) -> int:
    """Builds the layer ahead of time, and prints its path."""
    about = "Compiles the layer for the installed PyTorch into the cache. It needs no GPU."
    argparse.ArgumentParser(USAGE, description=about).parse_args(arguments)
    try:
        print(load(retry=True)._name)
    except (BuildError, ImportError) as error:
        print(f"streampool: PyTorch's layer could not be built: {error}", file=sys.stderr)
        return 1
    return 0
