"""Tensors between processes, forked workers, and training under `torchrun`."""

import subprocess
import sys
from pathlib import Path

import pytest
from torch_cases import MIB, after, filled, holds, install, like_native, torch


def consume(ours, tensors, answers):
    if ours:
        install()
    while (message := tensors.get()) is not None:
        tensor, expected = message
        right = holds(tensor, expected)
        tensor += 1
        torch.cuda.synchronize()
        del message, tensor
        answers.put(right)


def hand_over(consumer_is_ours):
    processes = torch.multiprocessing.get_context("spawn")
    tensors, answers = processes.Queue(), processes.Queue()
    consumer = processes.Process(target=consume, args=(consumer_is_ours, tensors, answers))
    consumer.daemon = True
    consumer.start()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        private = [filled(0, 1000), filled(0, 1000)]
    for tensor in (filled(0, 7), filled(0, 20 * MIB)[5:], private.pop()):
        for value in (1, 5):
            torch.cuda._sleep(50_000_000)
            tensors.put((tensor.fill_(value), value))
            assert answers.get(timeout=120)
            assert holds(tensor, value + 1)
    # The sender need not keep a tensor until it has arrived.
    tensors.put((filled(8), 8))
    overwriters = [filled(9) for _ in range(4)]
    assert answers.get(timeout=120)
    tensors.put(None)
    consumer.join()
    assert consumer.exitcode == 0
    del tensor, private, pool, overwriters
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


@like_native
def test_tensors_go_through_multiprocessing():
    return hand_over(consumer_is_ours=torch.cuda.get_allocator_backend() == "streampool")


@after(None)
def test_tensors_come_from_a_process_on_pytorchs_allocator():
    assert hand_over(consumer_is_ours=True) == (0, 0)


class Squares(torch.utils.data.Dataset):
    def __init__(self):
        self.inherited = [filled(3)]

    def __len__(self):
        return 32

    def __getitem__(self, index):
        self.inherited.clear()
        return index**2


@like_native
def test_forked_data_loader_workers_drop_inherited_tensors():
    data = Squares()
    loader = torch.utils.data.DataLoader(
        data, batch_size=4, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    total = sum(batch.cuda(non_blocking=True).sum() for _ in range(2) for batch in loader)
    assert holds(data.inherited[0], 3)
    return total.item()


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_ddp_and_fsdp_under_torchrun_give_natives_losses(backend, ranks):
    torchrun = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = [Path(__file__).with_name("torch_ranks.py"), backend]
    job = [*torchrun, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *script]
    commands = [[sys.executable, "-m", "streampool", "run", *job], [sys.executable, *job]]
    runs = [subprocess.Popen(it, stdout=subprocess.PIPE, text=True) for it in commands]
    ours, native = (run.communicate(timeout=300)[0] for run in runs)
    assert [run.returncode for run in runs] == [0, 0]
    assert ours.count("streampool ") == native.count("native ") == 3 * ranks
    assert sorted(ours.replace("streampool ", "native ").split("\n")) == sorted(native.split("\n"))
