"""The command for several GPUs, as far as it can be tried with none."""

import importlib.util

import pytest
from streampool._check_gpus import Run, judge, programs, run

NATIVE = Run(None, ["a", "b"], {"native"})
OURS = Run(None, ["a", "b"], {"streampool"})


@pytest.mark.parametrize(
    ("native", "ours", "verdict", "reason"),
    [
        (NATIVE, OURS, "passed", "2 results"),
        (NATIVE, Run(None, ["a", "c"], {"streampool"}), "FAILED", "streampool only: c"),
        (NATIVE, Run(None, [], set()), "FAILED", "native only: a"),
        (NATIVE, Run("it crashed", ["a", "b"], {"streampool"}), "FAILED", "it crashed"),
        (NATIVE, Run(None, ["a", "b"], {"pluggable"}), "FAILED", "was pluggable"),
        (Run("it crashed", [], set()), OURS, "not run", "own allocator, it crashed"),
        (Run(None, [], set()), Run(None, [], set()), "not run", "no result"),
        (OURS, OURS, "not run", "both runs"),
    ],
)
def test_only_equal_results_from_two_allocators_pass(native, ours, verdict, reason):
    judged = judge(native, ours)
    assert judged[0] == verdict
    assert reason in judged[1]


def test_a_run_gives_its_results_or_its_failure():
    lines = "result: b\\nnoise\\nallocator: native\\nresult: a"
    assert run(["-c", f"print('{lines}')"], 60) == NATIVE
    assert "status 1\nTraceback" in run(["-c", "1 / 0"], 60).failure
    assert "did not finish" in run(["-c", "import signal; signal.pause()"], 0.1).failure


def test_with_no_gpu_it_says_that_nothing_was_checked(python):
    done = python(["-m", "streampool", "check-gpus"], {"CUDA_VISIBLE_DEVICES": ""}, status=2)
    assert "nothing was checked" in done.stderr
    assert "check-gpus" in python(["-m", "streampool", "--help"]).stdout


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.parametrize("name", ["DDP", "FSDP"])
def test_training_repeats_exactly_on_the_processor(name, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    first, second = (run(programs(2)[name], 600) for _ in range(2))
    assert (first.failure, len(first.results)) == (None, 2)
    assert first == second
