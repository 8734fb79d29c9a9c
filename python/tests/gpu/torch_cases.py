"""Runs the body of a PyTorch test in a fresh process, since an allocator is chosen for good."""

import contextlib
import faulthandler
import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

torch = pytest.importorskip("torch")

MIB, GIB = 1 << 20, 1 << 30
# Of GPU clock cycles: long enough for the host to get well ahead.
A_WHILE = 400_000_000

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["torch"])


def install():
    import streampool._torch

    streampool._torch.install()
    assert torch.cuda.get_allocator_backend() == "streampool"


def _call(module, name, setup):
    faulthandler.enable()
    faulthandler.dump_traceback_later(300, exit=True)
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if setup:
        setup()
    torch.manual_seed(0)
    return getattr(importlib.import_module(module), name).body()


def _test(body, setups):
    def test():
        with contextlib.ExitStack() as stack:
            pools = [stack.enter_context(ProcessPoolExecutor(1, _processes)) for _ in setups]
            calls = [
                pool.submit(_call, body.__module__, body.__name__, setup)
                for pool, setup in zip(pools, setups, strict=True)
            ]
            results = [call.result() for call in calls]
        assert results[0] == results[-1]

    test.__doc__, test.body = body.__doc__, body
    return test


def after(setup):
    """The body runs in a process that has called `setup`."""
    return functools.partial(_test, setups=[setup])


on_streampool = after(install)


def like_native(body):
    """The body passes on streampool and on PyTorch's own allocator, and returns the same."""
    return _test(body, [install, None])


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def filled(value, count=4 * MIB):
    return torch.full((count,), float(value), device="cuda")


def holds(tensor, value):
    return bool((tensor == value).all())


def load_kernels():
    """The first launch of a kernel may wait for the device, which would hide a race."""
    torch.cuda._sleep(1)
    holds(filled(0).copy_(filled(1)), 1)


def network():
    linear = torch.nn.Linear
    return torch.nn.Sequential(linear(256, 1024), torch.nn.GELU(), linear(1024, 256)).cuda()
