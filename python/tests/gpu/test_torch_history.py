"""Memory history, snapshots and the profiler."""

import pytest
from torch_cases import GIB, MIB, block, like_native, on_streampool, torch


def some_work():
    """Returns its live tensors. Pages move, are trimmed and go to a private pool on the way."""
    kept = [block(size) for size in (100, 5000, 8 * MIB, 40 * MIB) * 6][::3]
    kept.append(block(200 * MIB))
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        kept.append(block(3 * MIB))
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        block(64 * MIB)
    block(GIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(1024 * GIB)
    torch.cuda.empty_cache()
    return kept, pool


def live_blocks(snapshot):
    tiles = (tile for segment in snapshot["segments"] for tile in segment["blocks"])
    return {tile["address"]: tile for tile in tiles if tile["state"] == "active_allocated"}


@like_native
def test_pytorchs_tools_read_a_snapshot():
    from torch.cuda import _memory_viz

    torch.cuda.memory._record_memory_history(stacks="python")
    kept, _pool = some_work()
    snapshot = torch.cuda.memory._snapshot()
    live = live_blocks(snapshot)
    assert set(live) == {tensor.data_ptr() for tensor in kept}
    assert all(any(f["name"] == "some_work" for f in it["frames"]) for it in live.values())
    assert sum(it["size"] for it in live.values()) == torch.cuda.memory_allocated()
    assert sum(it["total_size"] for it in snapshot["segments"]) == torch.cuda.memory_reserved()

    assert "total_reserved" in _memory_viz.segsum(snapshot)
    assert "raise OutOfMemoryError" in _memory_viz.trace(snapshot)
    assert "some_work" in _memory_viz.memory(snapshot, format_flamegraph=str)
    assert "some_work" in _memory_viz.segments(snapshot, format_flamegraph=str)
    assert "add_local_files" in _memory_viz.trace_plot(snapshot)
    assert "add_local_files" in _memory_viz.segment_plot(snapshot)
    events = snapshot["device_traces"][0]
    return [
        (it["action"], it["size"]) for it in events if it["action"].startswith(("alloc", "free"))
    ]


@on_streampool
def test_blocks_lie_in_segments_throughout_the_history():
    """The viewer undoes the events one by one, and looks up each block's segment every time."""
    earlier = [block(10), block(30 * MIB)]
    torch.cuda.memory._record_memory_history(context=None)
    del earlier[1]
    _kept = some_work()
    snapshot = torch.cuda.memory._snapshot()

    def units(base, size):
        return set(range(base // 4096, (base + size) // 4096))

    mapped = set().union(*(units(it["address"], it["total_size"]) for it in snapshot["segments"]))
    live = set(live_blocks(snapshot))
    for event in reversed(snapshot["device_traces"][0]):
        action, base = event["action"], event.get("addr")
        if action == "alloc":
            live.remove(base)
        elif action == "free_completed":
            live.add(base)
        elif action in ("segment_alloc", "segment_map"):
            mapped -= units(base, event["size"])
        elif action in ("segment_free", "segment_unmap"):
            mapped |= units(base, event["size"])
        assert all(base // 4096 in mapped for base in live), event
    assert len(live) == 2


@like_native
def test_the_historys_options():
    memory = torch.cuda.memory
    block(1)
    memory._record_memory_history(context=None, max_entries=3, skip_actions=["free_requested"])
    memory._set_memory_metadata("a label")
    for size in (1, 2, 3):
        block(size)
    events = memory._snapshot()["device_traces"][0]
    seen = [(it["action"], it["size"], it["user_metadata"]) for it in events]
    memory._record_memory_history(None)
    assert memory._snapshot()["device_traces"][0] == []
    return [it for it in seen if it[0] != "snapshot"][-2:]


@like_native
def test_the_profiler_sees_allocations():
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        kept = block(32 * MIB)
    sizes = [it.device_memory_usage for it in profile.events() if it.name == "aten::empty"]
    assert sizes == [kept.nbytes]


@like_native
def test_empty_cache_is_the_last_entry_and_has_its_stack():
    seen = []
    for context in ("all", "state"):
        torch.cuda.memory._record_memory_history(context=context, stacks="python")
        block(64 * MIB)
        torch.cuda.empty_cache()
        last = torch.cuda.memory._snapshot()["device_traces"][0][-1]
        assert last["action"] in ("segment_free", "segment_unmap")
        seen.append("empty_cache" in [frame["name"] for frame in last.get("frames", [])])
        seen.append(torch.cuda.memory._snapshot()["device_traces"][0][-1]["action"])
        torch.cuda.memory._record_memory_history(None)
    return seen
