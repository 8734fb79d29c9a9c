"""PyTorch's statistics, limits and errors."""

import re

import pytest
import streampool
from torch_cases import GIB, MIB, block, filled, holds, like_native, network, on_streampool, torch


@like_native
def test_statistics_of_blocks_are_natives():
    # Natively a large block may take in a remnant of its segment. These sizes leave none.
    blocks = [block(size) for size in (1, 513, 70_000, MIB, 2 * MIB, 24 * MIB, 64 * MIB)]
    del blocks[1::2]
    seen = [torch.cuda.memory_stats()]
    torch.cuda.reset_peak_memory_stats()
    block(4096)
    seen.append(torch.cuda.memory_stats())
    torch.cuda.reset_accumulated_memory_stats()
    seen.append(torch.cuda.memory_stats())
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated() + 4096
    of_blocks = ("allocat", "requested", "active")
    figures = [{k: v for k, v in stats.items() if k.startswith(of_blocks)} for stats in seen]
    return list(seen[0]), figures


@like_native
def test_reserved_memory_follows_empty_cache():
    kept = block(64 * MIB)
    block(GIB)
    assert torch.cuda.memory_reserved() >= GIB + kept.nbytes
    torch.cuda.empty_cache()
    assert kept.nbytes <= torch.cuda.memory_reserved() < 2 * kept.nbytes
    assert torch.cuda.max_memory_reserved() >= GIB + kept.nbytes
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_reserved() == torch.cuda.memory_reserved()
    assert "GPU reserved memory" in torch.cuda.memory_summary()
    del kept
    torch.cuda.empty_cache()
    stats = torch.cuda.memory_stats()
    assert stats["reserved_bytes.all.allocated"] == stats["reserved_bytes.all.freed"] > 0
    return stats["reserved_bytes.all.current"], stats["segment.all.current"]


@like_native
def test_the_accelerator_forms_agree():
    accelerator = torch.accelerator
    kept = block(32 * MIB)
    block(256 * MIB)
    assert accelerator.memory_stats() == torch.cuda.memory_stats()
    seen = [accelerator.memory_allocated(), accelerator.max_memory_allocated()]
    accelerator.empty_cache()
    assert kept.nbytes <= accelerator.memory_reserved() < 256 * MIB
    assert accelerator.max_memory_reserved() >= 256 * MIB
    accelerator.reset_peak_memory_stats()
    accelerator.reset_accumulated_memory_stats()
    return *seen, accelerator.max_memory_allocated(), accelerator.get_memory_info()[1]


@like_native
def test_the_memory_fraction_is_a_limit():
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(GIB / total)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(GIB / total)
    kept = block(768 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(512 * MIB)
    with pytest.raises(torch.OutOfMemoryError), torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        block(512 * MIB)
    # A fraction below what is live takes nothing away.
    torch.cuda.set_per_process_memory_fraction(kept.nbytes / 2 / total)
    with pytest.raises(torch.OutOfMemoryError):
        block(128 * MIB)
    torch.cuda.set_per_process_memory_fraction(1.0)
    block(2 * GIB)
    return torch.cuda.memory_stats()["num_ooms"]


@on_streampool
def test_scattered_free_memory_serves_a_large_tensor():
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((GIB + 4 * MIB) / total)
    kept = [filled(index, 8 * MIB) for index in range(32)][::2]
    large = block(480 * MIB).fill_(7)
    assert all(holds(tensor, 2 * index) for index, tensor in enumerate(kept))
    assert large[-1] == 7


@on_streampool
def test_running_out_is_pytorchs_error_with_our_explanation():
    torch.cuda.init()
    observed = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: observed.append(figures[:2]))
    twice = 2 * torch.cuda.get_device_properties().total_memory
    words = r"unallocated\. streampool is out of memory: .* live, .* Try: "
    with pytest.raises(torch.OutOfMemoryError, match=words):
        block(twice)
    assert observed == [(0, twice)]
    assert block(MIB).fill_(1).sum() == MIB


@like_native
def test_the_error_starts_as_pytorchs_does():
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(2 * GIB / total)
    kept = block(GIB)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        block(3 * kept.nbytes)
    shape = (
        r"CUDA out of memory\. Tried to allocate (.*?)\. GPU (\d) has a total capacity of (.*?) of "
        r"which .*? is free\. .*?([\d.]+ GiB) allowed; Of the allocated memory (.*?) is allocated "
        r"by PyTorch, and .*? is reserved by PyTorch but unallocated\."
    )
    stats = torch.cuda.memory_stats()
    counts = [stats[f"num_{name}"] for name in ("ooms", "alloc_retries", "sync_all_streams")]
    return re.match(shape, str(caught.value)).groups(), counts


@on_streampool
def test_an_idle_graph_pool_is_not_called_live():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(GIB).fill_(1)
    stats = streampool.Device("cuda").default_pool().stats()
    assert stats.used < MIB and stats.graph_owned >= GIB
    with pytest.raises(torch.OutOfMemoryError, match=r"\([\d.]+ K?i?B live.* 1\.0 GiB held for"):
        block(1024 * GIB)


@like_native
def test_empty_cache_counts_as_a_wait_for_all_streams():
    block(MIB)
    torch.cuda.empty_cache()
    counted = torch.cuda.memory_stats()["num_sync_all_streams"]
    torch.cuda.reset_accumulated_memory_stats()
    return counted, torch.cuda.memory_stats()["num_sync_all_streams"]


@pytest.mark.parametrize("backing", ["pages", "slabs"])
def test_the_release_threshold_follows_pytorchs_own_synchronisation(python, backing):
    program = """
        import streampool, time, torch
        streampool.install()
        deadline = time.monotonic() + 60
        torch.ones(1 << 30, device="cuda")
        torch.cuda.synchronize()
        assert torch.cuda.max_memory_allocated() >= 4 << 30
        while torch.cuda.memory_reserved() > 64 << 20:
            assert time.monotonic() < deadline
    """
    python(program, env={"STREAMPOOL": f"release_threshold=64MiB,backing={backing}"})


@like_native
def test_training_has_natives_losses_and_peak():
    torch.use_deterministic_algorithms(True)
    model, losses = network(), []
    optimizer = torch.optim.AdamW(model.parameters())
    for rows in (64, 700, 33, 1500):
        loss = model(torch.randn(rows, 256, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, torch.cuda.memory_stats()["requested_bytes.all.peak"]


@like_native
def test_raw_and_uncached_allocations():
    raw = torch.cuda.caching_allocator_alloc(1000, stream=torch.cuda.Stream())
    seen = [torch.cuda.memory_allocated(), block(0).data_ptr()]
    torch.cuda.caching_allocator_delete(raw)
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(raw)
    torch.cuda.caching_allocator_enable(False)
    uncached = filled(3)
    seen.append(torch.cuda.memory_allocated())
    torch.cuda.caching_allocator_enable(True)
    assert holds(uncached, 3)
    return seen
