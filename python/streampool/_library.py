"""Where native code finds the C interface of this package."""

from pathlib import Path

from . import _native


def path() -> Path:
    """The shared library, whose soname is ``libstreampool.so``."""
    return Path(_native.__file__)


def include_dir() -> Path:
    """The folder of ``streampool.h`` and the other headers."""
    return Path(__file__).with_name("include")
