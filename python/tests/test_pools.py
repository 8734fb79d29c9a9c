import dataclasses
import pickle

import pytest
import streampool
from streampool import Device, Pool

MIB = 1 << 20


def test_devices_are_described_and_are_the_same_each_time(device):
    assert streampool.devices(device.backend) == [device]
    assert len({device, Device(device.backend, 0)}) == 1
    assert device.ordinal == 0
    assert device.name
    assert device.total_memory > MIB
    assert device.accelerator == (device.backend == "sim")
    assert device.uuid is None or len(device.uuid) == 16
    assert repr(device) == f"Device({device.backend}:0)"


def test_the_default_device_is_a_gpu_or_the_host():
    device = streampool.default_device()
    assert device.backend != "sim"
    assert device.accelerator or device.backend == "host"


def test_a_missing_device_says_why():
    with pytest.raises(streampool.SettingError, match="`metal` is not one of host, sim"):
        Device("metal")
    with pytest.raises(streampool.UnavailableError, match="no device 7"):
        Device("host", 7)


@pytest.mark.parametrize("kind", ["device", "host", "shared"])
def test_each_kind_has_one_default_pool(device, kind):
    pool = device.default_pool(kind)
    assert (pool.kind, pool.device) == (kind, device)
    assert len({pool, device.default_pool(kind)}) == 1
    assert pool != Pool(device, kind)


def test_settings_are_numbers_or_text(device):
    pool = Pool(device, limit="8MiB", initial_size=4 * MIB, slack=0.5, release_threshold=None)
    assert (pool.backing, pool.shareable, pool.stats().reserved) == ("pages", False, 4 * MIB)
    with pytest.raises(streampool.OutOfMemoryError, match=r"limit 8\.0 MiB"):
        pool.alloc_sync(9 * MIB)
    slabs = Pool(device, backing="slabs", shareable=True, alignment=4096)
    assert (slabs.backing, slabs.shareable) == ("slabs", True)
    assert all(buffer.ptr % 4096 == 0 for buffer in [slabs.alloc_sync(1) for _ in range(3)])


def test_settings_may_be_spelled_in_other_ways():
    sim = streampool.Device("sim")
    pool = Pool(sim, LIMIT=8e9, shareable=1, slack="Auto", headroom=None, backing=None, check=None)
    assert (pool.limit, pool.shareable, pool.backing) == (8 * 10**9, True, "pages")
    assert Pool(sim, limit="80%").limit == 64 << 30
    for limit, size in [("1GiB", 1 << 30), (2e9, 2 * 10**9), ("50%", 40 << 30), (None, None)]:
        pool.set_limit(limit)
        assert pool.limit == size
    with pytest.raises(streampool.SettingError, match="with a unit"):
        pool.set_limit(0.8)
    with pytest.raises(streampool.SettingError, match="`limit`"):
        Pool(sim, limit="1GiB slack:0")


@pytest.mark.parametrize(
    "setting",
    [{"limt": 1}, {"limit": "lots"}, {"limit": -1}, {"limit": "1GiB,slack=0"}, {"kind": "disk"}],
)
def test_a_bad_setting_is_named(host, setting):
    with pytest.raises(streampool.SettingError, match=f"`{next(iter(setting))}`"):
        Pool(host, **setting)


def test_statistics_follow_allocations_and_trims(device):
    pool, queue = Pool(device), device.create_queue()
    first, second = pool.alloc(queue, 4 * MIB), pool.alloc(queue, 1000)
    second.free()
    second = pool.alloc(queue, 1000)
    stats = pool.stats()
    assert (stats.requested, stats.used) == (4 * MIB + 1000, 4 * MIB + 1024)
    assert (stats.allocs, stats.frees, stats.bucket_hits) == (3, 1, 1)
    assert stats.reserved == stats.used + stats.pending + stats.cached
    assert pickle.loads(pickle.dumps(stats)) == stats

    del first, second
    queue.synchronize()
    assert pool.trim() == stats.reserved
    assert (pool.stats().reserved, pool.stats().peak_reserved) == (0, stats.reserved)
    pool.reset_peaks()
    assert (pool.stats().peak_used, pool.stats().peak_reserved) == (0, 0)


def test_statistics_have_the_names_of_the_header():
    header = (streampool.include_dir() / "streampool.h").read_text()
    body = header[: header.index("} streampool_stats_t;")].rpartition("typedef struct")[2]
    lines = [line for line in body.splitlines() if line.endswith(";") and "/" not in line]
    names = {line.split()[-1][:-1] for line in lines} - {"struct_size"}
    assert {field.name for field in dataclasses.fields(streampool.Stats)} == names


def test_a_limit_can_be_changed_and_running_out_loses_nothing(device):
    pool, queue = Pool(device), device.create_queue()
    pool.set_limit(8 * MIB)
    kept = pool.alloc(queue, 6 * MIB)
    with pytest.raises(MemoryError, match="raise the pool's limit") as caught:
        pool.alloc(queue, 6 * MIB)
    assert type(pickle.loads(pickle.dumps(caught.value))) is streampool.OutOfMemoryError
    with pytest.raises(streampool.SettingError, match="cannot release"):
        pool.set_limit(2 * MIB)
    assert pool.limit == 8 * MIB
    pool.set_limit(None)
    assert pool.limit is None
    assert pool.alloc(queue, 6 * MIB).ptr != kept.ptr


def test_misuse_is_an_error_of_its_own(host):
    pool, queue = Pool(host), host.create_queue()
    with pytest.raises(streampool.MisuseError, match="power of two"):
        pool.alloc(queue, 8, alignment=3)
    with pytest.raises(streampool.MisuseError, match="overflows"):
        pool.alloc(queue, 2**64 - 1)
    with pytest.raises(streampool.MisuseError, match="platform"):
        pool.alloc(Device("sim").create_queue(), 8)
    with pytest.raises(streampool.MisuseError, match="did not come from this pool"):
        pool.record_use(queue, 4096)
    with pytest.raises(streampool.MisuseError, match="platform"):
        pool.allow_peer(Device("sim"))
    with pytest.raises(OverflowError):
        pool.alloc(queue, -1)
    assert pool.stats().allocs == 0


def test_events_order_queues(host, hold):
    first, second = host.create_queue(), host.create_queue(late_fences=False)
    assert first != second
    assert len({host.default_queue(), host.default_queue()}) == 1
    release = hold(first)
    second.wait(first.record())
    event = second.record()
    assert (event.device, event.is_complete()) == (host, False)
    release()
    event.synchronize()
    assert event.is_complete()


def test_only_cuda_streams_go_by_that_protocol(device):
    queue = device.create_queue()
    with pytest.raises(streampool.UnsupportedError, match="no CUDA streams"):
        queue.__cuda_stream__()
    with pytest.raises(streampool.UnsupportedError, match="no CUDA streams"):
        device.wrap_queue(queue)
