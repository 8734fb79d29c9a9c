"""JAX's device memory.

XLA has no hook for an allocator, but it can use the driver's stream-ordered one. So it is told to,
and its plug-in's calls to the driver are served by the pool, as under ``streampool exec``.
"""

import os
from collections.abc import Mapping
from functools import cache, wraps
from typing import Any

from jax._src import xla_bridge
from jaxlib import xla_client

from . import _native
from ._errors import TooLateError, UnsupportedError
from ._install import leave_alone

_PLUG_IN = "cuda"
_ALLOCATOR = "cuda_async"
_OPTIONS: dict[str, Any] = {"allocator": _ALLOCATOR, "preallocate": False}


def check() -> None:
    if _PLUG_IN in xla_bridge._backend_factories:
        raise TooLateError("JAX has already looked for its devices")


def install() -> None:
    load, make = xla_client.load_pjrt_plugin_dynamically, xla_client.make_c_api_client
    obstacle: Exception | None = UnsupportedError("its CUDA plug-in was loaded in an unknown way")

    @wraps(load)
    def load_plug_in(plugin_name: str, library_path: str) -> Any:
        nonlocal obstacle
        if plugin_name == _PLUG_IN:
            obstacle = _redirect(library_path)
        return load(plugin_name, library_path)

    @wraps(make)
    def make_client(
        plugin_name: str, options: Mapping[str, Any] | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if plugin_name != _PLUG_IN:
            return make(plugin_name, options, *args, **kwargs)
        if obstacle is None:
            before = _native.pools_configured()
            client = make(plugin_name, {**(options or {}), **_OPTIONS}, *args, **kwargs)
            # That allocator begins by setting its pool's release threshold.
            if _native.pools_configured() > before:
                _complete_memory_stats()
                return client
            del client
        leave_alone("jax", obstacle or UnsupportedError("XLA's calls do not reach the pool"))
        return make(plugin_name, options, *args, **kwargs)

    xla_client.load_pjrt_plugin_dynamically = load_plug_in
    xla_client.make_c_api_client = make_client


def _redirect(plug_in: str) -> Exception | None:
    """Returns the reason if it does not."""
    chosen = os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "default")
    if chosen.lower() not in ("default", _ALLOCATOR):
        return TooLateError(f"XLA_PYTHON_CLIENT_ALLOCATOR is {chosen}")
    try:
        _native.redirect(plug_in)
    except OSError as error:
        return UnsupportedError(str(error))
    return None


@cache
def _complete_memory_stats() -> None:
    """That allocator counts its own blocks, but gives 0 as its limit and leaves out the pool."""
    theirs = xla_client.Device.memory_stats

    def memory_stats(device: Any) -> dict[str, int] | None:
        figures: dict[str, int] | None = theirs(device)
        if figures is None or device.platform != "gpu":
            return figures
        pool = _native.Device("cuda", device.local_hardware_id).default_pool()
        stats, total = _native.figures(pool), pool.device.total_memory
        return figures | {
            "bytes_limit": total if pool.limit is None else min(pool.limit, total),
            "pool_bytes": stats.reserved,
            "peak_pool_bytes": stats.peak_reserved,
        }

    xla_client.Device.memory_stats = memory_stats
