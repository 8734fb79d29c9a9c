"""Times sending tensors to another process beside PyTorch's allocators, and prints Markdown.

It needs an idle GPU, and exits with 1 if a bar is missed: streampool must be no slower than
expandable segments and within twice the default, and must give all the memory back.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection

import streampool
import torch
import torch.multiprocessing

MIB = 1 << 20
ALLOCATORS = ["streampool", "Default", "Expandable"]
# No process has started CUDA when it forks.
FORK = multiprocessing.get_context("fork")


@dataclass
class Case:
    name: str
    count: int
    size: int
    # Whether each message has new tensors.
    fresh: bool = True


CASES = [
    Case("170 fresh tensors of 3 MiB", 170, 3 * MIB),
    Case("A 2 GiB `state_dict` of 200 tensors", 200, 2048 * MIB // 200, fresh=False),
    Case("One fresh tensor of 64 KiB", 1, 64 << 10),
    Case("One fresh tensor of 256 MiB", 1, 256 * MIB),
]


@dataclass
class Figures:
    first_ms: float
    later_ms: float
    # Bytes that the sender holds after `ipc_collect` and `empty_cache`, while the receiver lives.
    left: int


def receive(case: Case, device: str, pipe: Connection) -> None:
    """Copies each message into weights of its own, and lets go of it before it answers."""
    own = torch.zeros(case.count, case.size, dtype=torch.uint8, device=device)
    own[0].copy_(own[0].clone())
    while True:
        pipe.send((own[:, -1].min().item(), own[:, 0].max().item()))
        if not (message := pipe.recv()):
            return
        for row in own:
            row.copy_(message.pop())


def measure(allocator: str, case: Case, device: str, rounds: int) -> Figures:
    if allocator == "streampool":
        streampool.install(strict=True)
    elif allocator == "Expandable":
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    pipe, far_end = FORK.Pipe()
    receiver = FORK.Process(target=receive, args=(case, device, far_end))
    receiver.start()
    far_end.close()
    with pipe:
        pipe.recv()
        times: list[float] = []
        tensors: list[torch.Tensor] = []
        for version in range(1, rounds + 2):
            while len(tensors) < case.count:
                tensors.append(torch.empty(case.size, dtype=torch.uint8, device=device))
            assert [tensor.fill_(version) for tensor in tensors][-1][-1] == version
            start = time.perf_counter()
            pipe.send(tensors)
            assert pipe.recv() == (version, version)
            times.append((time.perf_counter() - start) * 1000)
            if case.fresh or version > rounds:
                tensors.clear()
                if device == "cuda":
                    torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        left = torch.cuda.memory_reserved()
        pipe.send(None)
    receiver.join()
    return Figures(times[0], statistics.median(times[1:]), left)


def attempt(allocator: str, case: Case, device: str, rounds: int) -> Figures | None:
    """Expandable segments cannot be sent where a container forbids `pidfd_getfd`."""
    with ProcessPoolExecutor(1, FORK) as sender:
        try:
            return sender.submit(measure, allocator, case, device, rounds).result()
        except (EOFError, OSError, RuntimeError) as error:
            print(f"{allocator} failed on {case.name}: {error!r}", file=sys.stderr)
            return None


def verdict(ours: Figures | None, default: Figures | None, expandable: Figures | None) -> str:
    if not ours or ours.left:
        return f"missed: {ours.left // MIB} MiB left" if ours else "missed: it failed"
    if default and ours.later_ms > 2 * default.later_ms:
        return "missed: over twice the default"
    if expandable and ours.later_ms > expandable.later_ms:
        return "missed: slower than expandable"
    return "met" if default and expandable else "not fully compared"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, choices=range(1, 250), metavar="COUNT")
    parser.add_argument("--device", default="cuda", help="`cpu` only tries this script")
    options = parser.parse_args()
    print("Milliseconds for the first message / the median of the later ones.\n")
    print(f"| Message | {' | '.join(ALLOCATORS)} | Bars |\n{'| --- ' * 5}|")
    verdicts = []
    for case in CASES:
        row = [attempt(it, case, options.device, options.rounds) for it in ALLOCATORS]
        cells = [f"{it.first_ms:.2f} / {it.later_ms:.2f}" if it else "fails" for it in row]
        verdicts.append(verdict(*row))
        print(f"| {case.name} | {' | '.join(cells)} | {verdicts[-1]} |", flush=True)
    return int(any(it.startswith("missed") for it in verdicts))


if __name__ == "__main__":
    sys.exit(main())
