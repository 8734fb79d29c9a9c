"""A stream-ordered memory pool for accelerators.

``install()`` gives PyTorch, CuPy, Numba and RMM one pool per device. ``default_device()`` is the
way in to pools, queues and buffers of your own.
"""

from . import _lines, _native
from ._errors import (
    AdapterSpecificError,
    AdapterSpecificWarning,
    DriverError,
    Error,
    ForkedError,
    MisuseError,
    OutOfMemoryError,
    SettingError,
    ShareError,
    TooLateError,
    UnavailableError,
    UnsupportedError,
)
from ._install import install
from ._library import include_dir
from ._library import path as library_path
from ._native import (
    Buffer,
    Device,
    Event,
    Holders,
    Import,
    Pool,
    Queue,
    default_device,
    devices,
    holders,
    metrics,
    start_recording,
    stop_recording,
)
from ._sleep import sleep, tag, wake
from ._values import Advice, Slept, Stats, TagStats

__all__ = [
    "AdapterSpecificError",
    "AdapterSpecificWarning",
    "Advice",
    "Buffer",
    "Device",
    "DriverError",
    "Error",
    "Event",
    "ForkedError",
    "Holders",
    "Import",
    "MisuseError",
    "OutOfMemoryError",
    "Pool",
    "Queue",
    "SettingError",
    "ShareError",
    "Slept",
    "Stats",
    "TagStats",
    "TooLateError",
    "UnavailableError",
    "UnsupportedError",
    "default_device",
    "devices",
    "holders",
    "include_dir",
    "install",
    "library_path",
    "metrics",
    "sleep",
    "start_recording",
    "stop_recording",
    "tag",
    "wake",
]
__version__ = _native.VERSION

_lines.start()

# Tracebacks and pickles then show the public names.
for _public in map(globals().get, __all__):
    if isinstance(_public, type) and _public.__module__ != __name__:
        _public.__module__ = __name__
