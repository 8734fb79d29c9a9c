"""Taking over the allocators of other libraries."""

import os
import sys
import warnings
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Literal

from . import _library, _lines, _native
from ._captures import look_out_for_other_captures
from ._imports import after_import

Library = Literal["torch", "cupy", "numba", "rmm", "jax"]

# The module that each plug-in needs. PyTorch's is the likeliest to fail, so it comes first.
_MODULES: dict[Library, str] = {
    "torch": "torch",
    "cupy": "cupy",
    "numba": "numba.cuda",
    "rmm": "rmm",
    "jax": "jax._src.xla_bridge",
}
_installed: set[Library] = set()
_strict: set[Library] = set()


def install(*libraries: Library, strict: bool = False) -> None:
    """Makes PyTorch, CuPy, Numba, RMM and JAX, or the `libraries` named, use the default pools.

    Those that have been imported are taken over now, and the others when they are. It makes no
    driver call, and calling it again does no harm. If one of them already uses another
    allocator, it raises `TooLateError` and changes nothing.

    With `strict`, it fails rather than falls back: PyTorch gets the full allocator or raises
    `UnsupportedError`, and a library that cannot be taken over at its import fails that import.

    Unless JAX is named, a failure to take it over is only ever a warning.
    """
    for library in libraries:
        if library not in _MODULES:
            raise ValueError(f"{library!r} is not one of {', '.join(_MODULES)}")
    wanted = [name for name in _MODULES if name in (libraries or _MODULES)]
    named, wanted = wanted, [name for name in wanted if name not in _installed]
    imported = [name for name in wanted if sys.modules.get(_MODULES[name]) is not None]
    # Programs that ran before JAX was among them must not begin to fail.
    optional = [] if libraries else ["jax"]
    attempted = [name for name in imported if name in optional]
    imported = [name for name in imported if name not in optional]

    _library.check()
    for library in imported:
        _plug_in(library).check()
    if strict:
        if "torch" in named and sys.modules.get("torch") is not None:
            _plug_in("torch").refuse_fallback()
        _strict.update(name for name in named if name not in optional)
    # NCCL would register a graph's buffers, and free pages move from under a registration.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")

    # Whichever library comes first makes the pool, which must suit PyTorch too.
    if "torch" in imported or ("torch" in wanted and find_spec("torch") is not None):
        _plug_in("torch").prepare()
    if "torch" in wanted:
        after_import("torch_memory_saver", lambda: _plug_in("torch").take_over_memory_saver())
    look_out_for_other_captures()
    _native.show_in_top()
    for library in imported:
        _take_over(library)
    for library in wanted:
        if library in attempted:
            _take_over_on_import(library)
        elif library not in imported:
            after_import(_MODULES[library], partial(_take_over_on_import, library))


def _plug_in(library: Library) -> ModuleType:
    return import_module(f"._{library}", __package__)


def _take_over(library: Library) -> None:
    _plug_in(library).install()
    _lines.skip(sys.modules.get(library))
    _installed.add(library)


def _take_over_on_import(library: Library) -> None:
    try:
        _plug_in(library).check()
        if library == "torch" and library in _strict:
            _plug_in(library).refuse_fallback()
        _take_over(library)
    except Exception as error:
        # Raising would fail an import that has worked, and these libraries survive no second one.
        leave_alone(library, error)


def leave_alone(library: Library, cause: Exception) -> None:
    """Warns that a library was not taken over, or raises `cause` if `install` was strict."""
    if library in _strict:
        raise cause
    message = f"{library} keeps its own allocator, as streampool could not replace it: {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=4)
