"""The wheel: its command, its C interface, its types and its manual."""

import ctypes
import dataclasses
import json
import re
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import pytest
import streampool

CHECKOUT = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("streampool")


def test_the_version_is_the_distributions():
    assert streampool.__version__ == metadata.version("streampool")


def test_the_command_is_on_the_path_and_in_the_module(python):
    listed = subprocess.run([COMMAND, "devices", "--json"], capture_output=True, check=True)
    assert "host" in [entry["backend"] for entry in json.loads(listed.stdout)]
    helped = python(["-m", "streampool", "--help"]).stdout
    assert "replay" in helped
    assert "streampool run" in helped


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--backend", "sim"], 0), (["--backend", "sim", "--limit", "0.5x"], 1), (["--nonsense"], 2)],
)
def test_the_command_gives_its_exit_status(python, arguments, status):
    trace = min((CHECKOUT / "benches/traces").glob("*.gz"), key=lambda path: path.stat().st_size)
    python(["-m", "streampool", "replay", trace, *arguments], status=status)


def test_ctrl_c_ends_the_command():
    arguments = [COMMAND, "stress", "--backend", "sim", "--seconds", "120"]

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(arguments, stderr=subprocess.PIPE, preexec_fn=as_in_a_terminal) as stress:
        try:
            threads = Path(f"/proc/{stress.pid}/task")
            while stress.poll() is None and len(list(threads.iterdir())) == 1:
                time.sleep(0.01)
            stress.send_signal(signal.SIGINT)
            assert (stress.wait(30), stress.stderr.read()) == (-signal.SIGINT, b"")
        finally:
            stress.kill()


def test_every_header_is_there_and_every_function_is_exported():
    headers = {path.name: path.read_text() for path in streampool.include_dir().iterdir()}
    assert headers == {p.name: p.read_text() for p in (CHECKOUT / "capi/include").iterdir()}
    names = re.findall(r"^\w.*?\b(streampool_\w+)\(", headers["streampool.h"], re.MULTILINE)
    library = ctypes.CDLL(streampool.library_path())
    assert len(names) > 70
    assert [name for name in names if not hasattr(library, name)] == []


def test_figures_and_advice_are_those_of_the_header():
    header = (streampool.include_dir() / "streampool.h").read_text()
    fields = header.split("struct streampool_stats_t {")[1].split("}")[0]
    figures = [field.name for field in dataclasses.fields(streampool.Stats)]
    assert ["struct_size", *figures] == re.findall(r"(\w+);\n", fields)
    flags = re.findall(r"STREAMPOOL_ADVICE_(\w+) = \(1 << (\d+)\)", header)
    assert {name: 1 << int(bit) for name, bit in flags} == streampool.Advice.__members__


def test_the_manuals_examples_run(python, examples, tmp_path):
    (source,) = examples("python.md", "c")
    (tmp_path / "scratch.c").write_text(source)
    assert python("\n".join(examples("python.md"))).stderr == ""
    (readme,) = examples("../README.md")
    without_a_gpu, _ = readme.split("import torch")
    assert python(without_a_gpu).stderr == ""


def test_another_copy_of_the_library_makes_installing_too_late(python, tmp_path):
    flags = ["-shared", "-Wl,-soname,libstreampool.so", "-o", tmp_path / "other.so"]
    subprocess.run(["cc", *flags, "-x", "c", "/dev/null"], check=True)
    program = "import ctypes; ctypes.CDLL('./other.so'); import streampool; streampool.install()"
    assert "TooLateError: another libstreampool.so" in python(program, status=1).stderr


def test_the_stubs_match_the_module(python):
    pytest.importorskip("mypy")
    python(
        [
            "-m",
            "mypy.stubtest",
            "--mypy-config-file",
            CHECKOUT / "pyproject.toml",
            "streampool._native",
        ]
    )
