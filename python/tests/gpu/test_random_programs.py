"""Programs that are right on PyTorch's and CuPy's allocators give the same bits on streampool."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("cupy")

COUNT = int(os.environ.get("RANDOM_PROGRAMS", "100"))


def run(*arguments, **environment):
    script = Path(__file__).with_name("run_programs.py")
    command = [sys.executable, script, *arguments, f"--count={COUNT}"]
    env = {**os.environ, **environment}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def results(*arguments, **environment):
    done = run(*arguments, **environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@functools.cache
def natives(*arguments):
    return results("native", *arguments)["digests"]


@pytest.mark.parametrize(
    "settings", ["", "slack=0,limit=640MiB", "backing=slabs", "check=true", "device_events=false"]
)
def test_the_results_are_natives(settings):
    ours = results("streampool", STREAMPOOL=settings)
    assert ours == {"backend": "streampool", "digests": natives()}


def test_so_are_those_on_the_pluggable_hook(tmp_path):
    no_layer = {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)}
    ours = results("streampool", "--no-private-pools", **no_layer)
    assert ours == {"backend": "pluggable", "digests": natives("--no-private-pools")}


def test_they_go_wrong_without_the_rule():
    done = run("streampool", STREAMPOOL="undeclared_uses=false")
    assert done.returncode != 0
    assert " is wrong" in done.stderr or "illegal" in done.stderr, done.stderr
