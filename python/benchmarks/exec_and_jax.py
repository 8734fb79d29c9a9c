"""Checks and measures `streampool exec` and JAX on an idle GPU, and prints Markdown.

Each program runs without streampool and then with it. The exit status is 1 if any answer differs,
any bar is missed, or any part could not run.
"""

import argparse
import difflib
import json
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXEC = [sys.executable, "-m", "streampool", "exec"]
# The wheel's command starts a Python first, so a whole program is timed against one that does too.
LAUNCH = [sys.executable, "-c", "import os, sys, streampool; os.execvp(sys.argv[1], sys.argv[1:])"]
RUN = [sys.executable, "-m", "streampool", "run"]
# What was measured, what came of it, and whether that meets its bar.
Row = tuple[str, str, bool]

SPEED_UPS = {
    "async": ("`cudaMallocAsync` and `cudaFreeAsync`", 6),
    "threads": ("The same on 8 threads", 50),
    "plain": ("`cudaMalloc` and `cudaFree` of 8 MiB", 40),
    "sort": ("Thrust's sort of a million keys", 2),
    "frame": ("A frame loop", 5),
}
# Whole programs' times vary by about this much from run to run.
NOISE = 1.03

XGBOOST = """
import hashlib, numpy, xgboost
rows = numpy.random.default_rng(0).random((200_000, 50), dtype="f4")
data = xgboost.DMatrix(rows, rows[:, :5].sum(1))
model = xgboost.train({"device": "cuda"}, data, 100)
print(hashlib.sha256(model.predict(data)).hexdigest())
"""

FLAX = """
import json, statistics, sys, time, jax, jax.numpy as jnp, flax.linen as nn
model = nn.Sequential([layer for _ in range(8) for layer in (nn.Dense(4096), nn.relu)])
batch = jax.random.normal(jax.random.key(0), (4096, 4096))
weights = model.init(jax.random.key(1), batch)

@jax.jit
def step(weights, batch):
    loss, slopes = jax.value_and_grad(lambda w: jnp.mean((model.apply(w, batch) - 1) ** 2))(weights)
    return jax.tree.map(lambda w, slope: w - 0.1 * slope, weights, slopes), loss

losses, times, held = [], [], None
for index in range(60):
    start = time.perf_counter()
    weights, loss = step(weights, batch)
    losses.append(float(loss))
    times.append(time.perf_counter() - start)
if "streampool" in sys.modules:
    stats = sys.modules["streampool"].Device("cuda").default_pool().stats()
    held = stats.peak_reserved / stats.peak_used
print(json.dumps([losses, statistics.median(times[10:]), held]))
"""


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def same_answers(name: str, *command: str | Path) -> Row:
    theirs, ours = (output(*prefix, *command).splitlines() for prefix in ([], EXEC))
    changes = [line for line in difflib.ndiff(theirs, ours) if line[0] in "+-"]
    return name, "<br>".join(changes) or f"The same {len(ours)} answers", not changes


def native(folder: Path) -> Iterator[Row]:
    if shutil.which("nvcc") is None:
        yield "Native programs", "Not run: there is no nvcc", False
        return
    questions, program = folder / "questions", folder / "unmodified"
    output("nvcc", "-o", questions, HERE.parents[1] / "cli/tests/exec/questions.c", "-lcuda")
    for way in ["linked", "dlsym", "runtime", "per-thread"]:
        yield same_answers(f"The driver, found as `{way}`", questions, way)
    for linking in ["shared", "static"]:
        flags = ["-O2", "-arch=native", "-cudart", linking]
        output("nvcc", *flags, "-o", program, HERE / "unmodified.cu")
        yield same_answers(f"The {linking} runtime", program, "answers")
    theirs, ours = (dict(map(str.split, output(*it, program).splitlines())) for it in ([], EXEC))
    for case, (name, bar) in SPEED_UPS.items():
        before, after = float(theirs[case]), float(ours[case])
        found = f"{before:.3f} and {after:.3f} µs: {before / after:.1f} times, for a bar of {bar}"
        yield name, found, before / after >= bar


def real_program(name: str, command: list[str], compare_output: bool) -> Row:
    times: list[list[float]] = [[], []]
    printed = set()
    for _ in range(5):
        for side, prefix in zip(times, (LAUNCH, EXEC), strict=True):
            start = time.perf_counter()
            done = subprocess.run([*prefix, *command], capture_output=True, text=True)
            side.append(time.perf_counter() - start)
            if done.returncode:
                how = "with" if prefix is EXEC else "without"
                return name, f"Status {done.returncode} {how} streampool", False
            printed.add(done.stdout)
    before, after = map(statistics.median, times)
    same = len(printed) == 1 or not compare_output
    found = f"{before:.2f} and {after:.2f} s" + ("" if same else ", with other results")
    return name, found, same and after <= before * NOISE


def jax() -> Iterator[Row]:
    if find_spec("flax") is None:
        yield "JAX training", "Not run: Flax is not installed", False
    else:
        # Kernels that are picked by their timing would round differently in each run.
        steady = ["env", "XLA_FLAGS=--xla_gpu_autotune_level=0"]
        theirs, ours = (
            json.loads(output(*steady, *it, "-c", FLAX)) for it in ([sys.executable], RUN)
        )
        yield "JAX's losses", f"{theirs[0][-1]} and {ours[0][-1]} at the end", theirs[0] == ours[0]
        steps = f"{theirs[1] * 1000:.2f} and {ours[1] * 1000:.2f} ms"
        yield "JAX's step", steps, ours[1] <= theirs[1] * 1.01
        yield "Held for JAX", f"{ours[2]:.3f} times the live bytes", ours[2] <= 1.1
    tests = [sys.executable, "-m", "pytest", "-q", HERE.parent / "tests/gpu/test_jax.py"]
    done = subprocess.run(tests, capture_output=True, text=True)
    passed = done.returncode == 0 and "skipped" not in done.stdout
    yield "JAX's tests, and turns with 60%", (done.stdout or done.stderr).splitlines()[-1], passed


def rows(folder: Path, programs: list[str]) -> Iterator[Row]:
    yield from native(folder)
    if find_spec("xgboost") is None:
        yield "XGBoost", "Not run: it is not installed", False
    else:
        yield real_program("XGBoost", [sys.executable, "-c", XGBOOST], compare_output=True)
    for program in programs:
        yield real_program(f"`{program}`", shlex.split(program), compare_output=False)
    yield from jax()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "programs",
        nargs="*",
        help="commands that check their own results, such as NVIDIA's samples or a cudarc program",
    )
    programs, met = parser.parse_args().programs, True
    print("| Measure | Without and with streampool | Met |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, found, passed in rows(Path(folder), programs):
            print(f"| {name} | {found} | {'Yes' if passed else '**No**'} |", flush=True)
            met &= passed
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
