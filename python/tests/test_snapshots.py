"""Snapshots as Python's own pickler writes them. The command's tests cover what they mean."""

import gzip
import json
import pickle

import pytest


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol_gives_the_same_forecast(python, tmp_path, protocol):
    # As in PyTorch, entries share their frames.
    frames = [{"filename": "??", "line": 0, "name": "unwind"}] * 100
    frames.append({"filename": "träin.py", "line": 12, "name": "<module>"})
    entries = [
        {"action": "alloc", "addr": n << 40, "size": 1000, "stream": 0, "frames": frames}
        for n in range(50)
    ]
    segment = {"address": 0, "total_size": 2 << 20, "segment_pool_id": (0, 0), "blocks": []}
    settings = {"max_split_size": -1, "garbage_collection_threshold": 0.0, "expandable": False}
    snapshot = {"segments": [segment], "device_traces": [entries], "allocator_settings": settings}
    data = pickle.dumps(snapshot, protocol)
    (tmp_path / "snapshot").write_bytes(gzip.compress(data) if protocol == 5 else data)
    result = json.loads(python(["-m", "streampool", "replay", "snapshot", "--json"]).stdout)
    assert result["lines"] == [{"name": "träin.py:12", "bytes": 50 * 1024, "blocks": 50}]
    assert result["pytorch"]["peak_reserved_bytes"] == result["smallest_limit_bytes"] == 2 << 20
