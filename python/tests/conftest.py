import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import streampool

RIG = Path(__file__).parents[2] / "target/debug/streampool-cuda-rig"
# Taken before any test changes it.
ENVIRONMENT = dict(os.environ)


@pytest.fixture
def python(tmp_path):
    """Runs a fresh interpreter in `tmp_path`, on code or on a list of arguments."""

    def run(program, env=None, status=0, timeout=300):
        if isinstance(program, str):
            (tmp_path / "program.py").write_text(textwrap.dedent(program))
            program = ["program.py"]
        done = subprocess.run(
            [sys.executable, *program],
            cwd=tmp_path,
            env=ENVIRONMENT | (env or {}),
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
        return done

    return run


@pytest.fixture
def on_rig(tmp_path):
    if not RIG.exists():
        pytest.skip("needs `cargo test --workspace` to build the CUDA rig")

    def run(program, *, under=(), env=None):
        (tmp_path / "program.py").write_text(textwrap.dedent(program))
        command = [RIG, "--gpus=2", *under, sys.executable, "program.py"]
        env = ENVIRONMENT | (env or {})
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
        return done

    return run


@pytest.fixture
def examples():
    """The examples in one language of a page of the manual."""

    def read(page, language="python"):
        text = (Path(__file__).parents[2] / "docs" / page).read_text()
        found = re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
        assert found
        return found

    return read


@pytest.fixture(params=["host", "sim"])
def device(request):
    return streampool.Device(request.param)


@pytest.fixture
def host():
    return streampool.Device("host")


BUSY_EXPORTER = """
import sys, streampool
device = streampool.Device("host")
buffer = streampool.Pool(device, shareable=True).alloc(device.create_queue(), 32 << 20)
for _ in range(20_000):
    buffer.fill(1)
print(buffer.export().hex(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def hold(host):
    """Holds a queue of `host` behind a stopped exporter, until the result is called."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", BUSY_EXPORTER], **pipes) as exporter:

        def hold(queue):
            host.open(queue, bytes.fromhex(exporter.stdout.readline())).close()
            exporter.send_signal(signal.SIGSTOP)
            assert not queue.record().is_complete()
            return exporter.kill

        yield hold
        exporter.kill()
    host.synchronize()
