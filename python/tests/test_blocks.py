"""The blocks that the plug-ins hand out, with the host's queues for CUDA's streams."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import streampool
from streampool import Pool
from streampool._native import Announcement, Block

PER_THREAD = 2


class Stream:
    def __init__(self, device):
        self.queue = device.create_queue()
        self.ptr = self.queue.native


def on(stream, pool, current=None, keep=True):
    return Block.on_stream(pool, 4096, stream.ptr, stream if keep else None, current)


def test_a_stream_reuses_its_own_frees_and_others_do_not(host, hold):
    pool, busy, idle = Pool(host), Stream(host), Stream(host)
    hold(busy.queue)
    address = on(busy, pool, lambda: busy).ptr
    assert on(idle, pool).ptr != address
    assert on(busy, pool).ptr == address


@pytest.mark.parametrize("rmm", [False, True])
def test_others_wait_for_the_whole_device_and_so_does_another_library(host, hold, rmm):
    pool, home, other = Pool(host), Stream(host), Stream(host)
    hold(host.create_queue())
    address = Block.on_stream(pool, 4096, home.ptr, home, rmm=rmm).ptr
    assert Block.on_stream(pool, 4096, other.ptr, other, rmm=rmm).ptr != address
    assert Block.on_stream(pool, 4096, home.ptr, home, rmm=not rmm).ptr != address
    assert Block.on_stream(pool, 4096, home.ptr, home, rmm=rmm).ptr == address


def test_a_free_also_follows_the_current_stream(host, hold):
    pool, home, current = Pool(host), Stream(host), Stream(host)
    hold(current.queue)
    address = on(home, pool, lambda: current).ptr
    assert on(home, pool).ptr != address


def test_a_block_keeps_its_stream_even_in_a_cycle(host):
    pool, stream = Pool(host), Stream(host)
    cycle, alive = [on(stream, pool), stream], weakref.ref(stream)
    cycle.append(cycle)
    del stream, cycle
    seen = []
    weakref.finalize(alive(), lambda: seen.append(pool.stats().used))
    gc.collect()
    assert seen == [0]


def test_a_stream_that_may_be_gone_is_not_touched(host, hold):
    pool, gone, other = Pool(host), Stream(host), Stream(host)
    block = on(gone, pool, lambda: other, keep=False)
    address = block.ptr
    hold(gone.queue)
    del gone, block
    assert (pool.stats().used, on(other, pool).ptr != address) == (0, True)


@pytest.mark.parametrize("explicit", [False, True])
def test_another_threads_default_stream_is_not_taken_for_ours(host, hold, explicit):
    pool = Pool(host)
    with ThreadPoolExecutor() as threads:
        block = threads.submit(Block.on_stream, pool, 4096, PER_THREAD, object()).result()
    address = block.ptr
    hold(host.create_queue())
    if explicit:
        block.free_on(PER_THREAD)
    del block
    assert Block.on_stream(pool, 4096, PER_THREAD).ptr != address


@pytest.mark.parametrize("idle", [False, True])
def test_with_no_stream_a_free_follows_the_device_unless_idle(host, hold, idle):
    pool = Pool(host, "host")
    hold(host.create_queue())
    address = Block.synchronous(pool, 4096, idle=idle).ptr
    assert (Block.synchronous(pool, 4096).ptr == address) == idle


def test_a_free_leaves_an_exception_alone(host):
    pool, stream = Pool(host), Stream(host)
    with pytest.raises(ZeroDivisionError):
        [on(stream, pool, lambda: stream), on(stream, pool, lambda: {}[0]), 1 / 0]
    assert pool.stats().used == 0


def test_an_announcement_lasts_as_long_as_its_object():
    sim = streampool.Device("sim")
    announcement = Announcement(sim)
    with pytest.raises(streampool.MisuseError, match="capture"):
        sim.synchronize()
    del announcement
    sim.synchronize()
