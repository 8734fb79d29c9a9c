"""Plain values that the native module takes and gives."""

import enum
from dataclasses import dataclass


class Advice(enum.IntFlag):
    """Hints about shared memory, with Unified Runtime's meanings and bit values."""

    DEFAULT = 1
    SET_READ_MOSTLY = 1 << 1
    CLEAR_READ_MOSTLY = 1 << 2
    SET_PREFERRED_LOCATION = 1 << 3
    CLEAR_PREFERRED_LOCATION = 1 << 4
    SET_NON_ATOMIC_MOSTLY = 1 << 5
    CLEAR_NON_ATOMIC_MOSTLY = 1 << 6
    BIAS_CACHED = 1 << 7
    BIAS_UNCACHED = 1 << 8
    SET_ACCESSED_BY_DEVICE = 1 << 9
    CLEAR_ACCESSED_BY_DEVICE = 1 << 10
    SET_ACCESSED_BY_HOST = 1 << 11
    CLEAR_ACCESSED_BY_HOST = 1 << 12
    SET_PREFERRED_LOCATION_HOST = 1 << 13
    CLEAR_PREFERRED_LOCATION_HOST = 1 << 14
    SET_NON_COHERENT_MEMORY = 1 << 15
    CLEAR_NON_COHERENT_MEMORY = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A pool's figures, exact when it is quiet.

    ``reserved + asleep + spilled == used + pending + cached``.
    """

    used: int
    """Bytes in live blocks, as rounded."""
    requested: int
    """Bytes in live blocks, as asked for."""
    pending: int
    """Freed bytes that the pool has not yet seen complete."""
    cached: int
    """Free bytes that any queue can have."""
    reserved: int
    """All bytes held from the back end."""
    pinned: int
    """Bytes in pinned pages or slabs, whatever they hold."""
    graph_owned: int
    """The part of ``used`` and ``pending`` that graphs hold."""
    exported: int
    """The part of ``used`` and ``pending`` in exported blocks."""
    peak_used: int
    """The most that ``used`` has been: exact for one queue, and sampled for several."""
    peak_reserved: int
    """The most that ``reserved`` has been."""
    allocs: int
    """Allocations of more than 0 bytes."""
    frees: int
    """Their frees."""
    bucket_hits: int
    """Allocations served by their queue's buckets."""
    own_range_hits: int
    """Allocations served by their queue's own free ranges."""
    completed_hits: int
    """Allocations served by frees that were complete, or ordered before their queue."""
    moves: int
    """Allocations for which pages moved, whether or not the pool also grew."""
    growths: int
    """Allocations for which the pool grew and no page moved."""
    inserted_waits: int
    """Times that the pool made one queue wait for another."""
    host_waits: int
    """Times that an allocation blocked the host."""
    driver_calls: int
    """All driver calls made for this pool."""
    page_calls: int
    """Those that created, mapped, unmapped or released a page."""
    asleep: int = 0
    """The part of ``used`` and ``pending`` that is asleep, and so not in ``reserved``."""
    backup: int = 0
    """Bytes of host memory for the backups of sleeps."""
    spilled: int = 0
    """Bytes of the host pages that it has spilled to. They are not in ``reserved``."""


@dataclass(frozen=True, kw_only=True)
class TagStats:
    """One tag's part in a pool, in bytes."""

    used: int
    """In its live blocks, as rounded, whether they are awake or asleep."""
    reserved: int
    """In the pages or slabs that are at its addresses now, spilled ones too."""
    asleep: int
    """In its blocks that are asleep, and in its graphs' ranges that are."""
    backup: int
    """In host memory for its backups."""


@dataclass(frozen=True, kw_only=True)
class Slept:
    """What a sleep came to, in bytes."""

    released: int
    """Given back to the driver, with the pools' free memory."""
    saved: int
    """Copied to the host."""
    awake: int
    """In the live blocks that stay awake, such as pinned and exported ones."""
