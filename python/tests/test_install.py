"""`install` and `run`, with empty stand-ins for the libraries and for our plug-ins."""

import json
import os
import textwrap

import pytest
import streampool

STAND_INS = """
import sys, types, streampool

events, late, broken, lesser = [], set(), set(), set()
# Where numba-cuda is installed, it would put the real `numba.cuda` under our empty `numba`.
sys.meta_path[:] = [it for it in sys.meta_path if type(it).__name__ != "NumbaCudaFinder"]

def stand_in(name):
    def check():
        if name in late:
            raise streampool.TooLateError(name)

    def install():
        if name in broken:
            raise OSError("no compiler")
        events.append(name)

    def refuse_fallback():
        if name in lesser:
            raise streampool.UnsupportedError(name)

    sys.modules[f"streampool._{name}"] = types.SimpleNamespace(
        check=check,
        install=install,
        prepare=lambda: events.append("prepare"),
        refuse_fallback=refuse_fallback,
    )

for name in ["torch", "cupy", "numba", "rmm"]:
    stand_in(name)
"""


@pytest.fixture
def libraries(tmp_path):
    for package in ["torch", "cupy", "numba", "numba/cuda", "rmm"]:
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("LOADER = type(__loader__).__name__")
    (tmp_path / "stand_ins.py").write_text(STAND_INS)


@pytest.fixture
def check(python, libraries):
    return lambda code: python("from stand_ins import *\n" + textwrap.dedent(code))


def test_libraries_are_taken_over_now_or_at_their_import_and_only_once(check):
    check("""
        import rmm, importlib.util
        streampool.install()
        streampool.install()
        assert importlib.util.find_spec("cupy").loader.is_package("cupy")
        assert not {"torch", "cupy", "numba"} & set(sys.modules)
        assert [event for event in events if event != "prepare"] == ["rmm"]
        assert events[0] == "prepare"
        events.clear()

        import cupy, numba
        assert events == ["cupy"]
        from numba import cuda
        import torch
        importlib.reload(cupy)
        streampool.install()
        assert events == ["cupy", "numba", "torch"]
        assert torch.LOADER == type(torch.__spec__.loader).__name__ == "SourceFileLoader"
    """)


def test_too_late_for_one_changes_nothing_and_the_others_can_be_named(check):
    check("""
        import pytest, torch, rmm
        late.add("rmm")
        pytest.raises(streampool.TooLateError, streampool.install)
        import cupy
        assert events == []
        streampool.install("cupy")
        assert events == ["cupy"]
    """)


def test_a_plug_in_that_fails_does_not_fail_the_import(check):
    done = check("""
        broken.add("cupy")
        streampool.install()
        import cupy
    """)
    assert "RuntimeWarning: cupy keeps its own allocator" in done.stderr
    assert "no compiler" in done.stderr


def test_strict_fails_rather_than_falls_back(check):
    check("""
        import pytest, rmm, torch
        lesser.add("torch")
        pytest.raises(streampool.UnsupportedError, streampool.install, strict=True)
        assert events == []
        broken.add("cupy")
        streampool.install("cupy", strict=True)
        pytest.raises(OSError, __import__, "cupy")
    """)


def test_strict_fails_a_later_import_of_pytorch_that_would_fall_back(check):
    check("""
        import pytest
        lesser.add("torch")
        streampool.install(strict=True)
        pytest.raises(streampool.UnsupportedError, __import__, "torch")
        assert "torch" not in events
    """)


def test_a_failed_import_is_taken_over_when_it_works(check):
    check("""
        import pathlib, pytest
        streampool.install("cupy")
        source = pathlib.Path("cupy/__init__.py")
        source.write_text("raise ImportError('no driver')")
        pytest.raises(ImportError, __import__, "cupy")
        assert events == []
        source.write_text("")
        import cupy
        assert events == ["cupy"]
    """)


@pytest.mark.parametrize(
    ("action", "withheld"),
    [
        ("import cuda.bindings.driver", False),
        ("import jax", True),
        ("from cuda.bindings.driver import *; assert cuStreamBeginCapture(7) == 7", True),
    ],
)
def test_others_captures_keep_a_free_with_its_owner(python, tmp_path, action, withheld):
    for package in ["jax", "cuda", "cuda/bindings", "cuda/bindings/driver"]:
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("def cuStreamBeginCapture(s): return s")
    python(f"""
        import streampool
        from streampool._native import Block
        streampool.install("rmm")
        {action}
        device = streampool.Device("sim")
        pool, queue = streampool.Pool(device), device.create_queue()
        Block.on_stream(pool, 4096, queue.native, queue)
        assert (pool.stats().pending > 0) == {withheld}
    """)


def test_an_unknown_library_is_named():
    with pytest.raises(ValueError, match="'warp' is not one of torch, cupy, numba, rmm, jax"):
        streampool.install("warp")


