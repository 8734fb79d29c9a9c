"""The PyTorch layer compiles, links and installs on each release that `.ci/full` has fetched,
and its private pools and sharing work on the simulator."""

import subprocess
import sys
from pathlib import Path

import pytest
from streampool import _library
from streampool._torch import _build

RIGS = Path(__file__).parents[2] / ".rigs"
LOAD = """
import ctypes, sys, streampool
*_, layer = map(ctypes.CDLL, sys.argv[1:])
layer.streampool_torch_layer_install.restype = ctypes.c_bool
assert layer.streampool_torch_layer_install()
"""
HOLDERS = f"import runpy; runpy.run_path({str(Path(__file__).parent / 'layer/holders.py')!r})"


def libraries_for(torch, monkeypatch):
    runtimes = [*torch.parent.glob("nvidia/*/lib/libcudart.so*"), RIGS / "cuda/lib/libcudart.so"]
    libraries = [runtimes[0], torch / "lib/libc10_cuda.so", _library.path()]
    if not all(library.exists() for library in libraries):
        pytest.skip("needs .ci/rigs/cuda and .ci/rigs/torch-headers for this release")
    monkeypatch.setenv("CUDA_HOME", str(RIGS / "cuda"))
    return libraries


@pytest.mark.parametrize("release", ["-2.9.0", "-2.10.0", "", "-2.16.0"])
def test_the_layer_fits(release, tmp_path, monkeypatch):
    torch, layer = RIGS / f"torch-headers{release}/torch", tmp_path / "layer.so"
    libraries = libraries_for(torch, monkeypatch)
    subprocess.run([*_build.command(torch, layer), "-Wall", "-Wextra", "-Werror"], check=True)
    subprocess.run([sys.executable, "-c", LOAD, *libraries, layer], check=True)


def test_a_failed_build_is_tried_again_only_when_asked_or_with_another_compiler(
    tmp_path, monkeypatch
):
    compiler, runs, header = (tmp_path / it for it in ("c++", "runs", "include/cuda_runtime_api.h"))
    header.parent.mkdir()
    header.touch()
    compiler.write_text(f"#!/bin/sh\necho run >> {runs}; echo no such option >&2; exit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(compiler))

    def runs_after_a_build(**options):
        with pytest.raises(_build.BuildError, match=r"layer\.log.*build-torch-layer"):
            _build._build(tmp_path / "torch", tmp_path / "layer.so", **options)
        return len(runs.read_text().split())

    assert [runs_after_a_build(), runs_after_a_build(), runs_after_a_build(retry=True)] == [1, 1, 2]
    assert "no such option" in (tmp_path / "layer.log").read_text()
    monkeypatch.setenv("CXX", f"{compiler} -O1")
    assert [runs_after_a_build(), runs_after_a_build()] == [3, 3]


def test_building_ahead_of_time_says_what_is_missing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert _build.main([]) == 1
    assert "could not be built: import of torch" in capsys.readouterr().err


def on_the_simulator(tests, tmp_path, monkeypatch):
    """Builds the layer with these tests, and gives a function that runs them."""
    torch, sources = RIGS / "torch-headers/torch", Path(__file__).with_name("layer")
    libraries = libraries_for(torch, monkeypatch)
    runtime, layer = tmp_path / "runtime.so", tmp_path / "layer.so"
    for source, output in [("runtime.cpp", runtime), (tests, layer)]:
        command = _build.command(torch, output)
        command[command.index("-o") - 1] = sources / source
        subprocess.run([*command, "-fvisibility=default"], check=True)

    def run(argument="", settings="", then=""):
        script = f"{LOAD}layer.run_tests({argument})\n{then}"
        program = [sys.executable, "-c", script, *libraries, layer]
        environment = {"LD_PRELOAD": str(runtime), "STREAMPOOL": settings}
        subprocess.run(program, check=True, env=environment, timeout=600)

    return run


def test_private_pools_on_the_simulator(tmp_path, monkeypatch):
    on_the_simulator("on_sim.cpp", tmp_path, monkeypatch)(then=HOLDERS)


def test_pytorchs_allocator_opens_tensors_from_slabs_alone(tmp_path, monkeypatch):
    run = on_the_simulator("sharing.cpp", tmp_path, monkeypatch)
    run("False", "shareable=true")
    run("True", "backing=slabs")
