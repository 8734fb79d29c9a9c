"""Numba's device memory, through its external memory manager interface."""

import ctypes
import weakref
from typing import Any

from numba import cuda
from numba.cuda.cudadrv import driver

from ._errors import TooLateError, UnsupportedError
from ._native import Block, Pool
from ._pools import DevicePools

_pools = DevicePools("cuda")
# Numba's simulator has no device memory.
_simulated = not hasattr(driver, "NumbaCUDAMemoryManager")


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

    class MemoryManager(driver.NumbaCUDAMemoryManager):
        """Leaves pinned, mapped and managed arrays to Numba's own manager."""

        @property
        def _pool(self) -> Pool:
            return _pools[int(self.context.device.id)]

        def memalloc(self, size: int) -> Any:
            # Numba names no stream, for the allocation or for the free.
            block = Block.synchronous(self._pool, size)
            context, pointer = weakref.proxy(self.context), ctypes.c_void_p(block.ptr)
            return cuda.MemoryPointer(context, pointer, size, owner=block)

        def get_memory_info(self) -> Any:
            info, stats = super().get_memory_info(), self._pool.stats()
            return info._replace(free=info.free + stats.cached)

        def get_ipc_handle(self, memory: Any) -> Any:
            if self._pool.backing != "slabs":
                raise UnsupportedError("Numba's IPC handles need STREAMPOOL=backing=slabs")
            return super().get_ipc_handle(memory)

    cuda.set_memory_manager(MemoryManager)