@pytest.mark.parametrize(
    ("settings", "shareable"),
    [("", True), ("record=shareable.csv", True), ("slack=0, shareable=false", False)],
)
def test_pools_are_made_shareable_for_pytorch_unless_the_user_has_said(python, settings, shareable):
    code = f"""
        import os, streampool._torch
        streampool._torch.prepare()
        assert os.environ["STREAMPOOL"] == {settings!r}
        assert streampool.Device("host").default_pool().shareable is {shareable}
    """
    python(code, env={"STREAMPOOL": settings})


def test_installing_starts_no_back_end(python):
    python("""
        import os, streampool
        streampool.install()
        assert "libcuda" not in open("/proc/self/maps").read()
        if os.fork() == 0:
            streampool.Device("host").default_pool().alloc_sync(8)
            os._exit(0)
        assert os.wait()[1] == 0
    """)


RUN = ["-m", "streampool", "run"]

SHOW = """
import json, sys
flags = [sys.flags.optimize, sys.warnoptions, sys.stdout.write_through]
print(json.dumps([sys.argv, sys.path, __name__, __spec__ and __spec__.name, flags]))
sys.exit(7)
"""


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], ["show.py", "--help", "-I", "a b", ""]),
        ([], ["-m", "show", "-E"]),
        ([], ["-c", SHOW, "-S"]),
        (["-u", "-W", "ignore:IS"], ["-O", "show.py"]),
    ],
)
def test_run_behaves_as_python_would(python, tmp_path, before, after):
    (tmp_path / "show.py").write_text(SHOW)
    plain = python([*before, *after], status=7)
    ours = python([*before, *RUN, *after], status=7)
    assert (json.loads(ours.stdout), ours.stderr) == (json.loads(plain.stdout), "")


def test_run_keeps_options_that_are_joined_to_its_own(python):
    assert python(["-Omstreampool", "run", "-c", "print(__debug__)"]).stdout == "False\n"


@pytest.mark.parametrize("arguments", [["-c", "1 / 0"], ["missing.py"]])
def test_run_fails_as_python_would(python, arguments):
    status = 1 if "-c" in arguments else 2
    assert python(RUN + arguments, status=status).stderr == python(arguments, status=status).stderr


@pytest.mark.parametrize(
    ("arguments", "why"),
    [(RUN, "nothing to run"), ([*RUN, "-uI", "x.py"], "-I"), (["-E", *RUN, "x.py"], "-E")],
)
def test_run_refuses_what_would_not_install(python, arguments, why):
    assert why in python(arguments, status=2).stderr


WORKERS = """
import multiprocessing, subprocess, sys
from concurrent.futures import ProcessPoolExecutor

def taken_over():
    import stand_ins, cupy
    return stand_ins.events == ["cupy"]

if __name__ == "__main__":
    for method in ["fork", "spawn", "forkserver"]:
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as workers:
            print(method, workers.submit(taken_over).result(), flush=True)
    code = "import workers; print('subprocess', workers.taken_over())"
    subprocess.run([sys.executable, "-c", code], check=True)
    print("main", taken_over())
"""


@pytest.mark.parametrize("prefix", [RUN, []], ids=["run", "plain"])
def test_run_reaches_every_sort_of_worker(python, libraries, tmp_path, prefix):
    (tmp_path / "workers.py").write_text(WORKERS)
    sorts = ["fork", "spawn", "forkserver", "subprocess", "main"]
    expected = [f"{sort} {bool(prefix)}" for sort in sorts]
    assert python([*prefix, "workers.py"]).stdout.splitlines() == expected


def test_run_keeps_the_users_sitecustomize_even_when_nested(python, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/sitecustomize.py").write_text("print('theirs', flush=True); MARK = 1")
    path = os.pathsep.join([str(tmp_path / "theirs"), *filter(None, [os.getenv("PYTHONPATH")])])
    code = "import sitecustomize, sys; print(sitecustomize.MARK, 'streampool' in sys.modules)"
    done = python([*RUN, *RUN, "-c", code], env={"PYTHONPATH": path})
    assert (done.stdout, done.stderr) == ("theirs\n" * 3 + "1 True\n", "")


def test_run_leaves_a_python_without_the_package_alone(python):
    code = """if True:
        import subprocess, venv
        venv.create("other")
        subprocess.run(["other/bin/python", "-c", "print('fine')"], check=True)
    """
    done = python([*RUN, "-c", code])
    assert (done.stdout, done.stderr) == ("fine\n", "")


@pytest.mark.parametrize(("theirs", "expected"), [(None, "0"), ("1", "1")])
def test_nccl_registers_no_graph_buffers_unless_the_user_has_said(check, theirs, expected):
    check(f"""
        import os
        os.environ.pop("NCCL_GRAPH_REGISTER", None)
        os.environ.update({{"NCCL_GRAPH_REGISTER": {theirs!r}}} if {theirs!r} else {{}})
        streampool.install()
        assert os.environ["NCCL_GRAPH_REGISTER"] == {expected!r}
    """)
