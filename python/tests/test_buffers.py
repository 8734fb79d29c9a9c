import gc
import re
import warnings

import numpy as np
import pytest
import streampool
from streampool import Advice, Pool

MIB = 1 << 20


def test_bytes_go_in_and_come_out(device):
    pool, queue = Pool(device), device.create_queue()
    buffer = pool.alloc(queue, 8, zeroed=True)
    assert (buffer.size, buffer.kind, buffer.device, buffer.queue) == (8, "device", device, queue)
    assert buffer.read() == bytes(8)
    buffer.fill(7)
    buffer.write(b"ab")
    buffer.write(np.arange(4, dtype=np.uint8)[::2], offset=6)
    assert buffer.read() == b"ab\7\7\7\7\0\2"
    assert buffer.read(offset=1, size=2) == b"b\7"

    copy = pool.alloc_sync(8, alignment=MIB)
    copy.copy_from(buffer)
    assert (copy.queue, copy.ptr % MIB, copy.read(offset=6)) == (None, 0, b"\0\2")


def test_an_empty_buffer_holds_nothing(device):
    pool = Pool(device)
    with pool.alloc(device.create_queue(), 0) as empty:
        assert (empty.ptr, empty.read(), pool.stats().reserved) == (0, b"", 0)


def test_ranges_and_types_are_checked(device):
    pool = Pool(device)
    buffer = pool.alloc_sync(8)
    for call in [
        lambda: buffer.read(offset=9),
        lambda: buffer.read(size=2**62),
        lambda: buffer.read(offset=2**64 - 1, size=2),
        lambda: buffer.write(b"12", offset=7),
        lambda: buffer.copy_from(pool.alloc_sync(9)),
    ]:
        with pytest.raises(streampool.MisuseError, match="do not fit a block of 8"):
            call()
    with pytest.raises(streampool.MisuseError, match="itself"):
        buffer.copy_from(buffer)
    with pytest.raises(TypeError, match="bytes-like"):
        buffer.write(3)
    with pytest.raises(TypeError):
        streampool.Buffer()


def test_a_freed_buffer_refuses_every_use(host):
    pool, queue = Pool(host), host.create_queue()
    with pool.alloc(queue, 8) as buffer:
        assert f"8 bytes at {buffer.ptr:#x}" in repr(buffer)
    buffer.free()
    assert (pool.stats().used, pool.stats().frees) == (0, 1)
    other = pool.alloc(queue, 8)
    for use in [
        lambda: buffer.ptr,
        buffer.read,
        buffer.export,
        buffer.__dlpack__,
        lambda: buffer.fill(0),
        lambda: buffer.write(b"x"),
        lambda: buffer.copy_from(other),
        lambda: other.copy_from(buffer),
        lambda: buffer.record_use(queue),
        lambda: buffer.move_to(queue),
        lambda: buffer.prefetch("host"),
    ]:
        with pytest.raises(streampool.MisuseError, match="has been freed"):
            use()


def test_a_buffer_outlives_its_pool_and_queue(device):
    buffer = Pool(device).alloc(device.create_queue(), MIB)
    gc.collect()
    device.synchronize()
    buffer.fill(5)
    assert buffer.read(offset=MIB - 1) == b"\5"


@pytest.mark.parametrize("how", ["buffer", "pointer", "move"])
def test_a_block_is_not_reused_before_another_queue_is_done(host, hold, how):
    pool, own, other = Pool(host), host.create_queue(), host.create_queue()
    buffer = pool.alloc(own, 4096)
    address = buffer.ptr
    hold(other)
    if how == "buffer":
        buffer.record_use(other)
    elif how == "pointer":
        pool.record_use(other, address + 100)
    else:
        buffer.move_to(other)
        assert buffer.queue == other
    buffer.free()
    assert pool.alloc(own, 4096).ptr != address
    assert pool.stats().host_waits == 0


def test_a_hint_that_applies_is_silent():
    sim = streampool.Device("sim")
    buffer = Pool(sim, "shared").alloc(sim.create_queue(), MIB)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        buffer.advise(Advice.SET_READ_MOSTLY | Advice.SET_ACCESSED_BY_HOST).synchronize()
        buffer.prefetch("device", offset=4096, size=4096).synchronize()
    with pytest.raises(streampool.MisuseError, match="contradicts"):
        buffer.advise(Advice.SET_READ_MOSTLY | Advice.CLEAR_READ_MOSTLY)
    with pytest.raises(streampool.MisuseError, match="not advice flags"):
        buffer.advise(1 << 30)
    with pytest.raises(streampool.MisuseError, match="`disk` is not device or host"):
        buffer.prefetch("disk")


def test_an_ignored_hint_warns_at_the_caller(device):
    buffer = Pool(device).alloc(device.create_queue(), 4096)
    with pytest.warns(streampool.AdapterSpecificWarning, match="this is device memory") as caught:
        buffer.advise(Advice.SET_READ_MOSTLY).synchronize()
    assert [warning.filename for warning in caught] == [__file__]


def test_strict_makes_that_an_error(python):
    program = """
        import streampool
        streampool.Device("host").default_pool().alloc_sync(8).prefetch("host")
    """
    done = python(program, env={"STREAMPOOL": "strict=true"}, status=1)
    assert "streampool.AdapterSpecificError: host ignored a prefetch" in done.stderr


def test_advice_has_the_values_of_the_header():
    header = (streampool.include_dir() / "streampool.h").read_text()
    flags = re.findall(r"STREAMPOOL_ADVICE_(\w+) = \(1 << (\d+)\)", header)
    assert {name: 1 << int(shift) for name, shift in flags} == dict(Advice.__members__)
