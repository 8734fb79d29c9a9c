"""A stream-ordered memory pool for accelerators."""

from . import _native
from ._errors import Error, TooLateError

__all__ = ["Error", "TooLateError"]
__version__ = _native.VERSION
