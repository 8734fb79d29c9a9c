"""Numba's device memory, through its external memory manager interface."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba import cuda
from numba.cuda.cudadrv import driver

from ._errors import TooLateError, UnsupportedError
from ._native import Block, Pool, expect_plain_copies
from ._pools import DevicePools

_pools = DevicePools("cuda")
# Numba's simulator has no device memory.
_simulated = not hasattr(driver, "NumbaCUDAMemoryManager")


class _Allocation:
    """Frees its block when it is dropped, or at the end of `cuda.defer_cleanup()`."""

    def __init__(self, block: Block, deferrals: list[list[Block]]) -> None:
        self.block, self._deferrals = block, deferrals

    def __del__(self) -> None:
        for outermost in self._deferrals[:1]:
            outermost.append(self.block)


def check() -> None:
    if _simulated:
        return
    if driver._memory_manager is not None or driver.config.CUDA_MEMORY_MANAGER != "default":
        raise TooLateError(
            "Numba already has a memory manager: call streampool.install() before it first uses "
            "the GPU, and leave NUMBA_CUDA_MEMORY_MANAGER unset"
        )


def install() -> None:
    if _simulated:
        return
    expect_plain_copies()

    class MemoryManager(driver.NumbaCUDAMemoryManager):
        """Leaves pinned, mapped and managed arrays to Numba's own manager."""

        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **kwargs)
            self._deferrals: list[list[Block]] = []

        @property
        def _pool(self) -> Pool:
            return _pools[int(self.context.device.id)]

        def memalloc(self, size: int) -> Any:
            # Numba names no stream, for the allocation or for the free.
            block = Block.synchronous(self._pool, size)
            context, pointer = weakref.proxy(self.context), ctypes.c_void_p(block.ptr)
            owner = _Allocation(block, self._deferrals)
            return cuda.MemoryPointer(context, pointer, size, owner=owner)

        @contextmanager
        def defer_cleanup(self) -> Iterator[None]:
            self._deferrals.append([])
            try:
                with super().defer_cleanup():
                    yield
            finally:
                self._deferrals.pop()

        def get_memory_info(self) -> Any:
            stats, info = self._pool.stats(), super().get_memory_info()
            # Numba's own manager waits for pending frees, as does an allocation that needs them.
            pending = max(stats.pending - stats.graph_owned - stats.exported, 0)
            return info._replace(free=info.free + stats.cached + pending)

        def get_ipc_handle(self, memory: Any) -> Any:
            if self._pool.backing != "slabs":
                raise UnsupportedError("Numba's IPC handles need STREAMPOOL=backing=slabs")
            return super().get_ipc_handle(memory)

    cuda.set_memory_manager(MemoryManager)
