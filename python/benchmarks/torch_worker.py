"""The measurements, as made inside the process of one allocator."""

import contextlib
import ctypes
import gc
import hashlib
import importlib
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
import torch_jobs
import torch_workloads

T = TypeVar("T")

_workload: torch_workloads.Workload | None = None


def start() -> tuple[str, str, str]:
    """Returns the names of the GPU, of PyTorch's version and of the allocator."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    # It plans anew for each length, which would be most of the time measured.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.cuda.get_device_name(), str(torch.__version__), torch.cuda.get_allocator_backend()


def unload() -> None:
    global _workload
    _workload = None
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def _build(make: Callable[[], T]) -> T:
    unload()
    torch.manual_seed(0)
    with torch.device("cuda"):
        built = make()
    torch.cuda.synchronize()
    return built


def load(name: str) -> None:
    global _workload
    _workload = _build((torch_workloads.WORKLOADS | torch_jobs.WORKLOADS)[name])


def run(seed: int) -> tuple[float, str]:
    """One round: its seconds, and a digest of its outputs."""
    assert _workload
    gc.collect(0)
    start = time.perf_counter()
    outputs = _workload(seed)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    values = b"".join(output.cpu().double().numpy().tobytes() for output in outputs)
    return seconds, hashlib.sha256(values).hexdigest()


def peaks() -> tuple[int, int]:
    return torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()


EMPTY_SIZES = [1 << bits for bits in range(6, 26, 2)] * 1000


def empty_loop(library: str) -> float:
    """Seconds for each `empty` and its free. CuPy is on its own pool in PyTorch's processes."""
    empty = importlib.import_module(library).empty
    options = {"device": torch.device("cuda")} if library == "torch" else {"dtype": "f4"}
    start = time.perf_counter()
    for size in EMPTY_SIZES:
        empty(size, **options)
    return (time.perf_counter() - start) / len(EMPTY_SIZES)


def threaded_cupy_loop(threads: int = 4) -> float:
    """The same for CuPy on several threads at once, each with a stream."""
    import cupy

    def loop(stream: "cupy.cuda.Stream") -> None:
        with stream:
            empty_loop("cupy")

    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as workers:
        list(workers.map(loop, streams))
        start = time.perf_counter()
        list(workers.map(loop, streams))
        return (time.perf_counter() - start) / (threads * len(EMPTY_SIZES))


@contextlib.contextmanager
def _only_free(size: int) -> Iterator[None]:
    """Fills the rest of the GPU. Memory fractions would not do, as each allocator has its own."""
    driver, ballast = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    rest = ctypes.c_size_t(torch.cuda.mem_get_info()[0] - size)
    if status := driver.cuMemAlloc_v2(ctypes.byref(ballast), rest):
        raise RuntimeError(f"cuMemAlloc gave {status}")
    try:
        yield
    finally:
        driver.cuMemFree_v2(ballast)


def _batch_steps(step: Callable[[int, int], torch.Tensor], batch: int) -> None:
    for length in (*random.Random(0).sample(range(32, 128), 2), 128):
        step(batch, length)
    torch.cuda.synchronize()


def largest_batch(cap: int) -> int:
    """Of GPT-2 on lengths up to 128, with `cap` bytes for the model and all else."""
    unload()
    with _only_free(cap):
        step = _build(torch_workloads.gpt2_trainer)
        fits, fails = 0, 128
        while fails - fits > 1:
            batch = (fits + fails) // 2
            try:
                _batch_steps(step, batch)
                fits = batch
            except torch.OutOfMemoryError:
                fails = batch
            torch.cuda.empty_cache()
        del step
        unload()
    return fits


def takes_turns_with_cupy() -> bool:
    import cupy

    unload()
    size = torch.cuda.mem_get_info()[1] * 6 // 10
    try:
        for _ in range(2):
            torch.ones(size, dtype=torch.uint8, device="cuda")[-1].item()
            cupy.empty(size, cupy.uint8).data.memset(1, size)
    except (MemoryError, torch.OutOfMemoryError):
        return False
    finally:
        cupy.get_default_memory_pool().free_all_blocks()
        unload()
    return True
