"""PyTorch on the pluggable callbacks, on a GPU: torch_gpu.py PATH/libstreampool.so."""

import runpy
from pathlib import Path

import torch

runpy.run_path(str(Path(__file__).parents[2] / "examples/c/pytorch.py"))
GIB = 1 << 30


def running_out_is_an_exception() -> None:
    try:
        torch.empty(1024 * GIB, dtype=torch.uint8, device="cuda")
    except RuntimeError as error:
        assert str(error).startswith("CUDA out of memory. Tried to allocate"), error
        assert "streampool is out of memory" in str(error), error
    else:
        raise AssertionError("a terabyte was granted")
    assert torch.ones(7, device="cuda").sum() == 7


def record_stream_covers_later_work() -> None:
    side, copy = torch.cuda.Stream(), torch.zeros(1 << 20, device="cuda")
    torch.cuda._sleep(1)  # Loading a kernel later would wait for the device.
    source = torch.full((1 << 20,), 1.0, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    source.record_stream(side)
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
        copy.copy_(source)
    del source
    torch.full((1 << 20,), 2.0, device="cuda")
    torch.cuda.synchronize()
    assert copy.min() == copy.max() == 1


def empty_cache_gives_memory_back() -> None:
    torch.empty(40 * GIB, dtype=torch.uint8, device="cuda")
    before = torch.cuda.mem_get_info()[0]
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] > before + 20 * GIB


def a_graph_keeps_its_scratch_memory() -> None:
    graph, x = torch.cuda.CUDAGraph(), torch.ones(1 << 20, device="cuda")
    with torch.cuda.graph(graph):
        y = (x + 1) * 2
    canaries = [torch.zeros(1 << 20, device="cuda") for _ in range(8)]
    x.fill_(2)
    graph.replay()
    assert y.min() == 6 and not any(canary.any() for canary in canaries)


running_out_is_an_exception()
record_stream_covers_later_work()
empty_cache_gives_memory_back()
a_graph_keeps_its_scratch_memory()
