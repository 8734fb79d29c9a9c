"""Sleep, pinned tensors, spilling and growable buffers under PyTorch."""

import multiprocessing
import os
import runpy
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import streampool
from torch_cases import (
    A_WHILE,
    GIB,
    MIB,
    after,
    block,
    filled,
    holds,
    install,
    like_native,
    load_kernels,
    network,
    on_streampool,
    torch,
)


def free_on_device():
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def most_of_the_gpu():
    return block(int(torch.cuda.mem_get_info()[1] * 0.7) // MIB * MIB)


class Engine:
    """Weights, a cache, and a graph for each of 30 batch sizes."""

    def __init__(self):
        with streampool.tag("weights"):
            self.model, self.input = network(), torch.randn(30, 256, device="cuda")
        with streampool.tag("cache"):
            self.cache = most_of_the_gpu()
        self.graphs, pool = [], torch.cuda.graph_pool_handle()
        self.model(self.input)
        for size in range(30, 0, -1):
            graph = torch.cuda.CUDAGraph()
            with streampool.tag("graphs"), torch.cuda.graph(graph, pool), torch.no_grad():
                self.graphs.append((graph, self.model(self.input[:size]).sum()))

    def serve(self):
        self.cache.fill_(1)
        return [graph.replay() or output.item() for graph, output in self.graphs]


TRAINER = []


def train(sleeps):
    if not TRAINER:
        torch.manual_seed(0)
        model = network()
        TRAINER.extend([model, torch.optim.AdamW(model.parameters())])
    model, optimiser = TRAINER
    streampool.wake()
    most_of_the_gpu().fill_(2)
    loss = model(torch.ones(8, 256, device="cuda")).square().mean()
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    result = loss.item()
    if sleeps:
        streampool.sleep()
    return result


@pytest.mark.whole_device
@on_streampool
def test_an_engine_and_a_trainer_take_turns_with_most_of_the_gpu():
    def trainer():
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), install)

    with trainer() as alone:
        expected_losses = list(alone.map(train, [False] * 20))
    engine, held = Engine(), []
    expected = engine.serve()
    with trainer() as other:
        for expected_loss in expected_losses:
            streampool.sleep("cache", backup=False)
            streampool.sleep("weights", "graphs")
            assert other.submit(train, True).result() == expected_loss
            streampool.wake()
            assert engine.serve() == expected
            held.append((-free_on_device(), resident()))
    assert all(last <= first + 16 * MIB for first, last in zip(held[1], held[-1], strict=True))


@pytest.mark.whole_device
@on_streampool
def test_asleep_the_driver_has_it_all():
    load_kernels()
    torch.cuda.empty_cache()
    empty = free_on_device()
    tensors = [filled(index, count) for index, count in enumerate([1, 1000, MIB, 512 * MIB])]
    streampool.sleep()
    assert free_on_device() >= empty - 64 * MIB
    streampool.wake()
    assert all(holds(tensor, index) for index, tensor in enumerate(tensors))


@on_streampool
def test_a_large_backup_keeps_every_word_whether_it_is_kept_or_not():
    with streampool.tag("weights"):
        # Every other one is freed, so that the backup has many pieces.
        sizes = [count * 100_003 for count in range(1, 100)]
        tensors = [torch.arange(size, dtype=torch.int32, device="cuda") for size in sizes][::2]
    for turn, keep in enumerate([False, True, True, False]):
        streampool.sleep("weights")
        streampool.wake(keep_backup=keep)
        for tensor in tensors:
            assert torch.equal(tensor - turn, torch.arange(len(tensor), device="cuda").int())
            tensor += 1
    assert streampool.Device("cuda").default_pool().stats().backup == 0


def memory_saver_program(mode):
    from torch_memory_saver import torch_memory_saver as saver

    saver.hook_mode = mode
    with saver.region("weights", enable_cpu_backup=True):
        weights = filled(3, 256 * MIB)
    with saver.region("on the disk", enable_disk_backup=True):
        stored = torch.arange(100_000_003, dtype=torch.int32, device="cuda")
    with saver.region("cache"):
        cache = block(2 * GIB)
    other, before = filled(4), free_on_device()
    saver.pause()
    assert free_on_device() >= before + 3 * GIB - 64 * MIB
    assert holds(other, 4)
    assert holds(saver.get_cpu_backup(weights), 3)
    assert saver.get_cpu_backup(cache) is None
    saver.resume()
    assert holds(weights, 3)
    assert torch.equal(stored, torch.arange(len(stored), dtype=torch.int32, device="cuda"))
    assert holds(cache.fill_(5), 5)


@pytest.mark.whole_device
@pytest.mark.parametrize("mode", ["preload", "torch"])
def test_a_program_for_torch_memory_saver_is_unchanged(mode):
    pytest.importorskip("torch_memory_saver")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, streampool.install) as process:
        process.submit(memory_saver_program, mode).result()


@on_streampool
def test_pinned_tensors_hold_what_they_ask_for():
    torch.empty(1, pin_memory=True)
    before = resident()
    kept = [torch.empty(130 * MIB, dtype=torch.uint8, pin_memory=True) for _ in range(10)]
    assert all(tensor.is_pinned() for tensor in kept)
    assert resident() - before <= 1.1 * 1300 * MIB
    assert streampool.Device("cuda").default_pool("host").stats().used >= 1300 * MIB


@like_native
def test_a_pinned_tensor_is_not_reused_while_its_copy_may_be_running():
    load_kernels()
    targets = [filled(0) for _ in range(8)]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(A_WHILE)
        for index, target in enumerate(targets):
            source = torch.full(target.shape, float(index), pin_memory=True)
            target.copy_(source, non_blocking=True)
            del source
    torch.cuda.synchronize()
    assert all(holds(target, index) for index, target in enumerate(targets))


@like_native
def test_a_graph_keeps_what_was_pinned_in_its_capture():
    x, graph = filled(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        staged = torch.empty(x.shape, pin_memory=True).copy_(x, non_blocking=True)
        y = staged.to("cuda", non_blocking=True)
        del staged
    others = [torch.full(x.shape, 9.0, pin_memory=True) for _ in range(4)]
    graph.replay()
    assert holds(y, 1)
    assert all(holds(other, 9) for other in others)


def install_with_a_cap():
    os.environ["STREAMPOOL"] = "limit=1GiB,spill=1GiB"
    install()


@after(install_with_a_cap)
def test_a_long_batch_spills_and_gives_the_right_sums():
    pool = streampool.Device("cuda").default_pool()

    def spilled_by(count):
        tensors = [filled(index, 16 * MIB) for index in range(count)]
        assert [tensor.max().item() for tensor in tensors] == list(range(count))
        # This is the driver's fill, and no kernel of PyTorch's.
        assert all(tensor.zero_().max() == 0 for tensor in tensors)
        return pool.stats().spilled

    assert spilled_by(12) == 0
    assert spilled_by(20) > 0
    # The host pages go back by themselves, once a few batches have fitted.
    assert [spilled_by(12) for _ in range(10)][-1] == 0
    with pytest.raises(torch.OutOfMemoryError):
        block(3 * GIB)


@after(None)
def test_the_growing_cache():
    runpy.run_path(str(Path(__file__).parents[3] / "examples/growing_cache.py"), None, "__main__")
