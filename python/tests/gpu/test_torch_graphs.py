"""Captured graphs, and `MemPool`."""

import ctypes

import pytest
from torch_cases import (
    A_WHILE,
    GIB,
    MIB,
    block,
    filled,
    holds,
    like_native,
    network,
    on_streampool,
    torch,
)

# PyTorch holds only their addresses.
CALLBACKS = []


def captured(body, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        return graph, body()


def pool_bytes(pool):
    return sum(segment["total_size"] for segment in torch.cuda.memory_snapshot(pool))


@like_native
def test_a_graph_keeps_its_memory_until_it_is_gone():
    x = filled(1)
    graph, y = captured(lambda: (x + 1) * 2 + block(256 * MIB).zero_()[0])
    torch.cuda.empty_cache()
    canaries = [filled(9, 16 * MIB) for _ in range(8)]
    x.fill_(2)
    for _ in range(100):
        graph.replay()
    assert holds(y, 6)
    assert all(holds(canary, 9) for canary in canaries)
    del graph, canaries
    torch.cuda.empty_cache()
    assert holds(y, 6)
    assert torch.cuda.memory_reserved() < 256 * MIB


@like_native
def test_graphs_that_share_a_pool_reuse_its_memory():
    x = filled(1, 16 * MIB)
    first, y = captured(lambda: ((x + 1) * 2).sum())
    before = pool_bytes(first.pool())
    second, z = captured(lambda: ((x + 2) * 3).sum() - y, pool=first.pool())
    assert pool_bytes(first.pool()) == before
    x.fill_(2)
    first.replay()
    second.replay()
    return y.item(), z.item()


@on_streampool
def test_graphs_that_share_a_pool_hold_their_peak_in_any_order():
    one, results = filled(1, 1), filled(0, 13)
    for batches in (range(1, 13), range(12, 0, -1), [5, 1, 9, 3, 12, 7, 2, 11, 4, 10, 6, 8]):
        pool, graphs = torch.cuda.graph_pool_handle(), []
        for batch in batches:

            def body(batch=batch):
                results[batch] = (one.expand(batch * 5 * MIB) * batch + 1).max()

            graphs.append(captured(body, pool=pool)[0])
        results.zero_()
        for graph in graphs:
            graph.replay()
        assert results[1:].tolist() == list(range(2, 14))
        assert pool_bytes(pool) <= 1.05 * 2 * 12 * 20 * MIB


@on_streampool
def test_a_mem_pools_free_block_is_part_of_a_larger_one():
    torch.cuda.set_per_process_memory_fraction(2 * GIB / torch.cuda.mem_get_info()[1])
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        freed = block(1200 * MIB).data_ptr()
        assert block(1800 * MIB).fill_(1).data_ptr() == freed


@like_native
def test_a_capture_forks_to_other_streams():
    x, side = filled(1), torch.cuda.Stream()

    def body():
        shared = x + 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
            result = shared * 3
        shared.record_stream(side)
        del shared
        other = x + 5
        torch.cuda.current_stream().wait_stream(side)
        return result + other

    graph, y = captured(body)
    graph.replay()
    assert holds(y, 12)


@like_native
def test_the_next_graph_of_a_pool_reuses_what_another_stream_used():
    side = torch.cuda.Stream()

    def body():
        shared = filled(1, 16 * MIB)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            shared += 1
        shared.record_stream(side)
        torch.cuda.current_stream().wait_stream(side)
        return shared.data_ptr()

    first, address = captured(body)
    assert captured(body, pool=first.pool())[1] == address


@on_streampool
def test_a_capture_frees_outside_tensors_and_runs_out_unharmed():
    stream, other = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        outside = [filled(1), filled(2)]
    outside[0].record_stream(other)

    def body():
        outside.clear()
        with pytest.raises(torch.OutOfMemoryError):
            block(1024 * GIB)
        with torch.cuda.stream(other):
            block(512 * MIB)
        return filled(4)

    graph, y = captured(body, stream=stream)
    graph.replay()
    assert holds(y, 4)


@like_native
def test_graphed_callables_train():
    model, x = network(), torch.randn(64, 256, device="cuda")
    graphed, losses = torch.cuda.make_graphed_callables(model, (x,)), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        loss = graphed(torch.randn_like(x)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@like_native
def test_a_mem_pool_keeps_its_tensors_apart():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        counts = [pool.use_count()]
        inside, freed = block(1000), block(32 * MIB).data_ptr()
    torch.cuda.empty_cache()
    outside = block(32 * MIB)
    assert outside.data_ptr() != freed
    with torch.cuda.use_mem_pool(pool):
        assert block(32 * MIB).data_ptr() == freed
    counts.append(pool.use_count())
    segments = sorted((it["total_size"], it["allocated_size"]) for it in pool.snapshot())
    del inside, outside, pool
    torch.cuda.empty_cache()
    return counts, segments, torch.cuda.memory_reserved()


@like_native
def test_mem_pool_options():
    whole = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(whole):
        kept = [block(4 * MIB), block(4 * MIB)]
    assert [len(segment["blocks"]) for segment in whole.snapshot()] == [1] * len(kept)

    torch.cuda.set_per_process_memory_fraction(GIB / torch.cuda.mem_get_info()[1])
    spare = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(spare):
        freed = block(768 * MIB).data_ptr()
    assert block(512 * MIB).data_ptr() == freed


def drivers_allocator():
    """An allocator for a `MemPool`, and the sizes of its live slabs by address."""
    driver, live = ctypes.CDLL("libcuda.so.1"), {}
    word, pointer = ctypes.c_size_t, ctypes.c_void_p

    @ctypes.CFUNCTYPE(pointer, word, ctypes.c_int, pointer)
    def alloc(size, device, stream):
        ptr = pointer()
        assert driver.cuMemAlloc_v2(ctypes.byref(ptr), word(size)) == 0
        live[ptr.value] = size
        return ptr.value

    @ctypes.CFUNCTYPE(None, pointer, word, ctypes.c_int, pointer)
    def free(ptr, size, device, stream):
        assert driver.cuMemFree_v2(pointer(ptr)) == 0
        del live[ptr]

    CALLBACKS.extend([alloc, free])
    addresses = (ctypes.cast(callback, pointer).value for callback in (alloc, free))
    return torch._C._cuda_customAllocator(*addresses), live


@like_native
def test_a_mem_pools_own_slabs_count_against_the_fraction_and_can_be_lent():
    allocator, live = drivers_allocator()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(90 * MIB / total)
    pools = [torch.cuda.MemPool(allocator, use_on_oom=lends) for lends in (False, True)]
    for pool in pools:
        with torch.cuda.use_mem_pool(pool):
            lent = block(40 * MIB).data_ptr()
    with pytest.raises(torch.OutOfMemoryError), torch.cuda.use_mem_pool(pools[0]):
        block(48 * MIB)
    borrower = block(30 * MIB)
    assert borrower.data_ptr() == lent
    with pytest.raises(torch.OutOfMemoryError):
        block(30 * MIB)
    del borrower, pool, pools
    assert not live
    block(80 * MIB)


@like_native
def test_a_mem_pool_draws_on_its_own_allocator():
    torch.zeros(1, device="cuda")
    (allocator, live), before = drivers_allocator(), torch.cuda.memory_reserved()
    pool = torch.cuda.MemPool(allocator)
    with torch.cuda.use_mem_pool(pool):
        tensor = filled(5, 8 * MIB)
    assert live == {tensor.data_ptr(): tensor.nbytes}
    assert torch.cuda.memory_reserved() == before + tensor.nbytes
    assert holds(tensor, 5)
    del tensor, pool
    assert not live


@on_streampool
def test_a_checkpoint_brings_blocks_back_at_their_addresses():
    graph, outputs = captured(lambda: [filled(1), filled(2, 100)])
    state = torch._C._cuda_getCheckpointState(0, graph.pool())
    addresses = {output.data_ptr() for output in outputs}
    del outputs
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), set())
    torch._C._cuda_setCheckpointPoolState(0, state, [], [])
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), addresses)
    _, later = captured(lambda: filled(3), pool=graph.pool())
    assert later.data_ptr() not in addresses


@like_native
def test_with_its_setting_a_capture_reuses_a_recorded_block_once_the_streams_have_joined():
    seen, side = [], torch.cuda.Stream()
    for setting in (True, False):
        torch._C._accelerator_setAllocatorSettings(f"graph_capture_record_stream_reuse:{setting}")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            origin, source = torch.cuda.current_stream(), filled(1)
            side.wait_stream(origin)
            with torch.cuda.stream(side):
                torch.cuda._sleep(A_WHILE // 10)
                copy = source.clone()
            source.record_stream(side)
            address = source.data_ptr()
            del source
            before = filled(2)
            origin.wait_stream(side)
            after = filled(3)
        graph.replay()
        assert holds(copy, 1)
        seen.append([tensor.data_ptr() == address for tensor in (before, after)])
    assert seen == [[False, True], [False, False]]
