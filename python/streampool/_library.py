"""Where native code finds the C interface of this package."""

import ctypes
import os
from pathlib import Path

from . import _native
from ._errors import TooLateError


def path() -> Path:
    """The shared library, whose soname is ``libstreampool.so``."""
    return Path(_native.__file__)


def include_dir() -> Path:
    """The folder of ``streampool.h`` and the other headers."""
    return Path(__file__).with_name("include")


def check() -> None:
    """Raises `TooLateError` if native code would link to another copy, with pools of its own."""
    first = ctypes.CDLL("libstreampool.so", os.RTLD_NOLOAD)
    if first._handle != ctypes.CDLL(_native.__file__)._handle:
        raise TooLateError(
            "another libstreampool.so was loaded before this package, and has pools of its own: "
            "import streampool before the library that links it"
        )
