"""Measures sleep, pinning, spilling and growable buffers on an idle GPU, and prints Markdown.

Each case has a fresh process, and its peer runs just before or after it.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import runpy
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import streampool
import torch

MIB, GIB = 1 << 20, 1 << 30
# As a model's weights are: many tensors.
TENSORS, TENSOR_BYTES = 256, 32 * MIB
ROUNDS, LAYERS = 5, 64


@contextlib.contextmanager
def process(ours: bool, settings: str = "") -> Iterator[Callable[..., Any]]:
    os.environ["STREAMPOOL"] = settings
    # A fork saves importing PyTorch again, but could not preload torch_memory_saver.
    start = multiprocessing.get_context("spawn" if "LD_PRELOAD" in os.environ else "fork")
    install = functools.partial(streampool.install, strict=True) if ours else None
    with ProcessPoolExecutor(1, start, install) as worker:
        yield lambda *call: worker.submit(*call).result()


def run(ours: bool, *call: Any, settings: str = "") -> Any:
    with process(ours, settings) as worker:
        return worker(*call)


def milliseconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000


def free_on_device() -> int:
    torch.cuda.synchronize()
    return int(torch.cuda.mem_get_info()[0])


def sleeps(keep: bool) -> tuple[float, float, int]:
    """The first sleep and wake, or with `keep` the later ones, and the bytes held while asleep."""
    from torch_memory_saver import torch_memory_saver as saver

    torch.ones(1, device="cuda").sum().item()
    torch.cuda.empty_cache()
    empty = free_on_device()
    saver.retain_cpu_backup = keep
    with saver.region(enable_cpu_backup=True):
        weights = [torch.ones(TENSOR_BYTES // 4, device="cuda") for _ in range(TENSORS)]
    rounds = []
    for _ in range(1 + ROUNDS * keep):
        pause, held = milliseconds(saver.pause), empty - free_on_device()
        rounds.append((pause, milliseconds(saver.resume), held))
    assert all(bool((tensor == 1).all()) for tensor in weights)
    pauses, resumes, held_bytes = zip(*rounds[keep:], strict=True)
    return statistics.median(pauses), statistics.median(resumes), max(held_bytes)


def plain_copies() -> tuple[float, float]:
    device = torch.empty(TENSORS * TENSOR_BYTES, dtype=torch.uint8, device="cuda")
    host = torch.empty_like(device, device="cpu", pin_memory=True)
    down = min(milliseconds(lambda: host.copy_(device)) for _ in range(ROUNDS))
    return down, min(milliseconds(lambda: device.copy_(host)) for _ in range(ROUNDS))


def pinning() -> float:
    torch.empty(1, pin_memory=True)
    return milliseconds(lambda: torch.empty(2 * GIB, dtype=torch.uint8, pin_memory=True))


def training(rows: int, long_rows: int) -> tuple[list[float], float, int, int]:
    """The losses, the median time of the short steps, and the peaks of live and spilled bytes."""
    torch.manual_seed(0)
    layers = [(torch.nn.Linear(2048, 2048), torch.nn.GELU()) for _ in range(16)]
    model = torch.nn.Sequential(*(module for layer in layers for module in layer)).cuda()
    optimiser, losses, times = torch.optim.AdamW(model.parameters()), [], []
    pool, spilled = streampool.Device("cuda").default_pool(), [0]

    def step(count: int) -> None:
        loss = model(torch.randn(count, 2048, device="cuda")).square().mean()
        if count == long_rows:
            spilled.append(pool.stats().spilled)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())

    for index in range(100):
        if index % 50 == 25:
            step(long_rows)
        else:
            times.append(milliseconds(lambda: step(rows)))
    return losses, statistics.median(times), torch.cuda.max_memory_allocated(), max(spilled)


def appending() -> tuple[float, float, float]:
    """Microseconds to add a token of 16 KiB to 4,000, in place and by `torch.cat`, and the MiB that
    are then spare. Each figure is for one of 64 layers.
    """
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/growing_cache.py"))
    token = torch.ones(64, 128, dtype=torch.float16, device="cuda")
    before = torch.cuda.memory_reserved()
    caches = [example["GrowingCache"](100_000, token.shape, token.dtype) for _ in range(LAYERS)]

    def append(count: int) -> None:
        for cache in caches * count:
            cache.append(token)

    append(4000 - 128)
    # Two pages' worth, so that mapping them is counted.
    ours = milliseconds(lambda: append(256)) / LAYERS
    held = streampool.Device("cuda").default_pool().stats().reserved - before
    spare = held / LAYERS - caches[0].tokens.nbytes
    old, new = caches[0].tokens[:4000].clone(), token[None]
    theirs = min(
        milliseconds(lambda: [torch.cat((old, new)).shape for _ in range(256)]) for _ in range(2)
    )
    return ours * 1000 / 256, theirs * 1000 / 256, spare / MIB


def row(name: str, ours: float, theirs: float) -> None:
    print(f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} |", flush=True)


def measure_sleep() -> None:
    from torch_memory_saver import configure_subprocess

    # Its preloaded library needs CUDA's runtime before PyTorch has loaded that.
    folders = Path(torch.__file__).parents[1].glob("nvidia/*/lib")
    paths = [*map(str, folders), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))
    down, up = run(False, plain_copies)
    for keep, name in [(False, "first"), (True, "backup kept")]:
        with configure_subprocess():
            theirs = run(False, sleeps, keep)
        pause, resume, held = run(True, sleeps, keep)
        row(f"Sleep of 8 GiB, {name}, ms; torch_memory_saver", pause, theirs[0])
        row(f"Wake of 8 GiB, {name}, ms; torch_memory_saver", resume, theirs[1])
    row("Sleep, backup kept, ms; a pinned copy", pause, down)
    row("Wake, backup kept, ms; a pinned copy", resume, up)
    print(f"| Held while asleep, MiB | {held / MIB:.0f} | {theirs[2] / MIB:.0f} | |")


def measure_pinning() -> None:
    row("Pinning 2 GiB, ms; PyTorch", run(True, pinning), run(False, pinning))


def measure_spilling() -> None:
    losses, step, peak, _ = run(True, training, 8192, 16384)
    capped = run(True, training, 8192, 16384, settings=f"limit={int(peak / 1.2)},spill=8GiB")
    assert capped[0] == losses, "spilling changed the losses"
    assert capped[3] > 0, "nothing spilled"
    row("A short step beside long ones that spill, ms; no limit", capped[1], step)


def measure_growing() -> None:
    ours, theirs, spare = run(True, appending)
    row("Adding a token, µs; `torch.cat`", ours, theirs)
    print(f"| Spare for each layer, MiB | {spare:.2f} | | |")


def main() -> None:
    parts = {
        "sleep": measure_sleep,
        "pinning": measure_pinning,
        "spilling": measure_spilling,
        "growing": measure_growing,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    chosen = parser.parse_args().only or parts
    print("| Case; its peer | streampool | Peer | Peer over ours |\n|---|---|---|---|")
    failed = False
    for name in chosen:
        try:
            parts[name]()
        except Exception:
            traceback.print_exc()
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
