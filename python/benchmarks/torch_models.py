"""Measures streampool beside PyTorch's three allocators on an idle GPU, and prints Markdown.

Each allocator has a process of its own. They take turns at each round, so that drift in the
machine reaches them all alike.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import statistics
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

GIB = 1 << 30
OURS = "streampool"
# For each of PyTorch's allocators, its `PYTORCH_CUDA_ALLOC_CONF`.
MODES = {
    OURS: "",
    "Default": "",
    "Expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}
WORKLOADS = [
    "GPT-2 training",
    "Llama generation",
    "ResNet-50 training",
    "BERT serving",
    "BERT serving, four in flight",
    "BERT serving, one in flight",
    "LoRA fine-tune",
    "FSDP2 with a prefetcher",
    "Serving from graphs",
]
WARM_UP = 2


def choose_allocator(mode: str) -> None:
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = MODES[mode]
    if mode == OURS:
        importlib.import_module("streampool").install()


def call(function: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module("torch_worker"), function)(*arguments)


class Workers:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.all = {
            mode: stack.enter_context(ProcessPoolExecutor(1, spawn, choose_allocator, (mode,)))
            for mode in MODES
        }

    def together(self, *what: Any) -> dict[str, Any]:
        calls = {mode: worker.submit(call, *what) for mode, worker in self.all.items()}
        return {mode: future.result() for mode, future in calls.items()}

    def in_turn(self, *what: Any, first: int = 0) -> dict[str, Any]:
        modes = list(MODES)
        order = modes[first % len(modes) :] + modes[: first % len(modes)]
        results = {mode: self.all[mode].submit(call, *what).result() for mode in order}
        return {mode: results[mode] for mode in modes}


def row(label: str, cells: Iterable[object]) -> None:
    print("|", " | ".join([label, *map(str, cells)]), "|", flush=True)


def compare_times(label: str, rounds: list[dict[str, float]], unit: float) -> None:
    """Rounds differ in their work, so each is compared with the same round of ours."""
    row(label, (f"{statistics.mean(it[mode] for it in rounds) / unit:.4g}" for mode in MODES))
    quartiles = [statistics.quantiles(it[mode] / it[OURS] for it in rounds) for mode in MODES]
    row("… over ours: median (quartiles)", (f"{b:.3f} ({a:.3f}-{c:.3f})" for a, b, c in quartiles))


def measure_workload(workers: Workers, name: str, rounds: int) -> None:
    workers.together("load", name)
    results = [workers.together("run", seed) for seed in range(WARM_UP)]
    results += [workers.in_turn("run", WARM_UP + index, first=index) for index in range(rounds)]
    times = [{mode: seconds for mode, (seconds, _) in it.items()} for it in results[WARM_UP:]]
    compare_times(f"**{name}**, ms a round", times, 1e-3)
    peaks = workers.together("peaks").values()
    row("… peak reserved, GiB", (f"{reserved / GIB:.2f}" for reserved, _ in peaks))
    row("… over peak allocated", (f"{reserved / allocated:.3f}" for reserved, allocated in peaks))
    same = (all(it[mode][1] == it["Default"][1] for it in results) for mode in MODES)
    row("… outputs as the default's", ("yes" if it else "NO" for it in same))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16, help="timed rounds of each workload")
    parser.add_argument("--cap", type=float, default=8, help="GiB for the largest batch")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=WORKLOADS)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        workers = Workers(stack)
        gpu, version, allocator = workers.together("start")[OURS]
        if allocator != OURS:
            raise SystemExit(f"streampool's process is on the {allocator} allocator")
        print(f"{gpu}, PyTorch {version}\n")
        row("", MODES)
        row("---", ["---"] * len(MODES))
        for name in options.workloads:
            measure_workload(workers, name, options.rounds)
        workers.together("unload")
        for name in ("torch", "cupy"):
            loops = [workers.in_turn("empty_loop", name, first=index) for index in range(21)]
            compare_times(f"**`{name}.empty` and its free**, ns", loops[1:], 1e-9)
        loops = [workers.in_turn("threaded_cupy_loop", first=index) for index in range(7)]
        compare_times("**The same on four threads and streams**, ns", loops, 1e-9)
        workers.together("unload")
        batches = workers.in_turn("largest_batch", int(options.cap * GIB))
        row(f"**Largest GPT-2 batch** in {options.cap:g} GiB", batches.values())
        turns = workers.in_turn("takes_turns_with_cupy").values()
        row("**Turns with CuPy** at 60% of the GPU", ("works" if it else "fails" for it in turns))


if __name__ == "__main__":
    main()
