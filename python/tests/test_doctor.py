import json
import sys

import pytest


def libraries(python, folder, **env):
    done = python(["-m", "streampool", "doctor", "--json"], env={"PYTHONPATH": str(folder)} | env)
    findings = json.loads(done.stdout)["findings"]
    return {it["message"]: it["advice"] for it in findings if it["check"] == "libraries"}


def advice(findings, words):
    (found,) = [advice for message, advice in findings.items() if words in message]
    return found


@pytest.mark.parametrize(
    ("version", "cuda", "expected"),
    [("2.8.0", "12.8", "PyTorch 2.9 or later"), ("2.11.0", None, "CUDA or ROCm build")],
)
def test_a_pytorch_that_gets_no_layer_is_named(python, tmp_path, version, cuda, expected):
    torch = tmp_path / "packages/torch"
    torch.mkdir(parents=True)
    (torch / "__init__.py").write_text("raise SystemExit('imported')")
    (torch / "version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}\nhip = None")
    assert expected in advice(libraries(python, torch.parent), f"torch {version}")


def test_old_and_doubled_libraries_are_named(python, tmp_path):
    installed = {"cupy": "14.2", "cupy_cuda13x": "14.2", "rmm_cu13": "25.4", "numba_cuda": "0.31"}
    for name, version in installed.items():
        record = tmp_path / f"{name}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    findings = libraries(python, tmp_path, PATH="")
    assert advice(findings, sys.executable) is None
    assert "Uninstall" in advice(findings, "cupy and cupy-cuda13x")
    assert "26.10" in advice(findings, "rmm-cu13 25.4")
    assert advice(findings, "numba-cuda 0.31") is None
