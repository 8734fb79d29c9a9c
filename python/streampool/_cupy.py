"""CuPy's device and pinned memory."""

import gc
import os
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

import cupy
from cupy import cuda
from cupy.cuda import runtime

from . import _errors
from ._captures import announce_captures
from ._cupy_watch import Watch
from ._native import (
    Block,
    CuPyHook,
    Device,
    Pool,
    empty_cache,
    expect_plain_copies,
    figures,
    free_blocks,
    limit_growth,
)
from ._pools import DevicePools


class _Pools(DevicePools):
    def __missing__(self, ordinal: int) -> Pool:
        # Natively the first array makes the context current, and other libraries count on that.
        if ordinal == runtime.getDevice():
            runtime.setDevice(ordinal)
        return super().__missing__(ordinal)


_pools = _Pools("hip" if runtime.is_hip else "cuda")
_ERROR_MEMORY_ALLOCATION = 2


def check() -> None:
    own = cupy.get_default_memory_pool()
    if cuda.get_allocator() != own.malloc:
        raise _errors.TooLateError("CuPy has been given another allocator")
    # Asking the pool itself would start the driver. Its per-device pools exist only once that has.
    per_device = (p for held in gc.get_referents(own) if isinstance(held, tuple) for p in held)
    if any(pool.total_bytes() for pool in per_device):
        raise _errors.TooLateError(
            "CuPy has already allocated memory: call streampool.install() before the first array"
        )


def install() -> None:
    expect_plain_copies()
    cupy._default_memory_pool, cupy._default_pinned_memory_pool = MemoryPool(), PinnedMemoryPool()
    cuda.set_allocator(cupy._default_memory_pool.malloc)
    cuda.set_pinned_memory_allocator(cupy._default_pinned_memory_pool.malloc)
    announce_captures(cuda.stream._BaseStream, "begin_capture", "end_capture", _locate)


def _locate(stream: Any) -> tuple[Device, int]:
    return _pools[runtime.getDevice()].device, stream.ptr


class OutOfMemoryError(_errors.OutOfMemoryError, cuda.memory.OutOfMemoryError):
    """CuPy's error, with our explanation."""

    __init__ = MemoryError.__init__
    __reduce__ = MemoryError.__reduce__


def _current_or_per_thread(ordinal: int) -> Any:
    stream = cuda.get_current_stream(ordinal)
    return stream if stream.ptr else cuda.Stream.ptds


# With that switch, CuPy runs the null stream's work on the per-thread stream too.
_per_thread = int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0"))
_current_stream = _current_or_per_thread if _per_thread else cuda.get_current_stream


class _Devices(dict[int, tuple[Pool, Callable[[], Any]]]):
    """By ordinal: the pool, and a function that gives the current stream."""

    def __missing__(self, ordinal: int) -> tuple[Pool, Callable[[], Any]]:
        return self.setdefault(ordinal, (_pools[ordinal], partial(_current_stream, ordinal)))


_devices = _Devices()


class MemoryPool(cuda.MemoryPool):
    """The current device's default pool, in the shape that CuPy's users and its FFT plans call."""

    def __init__(self) -> None:
        super().__init__()
        self._watch = Watch()
        hook = CuPyHook.find(_devices, cuda, None if _per_thread else cuda.Stream.null)
        native = None if self._watch.limited else hook
        self.malloc = MethodType(native.malloc, self) if native else self._malloc

    def _malloc(self, size: int) -> Any:
        try:
            return self._take(size)
        except _errors.OutOfMemoryError:
            return self._collect_and_malloc(size)

    def _collect_and_malloc(self, size: int) -> Any:
        # As CuPy's pool does, since arrays in cycles may be all that is in the way.
        gc.collect()
        try:
            return self._take(size)
        except _errors.OutOfMemoryError as error:
            raise OutOfMemoryError(str(error)) from None

    def _take(self, size: int) -> Any:
        ordinal = runtime.getDevice()
        pool, current = _devices[ordinal]
        stream = current()
        keeper = None if isinstance(stream, cuda.ExternalStream) else stream
        is_watched = self._watch.limited or cuda.memory_hook._has_memory_hooks()
        alloc = self._watch.alloc if is_watched else Block.on_stream
        block = alloc(pool, size, stream.ptr, keeper, current)
        return cuda.MemoryPointer(cuda.UnownedMemory(block.ptr, size, block, ordinal), 0)

    def free_all_blocks(self, stream: object = None) -> None:
        empty_cache(_pools[runtime.getDevice()])

    def n_free_blocks(self) -> int:
        return free_blocks(_pools[runtime.getDevice()])

    def used_bytes(self) -> int:
        return figures(_pools[runtime.getDevice()]).used

    def free_bytes(self) -> int:
        stats = figures(_pools[runtime.getDevice()])
        return stats.pending + stats.cached

    def total_bytes(self) -> int:
        return figures(_pools[runtime.getDevice()]).reserved

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        pool = _pools[runtime.getDevice()]
        if fraction is not None:
            if size is not None or not 0 <= fraction <= 1:
                raise ValueError("give either a size, or a fraction from 0 to 1")
            size = int(pool.device.total_memory * fraction)
        if size is not None and size < 0:
            raise ValueError(f"memory limit size out of range: {size}")
        # As in CuPy's own pool, a limit below what is held stops growth and takes nothing away.
        limit_growth(pool, int(size or 0) or None)
        self._watch.lift_limit(pool)

    def get_limit(self) -> int:
        pool = _pools[runtime.getDevice()]
        return self._watch.limit(pool) or pool.limit or 0


@cache
def _pinned_pool(ordinal: int) -> Pool:
    return Device(_pools.backend, ordinal).default_pool("host")


class _PinnedMemory(cuda.PinnedMemory):
    def __init__(self, size: int) -> None:
        # CuPy holds a pinned block until its own transfers are done.
        self._block = Block.synchronous(_pinned_pool(runtime.getDevice()), size, idle=True)
        self.ptr, self.size = self._block.ptr, size

    def __del__(self) -> None:
        """The block frees itself."""


class PinnedMemoryPool(cuda.PinnedMemoryPool):
    """The current device's default pool of pinned host memory."""

    def malloc(self, size: int) -> Any:
        try:
            return cuda.PinnedMemoryPointer(_PinnedMemory(size), 0)
        except _errors.OutOfMemoryError as error:
            # On this one, CuPy falls back to a synchronous transfer.
            raise runtime.CUDARuntimeError(_ERROR_MEMORY_ALLOCATION) from error

    def free_all_blocks(self) -> None:
        # This lets go of the blocks of finished transfers.
        super().free_all_blocks()
        _pinned_pool(runtime.getDevice()).trim()

    def n_free_blocks(self) -> int:
        return free_blocks(_pinned_pool(runtime.getDevice()))
