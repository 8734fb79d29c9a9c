"""Sends tensors to processes that open them on the same GPU, on a peer, and under other numbers."""

import os
from multiprocessing.connection import Connection

import torch
import torch.multiprocessing
from torch.multiprocessing.reductions import reduce_tensor

from . import report

# Where the arguments of PyTorch's `rebuild_cuda_tensor` have the device.
_DEVICE = 6


def receive(pipe: Connection, device: int) -> None:
    while message := pipe.recv():
        rebuild, arguments = message
        tensor = rebuild(*arguments[:_DEVICE], device, *arguments[_DEVICE + 1 :])
        sums = [int(tensor.to(index).sum()) for index in peers_of(device)]
        tensor += 1
        torch.cuda.synchronize(device)
        del tensor
        pipe.send(sums)


def peers_of(device: int) -> list[int]:
    """That device, and the first other one that can reach its memory."""
    others = (index for index in range(torch.cuda.device_count()) if index != device)
    return [device, *[it for it in others if torch.cuda.can_device_access_peer(it, device)][:1]]


def send(visible: list[str], device: int, name: str) -> None:
    processes = torch.multiprocessing.get_context("spawn")
    pipe, far_end = processes.Pipe()
    # This process has started CUDA, so only the receiver sees the change.
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
    receiver = processes.Process(target=receive, args=(far_end, device), daemon=True)
    receiver.start()
    far_end.close()
    for turn, count in enumerate((1 << 8, 1 << 24, 1 << 24, 1 << 8)):
        tensor = torch.full((count,), turn + 1, device="cuda:0")
        pipe.send(reduce_tensor(tensor))
        report(f"{name}, turn {turn}: it read {pipe.recv()} and left {int(tensor.sum())}")
        del tensor
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    report(f"{name}: {torch.cuda.memory_reserved(0)} bytes are still held")
    pipe.send(None)
    receiver.join()
    assert receiver.exitcode == 0, f"the receiver ended with status {receiver.exitcode}"


if __name__ == "__main__":
    torch.cuda.init()
    indices = range(torch.cuda.device_count())
    gpus = [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in indices]
    peers = peers_of(0)[1:]
    send(gpus, 0, "on the same GPU")
    if len(gpus) > 1:
        send(gpus[::-1], len(gpus) - 1, "on the same GPU under another number")
    for peer in peers:
        send(gpus, peer, "on a peer")
        send([gpus[peer]], 0, "on a peer that is the only GPU in sight")
