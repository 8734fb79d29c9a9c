"""Installing: the first build, too late, and the fallback."""

import ctypes
import os
import subprocess
import sys
import tempfile

import pytest
import streampool
import streampool._torch
from test_torch_streams import outlives_its_external_stream, survives_a_free_during_its_use
from torch_cases import GIB, MIB, after, block, install, on_streampool, torch


def test_processes_that_start_together_build_once(tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\necho >> "{tmp_path}/builds"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    code = """if True:
        import streampool, torch
        streampool.install()
        assert torch.cuda.get_allocator_backend() == "streampool"
        kept = torch.ones(5, device="cuda")
        assert kept.sum() == 5"""
    env = {**os.environ, "CXX": str(compiler), "XDG_CACHE_HOME": str(tmp_path)}
    runs = [subprocess.Popen([sys.executable, "-c", code], env=env) for _ in range(3)]
    assert [run.wait(300) for run in runs] == [0, 0, 0]
    assert (tmp_path / "builds").read_text() == "\n"


def test_the_manuals_examples_run(python, examples):
    assert python(*examples("../README.md")).stdout == f"{GIB}\n"
    assert python(*examples("pytorch.md")).stdout == "streampool\n"


@on_streampool
def test_installing_makes_no_driver_call_and_can_be_repeated():
    not_initialized = 3
    assert (
        ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        == not_initialized
    )
    block(1)
    install()


@after(None)
def test_installing_too_late_is_an_error_that_changes_nothing():
    block(1)
    for call in (streampool._torch.check, streampool._torch.install):
        with pytest.raises(streampool.TooLateError, match="before the first CUDA tensor"):
            call()
    assert torch.cuda.get_allocator_backend() == "native"


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_it_replaces_a_backend_that_the_environment_names(python, backend):
    code = """
        import streampool, torch
        streampool.install()
        assert torch.ones(5).pin_memory().cuda().sum() == 5
        assert torch.cuda.get_allocator_backend() == "streampool"
        assert torch.cuda.get_per_process_memory_fraction() == 0.5
    """
    settings = f"backend:{backend},per_process_memory_fraction:0.5"
    python(code, env={"PYTORCH_CUDA_ALLOC_CONF": settings})


def install_without_a_compiler():
    os.environ.update(CXX="no-such-compiler", XDG_CACHE_HOME=tempfile.mkdtemp())
    with pytest.raises(streampool.UnsupportedError, match="no-such-compiler"):
        streampool.install("torch", strict=True)
    assert torch.cuda.get_allocator_backend() == "native"
    with pytest.warns(RuntimeWarning):
        streampool.install("torch")


@after(install_without_a_compiler)
def test_the_hook_answers_for_statistics_from_the_pool():
    assert torch.cuda.memory_allocated() == 0
    kept = block(64 * MIB)
    block(GIB)
    for api in (torch.cuda, torch.accelerator):
        assert api.memory_allocated() == kept.nbytes
        assert api.max_memory_reserved() >= api.max_memory_allocated() == GIB + kept.nbytes
    torch.accelerator.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    assert torch.cuda.max_memory_allocated() <= torch.cuda.max_memory_reserved() < GIB
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == 0
    assert "GPU reserved memory" in torch.cuda.memory_summary()


@after(install_without_a_compiler)
def test_on_the_hook_a_tensor_outlives_its_external_stream():
    outlives_its_external_stream()


@after(None)
def test_without_a_compiler_the_hook_serves_with_one_warning():
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(CXX="no-such-compiler", XDG_CACHE_HOME=cache)
        with pytest.warns(RuntimeWarning, match="statistics.*no-such-compiler") as warned:
            [streampool._torch.install() for _ in range(2)]
    assert len(warned) == 1
    assert torch.cuda.get_allocator_backend() == "pluggable"
    assert survives_a_free_during_its_use(torch.cuda.Stream(), declare=True)
    with pytest.raises(
        RuntimeError,
        match=r"CUDA out of memory\. Tried to allocate 1024\.00 GiB\. GPU 0 has a total",
    ):
        block(1024 * GIB)
