"""Tensors between processes, forked workers, and training under `torchrun`."""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from torch_cases import (
    A_WHILE,
    MIB,
    after,
    filled,
    holds,
    install,
    like_native,
    load_kernels,
    on_streampool,
    torch,
)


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


def on_slabs():
    os.environ["STREAMPOOL"] = "backing=slabs"
    install()


@after(on_slabs)
def test_tensors_on_slabs_go_to_a_process_on_pytorchs_allocator():
    assert hand_over(consumer_is_ours=False) == (0, 0)


def refuse(pipe):
    with pytest.raises(RuntimeError) as refusal:
        pipe.recv()
    pipe.send(str(refusal.value))


@on_streampool
def test_tensors_on_pages_give_such_a_process_the_error_that_the_manual_explains():
    pipe, receiver = start(refuse)
    pipe.send(filled(1))
    assert "from a future version of torch" in pipe.recv()
    receiver.join()


def start(target):
    processes = torch.multiprocessing.get_context("spawn")
    pipe, far_end = processes.Pipe()
    receiver = processes.Process(target=target, args=(far_end,), daemon=True)
    receiver.start()
    far_end.close()
    return pipe, receiver


def read_late(pipe):
    """Lets go of each message while a side stream has yet to read it."""
    install()
    load_kernels()
    side = torch.cuda.Stream()
    while tensors := pipe.recv():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(A_WHILE)
            ends = torch.stack([tensor[-1] for tensor in tensors])
        del tensors
        pipe.send("let go")
        side.synchronize()
        pipe.send(set(ends.tolist()))


@on_streampool
def test_kept_pages_show_each_message_and_go_back_while_the_receiver_lives():
    pipe, receiver = start(read_late)
    for version, count in enumerate([MIB, MIB, MIB, 5 * MIB, 100, MIB]):
        pipe.send([filled(version, count) for _ in range(20)])
        assert pipe.recv() == "let go"
        torch.cuda.ipc_collect()
        overwriters = [filled(-1, count) for _ in range(20)]
        assert pipe.recv() == {version}
        del overwriters
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0
    pipe.send(None)
    receiver.join()
    assert receiver.exitcode == 0


def read_by_legacy_ipc(pipe):
    from cupy.cuda import runtime

    handle, offset, count = pipe.recv()
    copy = torch.empty(count)
    base = runtime.ipcOpenMemHandle(handle)
    runtime.memcpy(copy.data_ptr(), base + offset, copy.nbytes, runtime.memcpyDeviceToHost)
    runtime.ipcCloseMemHandle(base)
    pipe.send(set(copy.tolist()))


def join_as_second_rank(pipe):
    torch.distributed.init_process_group("gloo", init_method=pipe.recv(), rank=1, world_size=2)
    read_by_legacy_ipc(pipe)


@like_native
def test_a_graphs_tensor_opens_by_legacy_ipc_in_another_rank():
    """As vLLM's all-reduce does it."""
    from cupy.cuda import runtime

    pipe, receiver = start(join_as_second_rank)
    with tempfile.TemporaryDirectory() as folder:
        meeting = f"file://{folder}/meeting"
        pipe.send(meeting)
        torch.distributed.init_process_group("gloo", init_method=meeting, rank=0, world_size=2)
    source, graph = filled(3, 1000), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _first, result = source + 1, source * 2
    graph.replay()
    torch.cuda.synchronize()
    base, range_start = ctypes.c_size_t(), 11
    query = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
    assert query(ctypes.byref(base), range_start, ctypes.c_size_t(result.data_ptr())) == 0
    pipe.send((runtime.ipcGetMemHandle(base.value), result.data_ptr() - base.value, len(result)))
    assert pipe.recv() == {6}
    receiver.join()
    return receiver.exitcode


def test_the_command_for_several_gpus_finds_no_failure(python):
    status = 0 if torch.cuda.device_count() > 1 else 2
    verdicts = python(["-m", "streampool", "check-gpus"], status=status, timeout=850).stdout
    assert verdicts.count(": passed") == (3 if status else 4)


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
