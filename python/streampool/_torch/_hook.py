"""PyTorch's pluggable allocator hook, for where the full layer cannot be built."""

import ctypes
from typing import Any

import torch

from .. import _library
from .._captures import announce_captures
from .._native import Device, expect_plain_copies, figures
from .._pools import DevicePools

_pools = DevicePools("hip" if torch.version.hip else "cuda")


def install() -> bool:
    """Says whether it was in time."""
    path = str(_library.path())
    library = ctypes.CDLL(path)
    allocator = torch.cuda.CUDAPluggableAllocator(
        path, "streampool_torch_alloc", "streampool_torch_free"
    )

    def address(name: str) -> int | None:
        return ctypes.cast(library[name], ctypes.c_void_p).value

    # Without these, `record_stream` and `empty_cache` silently do nothing.
    allocator.allocator().set_record_stream_fn(address("streampool_torch_record_stream"))
    allocator.allocator().set_reset_fn(address("streampool_torch_empty_cache"))
    try:
        torch.cuda.change_current_allocator(allocator)
    except RuntimeError:
        return False
    expect_plain_copies()
    announce_captures(torch.cuda.CUDAGraph, "capture_begin", "capture_end", _current_stream)
    _answer_from_the_pool()
    return True


def _current_stream(_graph: object) -> tuple[Device, int]:
    stream = torch.cuda.current_stream()
    return _pools[stream.device.index].device, stream.cuda_stream


def _answer_from_the_pool() -> None:
    """The hook has no callback for statistics, and all of PyTorch's calls for them raise."""
    answers = {
        "_cuda_memoryStats": _memory_stats,
        "_cuda_resetPeakMemoryStats": _reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": _reset_totals,
        "_accelerator_getDeviceStats": _memory_stats,
        "_accelerator_resetPeakStats": _reset_peaks,
        "_accelerator_resetAccumulatedStats": _reset_totals,
        "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
        "_accelerator_emptyCache": torch.cuda.empty_cache,
    }
    for name, answer in answers.items():
        setattr(torch._C, name, answer)


# By ordinal: the pool's counters when the totals were last reset.
_before: dict[int, dict[str, int]] = {}


def _counters(ordinal: int) -> dict[str, int]:
    stats = figures(_pools[ordinal])
    return {name: getattr(stats, name) for name in ("allocs", "frees", "growths", "host_waits")}


def _reset_totals(ordinal: int) -> None:
    _before[ordinal] = _counters(ordinal)


def _reset_peaks(ordinal: int) -> None:
    _pools[ordinal].reset_peaks()


def _memory_stats(ordinal: int) -> dict[str, Any]:
    """PyTorch's keys. What the pool does not count is 0."""
    stats, before = figures(_pools[ordinal]), _before.get(ordinal, {})

    def since_reset(name: str) -> int:
        return int(getattr(stats, name)) - before.get(name, 0)

    def stat(current: int = 0, peak: int = 0, allocated: int = 0, freed: int = 0) -> dict[str, int]:
        return {"current": current, "peak": peak, "allocated": allocated, "freed": freed}

    live = stats.allocs - stats.frees
    blocks = stat(live, 0, since_reset("allocs"), since_reset("frees"))
    used = stat(stats.used, stats.peak_used)
    overall = {
        "allocation": blocks,
        "active": blocks,
        "allocated_bytes": used,
        "active_bytes": used,
        "requested_bytes": stat(stats.requested),
        "reserved_bytes": stat(stats.reserved, stats.peak_reserved),
        "segment": stat(),
        "inactive_split": stat(),
        "inactive_split_bytes": stat(),
    }
    return {
        **{k: {"all": v, "small_pool": stat(), "large_pool": stat()} for k, v in overall.items()},
        "oversize_allocations": stat(),
        "oversize_segments": stat(),
        "num_alloc_retries": since_reset("host_waits"),
        "num_sync_all_streams": since_reset("host_waits"),
        "num_device_alloc": since_reset("growths"),
        "num_device_free": 0,
        "num_ooms": 0,
        "max_split_size": -1,
    }
