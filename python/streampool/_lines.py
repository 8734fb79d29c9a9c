"""Tells the native module which source files are not the user's own."""

import atexit
import os
import sys
import sysconfig
from types import ModuleType

from . import _native


def skip(library: ModuleType | None) -> None:
    """Puts a library's allocations down to its caller, wherever it is installed."""
    for folder in getattr(library, "__path__", ()):
        _native.skip_lines_in(_prefix(folder))


def start() -> None:
    # Debug builds lay their objects out differently.
    if sys.implementation.name != "cpython" or hasattr(sys, "gettotalrefcount"):
        return
    skip(sys.modules[__package__ or ""])
    pythons = [_prefix(sysconfig.get_path(name)) for name in ("stdlib", "scripts")]
    try:
        home = _prefix(os.getcwd())
    except FileNotFoundError:
        home = ""
    frame = sys._getframe()
    _native.start_finding_lines((_text(frame.f_code.co_filename), frame.f_lineno), pythons, home)
    atexit.register(_native.stop_finding_lines)


def _prefix(folder: str) -> str:
    return _text(os.path.join(folder, ""))


def _text(path: str) -> str:
    """As the native module reads it, which has no lone surrogates."""
    return "".join("\ufffd" if "\ud800" <= c <= "\udfff" else c for c in path)
