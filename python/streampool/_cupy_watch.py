"""CuPy's memory hooks and `CUPY_GPU_MEMORY_LIMIT`, which must see each array come and go."""

import threading
import weakref
from collections import Counter
from typing import Any

from cupy import cuda

from ._errors import OutOfMemoryError
from ._native import Block, Pool, figures

# CuPy counts sizes in this unit.
_UNIT = 512


class _Watched:
    """A block whose end can be observed."""

    def __init__(self, block: Block) -> None:
        self._block, self.ptr = block, block.ptr


def _tell(event: str, **facts: int) -> None:
    for hook in cuda.memory_hook.get_memory_hooks().values():
        getattr(hook, event)(**facts)


class Watch:
    def __init__(self) -> None:
        self._limit = cuda.memory._parse_limit_string()
        self.limited = any(self._limit.values())
        # By ordinal. The variable's limit is for CuPy's own arrays, whatever other libraries hold.
        self._live: Counter[int] = Counter()
        self._lifted: set[int] = set()
        # A collection may free an array while its thread has the lock.
        self._lock = threading.RLock()

    def limit(self, pool: Pool) -> int:
        """The variable's limit on this pool's device, or 0."""
        if pool.device.ordinal in self._lifted:
            return 0
        return int(self._limit["size"] or (self._limit["fraction"] or 0) * pool.device.total_memory)

    def lift_limit(self, pool: Pool) -> None:
        self._lifted.add(pool.device.ordinal)

    def alloc(self, pool: Pool, size: int, *where: Any) -> _Watched:
        """As `Block.on_stream`."""
        ordinal, rounded = pool.device.ordinal, -(-size // _UNIT) * _UNIT
        facts, watched = {"device_id": ordinal, "mem_size": rounded}, None
        _tell("malloc_preprocess", size=size, **facts)
        try:
            watched = _Watched(self._take(pool, size, rounded, where))
        finally:
            facts.update(
                mem_ptr=watched.ptr if watched else 0, pmem_id=id(watched) if watched else 0
            )
            _tell("malloc_postprocess", size=size, **facts)
        if size:
            weakref.finalize(watched, self._freed, facts).atexit = False
        return watched

    def _take(self, pool: Pool, size: int, rounded: int, where: tuple[Any, ...]) -> Block:
        ordinal, limit, before = pool.device.ordinal, self.limit(pool), figures(pool).reserved
        with self._lock:
            if limit and self._live[ordinal] + rounded > limit:
                raise OutOfMemoryError(
                    f"Out of memory allocating {rounded:,} bytes, with {self._live[ordinal]:,} in "
                    f"CuPy's arrays and CUPY_GPU_MEMORY_LIMIT at {limit:,}"
                )
            self._live[ordinal] += rounded
        try:
            block = Block.on_stream(pool, size, *where)
        except BaseException:
            self._uncount(ordinal, rounded)
            raise
        if figures(pool).reserved > before:
            _tell("alloc_preprocess", device_id=ordinal, mem_size=rounded)
            _tell("alloc_postprocess", device_id=ordinal, mem_size=rounded, mem_ptr=block.ptr)
        return block

    def _uncount(self, ordinal: int, size: int) -> None:
        with self._lock:
            self._live[ordinal] -= size

    def _freed(self, facts: dict[str, int]) -> None:
        self._uncount(facts["device_id"], facts["mem_size"])
        _tell("free_preprocess", **facts)
        _tell("free_postprocess", **facts)
