import json

import pytest
import streampool


def test_a_recording_replays(python, tmp_path):
    python("""
        import pathlib, streampool
        device = streampool.Device("host")
        pool, first, second = device.default_pool(), device.create_queue(), device.create_queue()
        streampool.start_recording(pathlib.Path("trace.csv"))
        with pool.alloc(first, 3000) as buffer, pool.alloc(second, 500):
            second.wait(first.record())
            buffer.record_use(second)
        streampool.stop_recording()
        pool.alloc(first, 1 << 20)
    """)
    replayed = python(["-m", "streampool", "replay", "trace.csv", "--backend", "sim", "--json"])
    assert json.loads(replayed.stdout)["peak_live_bytes"] == 3500
    with pytest.raises(streampool.SettingError, match=r"trace\.csv"):
        streampool.start_recording(tmp_path / "trace.csv")


def test_the_checking_mode_names_pythons_frames_and_shows_overruns(python):
    program = """
        import ctypes, streampool
        device = streampool.Device("host")

        def leak():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(device.default_pool().alloc_sync(100)))

        leak()
        with device.default_pool().alloc_sync(100) as buffer:
            ctypes.memset(buffer.ptr, 1, 101)
        device.synchronize()
    """
    report = python(program, env={"STREAMPOOL": "check=true"}).stderr
    assert "program.py:6 in leak" in report
    assert "program.py:9 in <module>" in report
