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
from collections.abc import Callable, Iterator
from functools import partial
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
MOST_SECONDS = 120

XGBOOST = """
import hashlib, numpy, time, xgboost
rows = numpy.random.default_rng(0).random((200_000, 50), dtype="f4")
data = xgboost.DMatrix(rows, rows[:, :5].sum(1))
xgboost.train({"device": "cuda"}, data, 1)
start = time.perf_counter()
model = xgboost.train({"device": "cuda"}, data, 100)
print(time.perf_counter() - start, hashlib.sha256(model.predict(data)).hexdigest())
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
    held = stats.peak_reserved / stats.peak_used if stats.peak_used else float("inf")
print(json.dumps([losses, statistics.median(times[10:]), held]))
"""


def output(*command: str | Path) -> str:
    options = {"check": True, "stdout": subprocess.PIPE, "text": True, "timeout": MOST_SECONDS}
    return subprocess.run(command, **options).stdout


def same_answers(name: str, *command: str | Path) -> Iterator[Row]:
    theirs, ours = (output(*prefix, *command).splitlines() for prefix in ([], EXEC))
    changes = [line for line in difflib.ndiff(theirs, ours) if line[0] in "+-"]
    yield name, "<br>".join(changes) or f"The same {len(ours)} answers", not changes


def driver(program: Path, way: str) -> Iterator[Row]:
    if not program.exists():
        output("nvcc", "-o", program, HERE.parents[1] / "cli/tests/exec/questions.c", "-lcuda")
    yield from same_answers(f"The driver, found as `{way}`", program, way)


def runtime(program: Path, linking: str) -> Iterator[Row]:
    libraries = Path(shutil.which("nvcc") or "nvcc").resolve().parents[1] / "lib64"
    flags = ["-O2", "-arch=native", "-cudart", linking, "-Xlinker", f"-rpath={libraries}"]
    output("nvcc", *flags, "-o", program, HERE / "unmodified.cu")
    yield from same_answers(f"The {linking} runtime", program, "answers")


def speed_ups(program: Path) -> Iterator[Row]:
    theirs, ours = (dict(map(str.split, output(*it, program).splitlines())) for it in ([], EXEC))
    for case, (name, bar) in SPEED_UPS.items():
        before, after = float(theirs[case]), float(ours[case])
        found = f"{before:.3f} and {after:.3f} µs: {before / after:.1f} times, for a bar of {bar}"
        yield name, found, before / after >= bar


def no_slower(name: str, seconds: Callable[[list[str]], float]) -> Iterator[Row]:
    rounds = [(seconds(LAUNCH), seconds(EXEC)) for _ in range(5)]
    before, after = map(statistics.median, zip(*rounds, strict=True))
    yield name, f"{before:.2f} and {after:.2f} s", after <= before * NOISE


def whole_program(command: str) -> Iterator[Row]:
    def seconds(prefix: list[str]) -> float:
        start = time.perf_counter()
        output(*prefix, *shlex.split(command))
        return time.perf_counter() - start

    return no_slower(f"`{command}`", seconds)


def xgboost() -> Iterator[Row]:
    digests = set()

    def seconds(prefix: list[str]) -> float:
        taken, digest = output(*prefix, sys.executable, "-c", XGBOOST).split()
        digests.add(digest)
        return float(taken)

    yield from no_slower("XGBoost's training, without its start", seconds)
    yield "XGBoost's predictions", f"{len(digests)} distinct in 10 runs", len(digests) == 1


def jax_training() -> Iterator[Row]:
    # Kernels that are picked by their timing would round differently in each run.
    steady = ["env", "XLA_FLAGS=--xla_gpu_autotune_level=0"]
    theirs, ours = (json.loads(output(*steady, *it, "-c", FLAX)) for it in ([sys.executable], RUN))
    yield "JAX's losses", f"{theirs[0][-1]} and {ours[0][-1]} at the end", theirs[0] == ours[0]
    steps = f"{theirs[1] * 1000:.2f} and {ours[1] * 1000:.2f} ms"
    yield "JAX's step", steps, ours[1] <= theirs[1] * 1.01
    yield "Held for JAX", f"{ours[2]:.3f} times the live bytes", ours[2] <= 1.1


def rows(folder: Path, programs: list[str]) -> Iterator[Row]:
    """A part that fails gives a row, and the others still run."""
    ways, linkings = ["linked", "dlsym", "runtime", "per-thread"], ["shared", "static"]
    parts = {
        **{f"The driver as `{it}`": partial(driver, folder / "questions", it) for it in ways},
        **{f"The {it} runtime": partial(runtime, folder / it, it) for it in linkings},
        "Speed": partial(speed_ups, folder / "static"),
        "JAX's training": jax_training,
        "XGBoost": xgboost,
        **{f"`{it}`": partial(whole_program, it) for it in programs},
    }
    for name, part in parts.items():
        try:
            yield from part()
        except (OSError, subprocess.SubprocessError) as error:
            print(error, getattr(error, "stdout", None) or "", sep="\n", file=sys.stderr)
            yield name, "It failed, or could not run", False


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
