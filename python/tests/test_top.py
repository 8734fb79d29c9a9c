"""`streampool top`, on jobs that these tests start."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

MIB = 1 << 20
JOB = """\
import os, sys, streampool
if sys.argv[1] == "install":
    streampool.install("rmm")
device = streampool.Device("host")
pool, queue = streampool.Pool(device, limit="1GiB"), device.create_queue()
with streampool.tag('a "tag"\\x1b[2J\\n'):
    leak = pool.alloc(queue, 8 << 20)
pool.alloc(queue, 64 << 20).free()
print(flush=True)
for line in sys.stdin:
    exec(line)
"""
TOP = [sys.executable, "-m", "streampool", "top"]


@pytest.fixture
def start(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    with ExitStack() as jobs:

        def start(how="install", settings="", before=()):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            command, env = [sys.executable, *before, "job.py", how], {"STREAMPOOL": settings}
            job = subprocess.Popen(command, cwd=tmp_path, env=os.environ | env, **pipes)
            jobs.enter_context(job)
            jobs.callback(job.kill)
            assert job.stdout.readline() == "\n"
            return job

        yield start


def top(job, *arguments, status=0):
    command = [*TOP, str(job.pid), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def entry(job, *arguments):
    [only] = json.loads(top(job, "--json", *arguments))
    return only


def tell(job, code):
    print(code, file=job.stdin, flush=True)


def sockets(job):
    words = Path("/proc/net/unix").read_text().split()
    return {it[1:] for it in words if it.startswith(f"@streampool-top-{os.geteuid()}-{job.pid}-")}


def test_a_job_shows_its_figures_and_holders_in_each_format(start):
    job = start()
    seen = entry(job)
    assert (seen["pid"], seen["used_bytes"], seen["limit_bytes"]) == (job.pid, 8 * MIB, 1 << 30)
    assert seen["reserved_bytes"] == sum(seen[f"{n}_bytes"] for n in ["used", "pending", "cached"])
    assert {"group": "line", "name": "job.py:7", "bytes": 8 * MIB} in seen["holders"]
    assert {"group": "tag", "name": 'a "tag"\x1b[2J\n', "bytes": 8 * MIB} in seen["holders"]

    table = top(job, "--once")
    assert table.splitlines()[1].split()[:4] == [str(job.pid), "host:0/device/1", "8.0", "MiB"]
    assert "8.0 MiB  job.py:7\n" in table and "\x1b" not in table

    metrics = top(job, "--prometheus").split("\n")
    assert f'streampool_used_bytes{{pid="{job.pid}",pool="host:0/device/1"}} {8 * MIB}' in metrics
    assert "# TYPE streampool_allocs_total counter" in metrics
    assert all(line.startswith(("# TYPE ", "streampool_")) for line in metrics[:-1])


def test_the_rate_of_allocation_is_that_between_two_looks(start):
    job = start()
    assert entry(job)["allocs_per_second"] == 0
    tell(job, "while True: pool.alloc(queue, 8)")
    assert any(entry(job)["allocs_per_second"] > 0 for _ in range(20))


def test_a_job_trims_when_asked(start):
    job = start()
    tell(job, "queue.synchronize(); print(flush=True)")
    job.stdout.readline()
    before, after = entry(job), entry(job, "--trim")
    assert after["released_bytes"] == before["reserved_bytes"] - after["reserved_bytes"] >= 64 * MIB
    assert after["used_bytes"] == 8 * MIB


@pytest.mark.parametrize(
    ("how", "settings", "before", "shows"),
    [
        ("plain", "", (), False),
        ("plain", "top=true", (), True),
        ("plain", "", ("-m", "streampool", "run"), True),
        ("install", "top=false", (), False),
    ],
)
def test_who_shows(start, how, settings, before, shows):
    job = start(how, settings, before)
    assert bool(sockets(job)) == shows
    if not shows:
        assert "STREAMPOOL=top=true" in top(job, "--once", status=2)


def test_a_stopped_job_hangs_no_watcher_and_hides_no_other_job(start):
    stopped, running = start(), start()
    stopped.send_signal(signal.SIGSTOP)
    os.waitpid(stopped.pid, os.WUNTRACED)
    listing = subprocess.run([*TOP, "--json"], capture_output=True, check=True, timeout=120)
    seen = {it["pid"]: it["used_bytes"] for it in json.loads(listing.stdout)}
    assert (seen[stopped.pid], seen[running.pid]) == (None, 8 * MIB)
    stopped.send_signal(signal.SIGCONT)
    assert entry(stopped)["used_bytes"] == 8 * MIB


def test_a_kill_leaves_nothing_behind_even_with_a_forked_child(start):
    job = start()
    tell(job, "os.fork() or (print(flush=True), sys.stdin.read(), os._exit(0))")
    job.stdout.readline()
    job.kill()
    job.wait()
    assert sockets(job) == set()


def test_the_live_table_goes_on_until_its_process_ends(start):
    job = start()
    command = [*TOP, str(job.pid), "--interval", "0.01"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        headers = (line for line in watcher.stdout if line.startswith("PID"))
        assert next(headers) and next(headers)
        job.stdin.close()
        watcher.stdout.read()
    assert (job.wait(), watcher.returncode) == (0, 0)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to be root, to become another user")
def test_another_user_can_neither_look_nor_trim(start):
    job = start()
    [name], before = sockets(job), entry(job)["reserved_bytes"]
    with socket.socket(socket.AF_UNIX) as stranger:
        os.seteuid(65534)
        try:
            stranger.connect("\0" + name)
        finally:
            os.seteuid(0)
        with pytest.raises(ConnectionError):
            stranger.send(b"t")
            assert stranger.recv(1) == b""
            stranger.send(b"t")
    assert entry(job)["reserved_bytes"] == before
