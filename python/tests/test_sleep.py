"""Tags and sleep, spilling, and growable buffers."""

import numpy as np
import pytest
import streampool

MIB = 1 << 20


def test_a_tag_sleeps_and_wakes(device):
    pool, queue = streampool.Pool(device), device.create_queue()
    with streampool.tag("weights"):
        weights = pool.alloc(queue, 6 * MIB)
    other = pool.alloc(queue, 2 * MIB)
    weights.write(b"kept", offset=5 * MIB)

    assert streampool.sleep("weights") == streampool.Slept(released=6 * MIB, saved=6 * MIB, awake=0)
    asleep = streampool.TagStats(used=6 * MIB, reserved=0, asleep=6 * MIB, backup=6 * MIB)
    assert pool.tag_stats()["weights"] == asleep
    assert pool.stats().reserved == pool.tag_stats()[""].used == other.size
    with pytest.raises(streampool.MisuseError, match="asleep"):
        weights.read()
    streampool.wake("weights", keep_backup=True)
    assert weights.read(offset=5 * MIB, size=4) == b"kept"
    assert (pool.stats().asleep, pool.stats().backup) == (0, 6 * MIB)
    streampool.wake("weights")
    assert pool.stats().backup == 0


def test_a_sleeping_buffer_is_not_lent(host):
    with streampool.tag("lent"):
        buffer = streampool.Pool(host).alloc_sync(MIB)
    streampool.sleep("lent", backup=False)
    with pytest.raises(streampool.MisuseError, match="asleep"):
        np.from_dlpack(buffer)


def test_a_tag_ends_with_an_exception_and_a_misspelt_one_is_noticed(host):
    pool = streampool.Pool(host)
    with pytest.raises(KeyError), streampool.tag("weights"):
        raise KeyError
    with pool.alloc_sync(MIB):
        assert list(pool.tag_stats()) == [""]
    with pytest.warns(RuntimeWarning, match="'wieghts' has never been used"):
        streampool.sleep("wieghts")
    with pytest.raises(TypeError):
        streampool.sleep(["weights"])


def test_the_whole_process_sleeps_and_its_memory_is_really_gone(python):
    python(r"""
        import re, streampool
        def shared():
            return int(re.search(r"RssShmem:\s*(\d+)", open("/proc/self/status").read())[1]) << 10
        devices = [streampool.Device("host"), streampool.Device("sim")]
        buffers = [device.default_pool().alloc_sync(32 << 20) for device in devices]
        for buffer in buffers:
            buffer.fill(3)
        assert shared() >= 32 << 20
        assert streampool.sleep().released == 64 << 20
        assert shared() < 1 << 20
        streampool.wake()
        assert all(buffer.read() == bytes([3]) * (32 << 20) for buffer in buffers)
    """)


def test_a_spill_warns_once_and_its_pages_go_back(python):
    program = """
        import pytest, streampool
        device = streampool.Device("host")
        pool, queue = device.default_pool(), device.create_queue()
        buffers = [pool.alloc(queue, 8 << 20) for _ in range(4)]
        buffers[3].fill(9)
        assert buffers[3].read(size=1) == bytes([9])
        assert (pool.stats().reserved, pool.stats().spilled) == (16 << 20, 16 << 20)
        pytest.raises(streampool.OutOfMemoryError, pool.alloc, queue, 1)
        buffers.clear()
        queue.synchronize()
        assert pool.stats().spilled == 0
    """
    done = python(program, env={"STREAMPOOL": "limit=16MiB,spill=16MiB"})
    assert done.stderr.count("is on the host") == len(done.stderr.splitlines()) == 1


def test_a_buffer_grows_in_place(device):
    pool, queue = streampool.Pool(device), device.create_queue()
    buffer = pool.alloc_growable(queue, 1 << 30)
    address = buffer.ptr
    assert (buffer.size, buffer.capacity, buffer.read()) == (0, 1 << 30, b"")
    for index in range(10):
        buffer.resize((index + 1) * MIB)
        buffer.write(bytes([index]), offset=index * MIB)
    assert (buffer.ptr, pool.stats().used) == (address, 10 * MIB)
    buffer.resize(3 * MIB)
    assert buffer.read()[::MIB] == bytes([0, 1, 2])
    with pytest.raises(streampool.MisuseError, match="capacity"):
        buffer.resize(2 << 30)
    with pytest.raises(streampool.MisuseError, match="not growable"):
        pool.alloc(queue, 8).resize(4)


def test_a_buffer_does_not_shrink_under_an_array(host):
    buffer = streampool.Pool(host).alloc_growable(host.create_queue(), 1 << 30)
    assert np.from_dlpack(buffer).size == 0
    buffer.resize(4 * MIB)
    early = np.from_dlpack(buffer)
    early[-1] = 7
    buffer.resize(8 * MIB)
    assert np.from_dlpack(buffer)[4 * MIB - 1] == 7
    buffer.resize(4 * MIB)
    with pytest.raises(streampool.MisuseError, match="still shows 4194304 bytes"):
        buffer.resize(MIB)
    del early
    buffer.resize(0)


def test_the_manuals_examples_run(python, examples):
    assert python("\n".join(examples("sleep.md"))).stderr == ""
