"""Measures what naming the holders, and watching with `top`, cost a step. Needs an idle GPU.

It prints Markdown, and fails if either costs more than 1% on any model.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from torch_models import OURS, WARM_UP, WORKLOADS, call, choose_allocator, row

BAR = 1.01


def start(settings: str) -> None:
    os.environ["STREAMPOOL"] = settings
    choose_allocator(OURS)


@contextlib.contextmanager
def watching(pid: int) -> Iterator[None]:
    command = [sys.executable, "-m", "streampool", "top", str(pid), "--interval", "0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as top:
        assert top.stdout and top.stdout.readline()
        yield
        top.kill()


def ratios(off: ProcessPoolExecutor, on: ProcessPoolExecutor, seed: int) -> tuple[float, float]:
    """Of one round: attribution over none, and watched over not. The order goes by the seed."""
    pid, seconds, ways = on.submit(os.getpid).result(), {}, ["off", "on", "watched"]
    for way in ways[seed % 3 :] + ways[: seed % 3]:
        with watching(pid) if way == "watched" else contextlib.nullcontext():
            seconds[way] = (off if way == "off" else on).submit(call, "run", seed).result()[0]
    return seconds["on"] / seconds["off"], seconds["watched"] / seconds["on"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="timed rounds of each workload")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=WORKLOADS[:4])
    options, spawn, worst = parser.parse_args(), multiprocessing.get_context("spawn"), 0.0
    with (
        ProcessPoolExecutor(1, spawn, start, ("stacks=false,top=false",)) as off,
        ProcessPoolExecutor(1, spawn, start, ("",)) as on,
    ):
        print(*{worker.submit(call, "start").result() for worker in (off, on)}, "\n")
        row("Median (quartiles)", ["Attribution over none", "Watched at 10 Hz over not"])
        row("---", ["---"] * 2)
        for name in options.workloads:
            for worker in (off, on):
                worker.submit(call, "load", name).result()
            rounds = [ratios(off, on, seed) for seed in range(WARM_UP + options.rounds)][WARM_UP:]
            quartiles = [statistics.quantiles(column) for column in zip(*rounds, strict=True)]
            row(name, (f"{b:.4f} ({a:.4f}-{c:.4f})" for a, b, c in quartiles))
            worst = max(worst, *(median for _, median, _ in quartiles))
    if worst > BAR:
        raise SystemExit(f"{worst:.4f} is above the bar of {BAR}")


if __name__ == "__main__":
    main()
