"""Copies between each two GPUs, of memory from before and after they become peers."""

from itertools import permutations

import torch

from . import report


def numbers(count: int, device: torch.device) -> torch.Tensor:
    return torch.arange(count, dtype=torch.int32, device=device)


def copy_between(source: torch.device, target: torch.device) -> None:
    early = numbers(1 << 22, source)
    for count in (1 << 8, 1 << 22, 1 << 25):
        late = numbers(count, source)
        copies = {
            "early": early.to(target),
            "whole": late.to(target, non_blocking=True),
            # These two take a kernel that reads one GPU and writes the other.
            "strided": torch.empty_like(late[::2], device=target).copy_(late[::2]),
            "converted": torch.empty(count, dtype=torch.int64, device=target).copy_(late),
        }
        # Its memory must not be reused before the copies have read it.
        del late
        numbers(count, source).zero_()
        sums = {name: int(copy.sum()) for name, copy in copies.items()}
        report(f"{count} numbers from {source} to {target}: {sums}")
        torch.cuda.empty_cache()


if __name__ == "__main__":
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for pair in permutations(gpus, 2):
        copy_between(*pair)
