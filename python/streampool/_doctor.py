"""The checks of ``streampool doctor`` that need the interpreter. They import no library, which
would be slow and could start a driver, and print their findings as JSON."""

import json
import platform
import re
import runpy
import sys
from collections.abc import Iterator
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from ._native import VERSION
from ._torch import _LOST, _build

Finding = dict[str, str | None]

# The start of each distribution's name, and the release that our tests have run with.
_TESTED = {
    "cupy": (14, 2),
    "jax": (0, 10),
    "numba-cuda": (0, 30),
    "rmm": (26, 10),
}


def _finding(message: str, advice: str | None = None) -> Finding:
    status = "warning" if advice else "ok"
    return {"check": "libraries", "status": status, "message": message, "advice": advice}


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def _torch() -> Iterator[Finding]:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        yield _finding("torch is not installed")
        return
    folder = Path(spec.origin).parent
    try:
        build = runpy.run_path(str(folder / "version.py"))
        name = f"torch {build['__version__']}"
    except Exception as error:
        yield _finding(f"torch in {folder} has no version: {error!r}", "Install it again.")
        return
    hook = f"{name} gets only the pluggable hook, where {_LOST}"
    if build.get("hip"):
        yield _finding(hook, "Do without those on ROCm; the full allocator is for CUDA builds.")
    elif not build.get("cuda"):
        yield _finding(f"{name} is built for no GPU", "Install a CUDA or ROCm build of PyTorch.")
    elif _release(build["__version__"]) < _build._OLDEST:
        yield _finding(hook, "Install PyTorch {}.{} or later.".format(*_build._OLDEST))
    elif (layer := _build._cached(_key(build))).exists():
        yield _finding(f"{name} has its layer in {layer}")
    else:
        try:
            _build._cuda_headers(folder)
            yield _finding(f"{name} is supported; the first install() compiles its layer")
        except _build.BuildError:
            advice = "Install nvidia-cuda-runtime with pip, or set CUDA_HOME to a toolkit."
            yield _finding(f"cuda_runtime_api.h was not found, so {hook}", advice)


def _key(build: dict[str, str]) -> str:
    return f"{build['__version__']}-{build.get('git_version', '')[:12]}"


def _others() -> Iterator[Finding]:
    # A copy that comes earlier on the path hides a later one.
    named = [(found.metadata["Name"], found) for found in distributions()]
    versions = {name.lower().replace("_", "-"): it.version for name, it in named[::-1] if name}
    for library, tested in _TESTED.items():
        pattern = rf"{library}(-(cu|cuda|rocm)[-\dx]+)?"
        names = sorted(name for name in versions if re.fullmatch(pattern, name))
        if not names:
            yield _finding(f"{library} is not installed")
        elif len(names) > 1:
            advice = "Uninstall them all, and install the one for your driver."
            yield _finding(f"{' and '.join(names)} overwrite each other's files", advice)
        elif _release(version := versions[names[0]]) < tested:
            release = "{}.{}".format(*tested)
            message = f"{names[0]} {version} is older than {release}, which streampool has run with"
            yield _finding(message, f"Update it to {release} or later.")
        else:
            yield _finding(f"{names[0]} {version} is installed")


def findings() -> list[Finding]:
    ours = f"streampool {VERSION} is on Python {platform.python_version()} at {sys.executable}"
    return [_finding(ours), *_torch(), *_others()]


if __name__ == "__main__":
    print(json.dumps(findings()))
