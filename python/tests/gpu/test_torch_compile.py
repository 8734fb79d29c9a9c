"""`torch.compile` and cuDNN's benchmarking, which PyTorch's pluggable hook cannot serve."""

from torch_cases import MIB, block, like_native, network, torch


def compiled(function, **options):
    from torch._inductor import config

    config.compile_threads = 1
    config.triton.slow_path_cudagraph_asserts = True
    return torch.compile(function, **options)


def tree():
    from torch._inductor.cudagraph_trees import get_manager

    return get_manager(0, create_if_none_exists=False)


@like_native
def test_peaks_cudnn_benchmark_and_reduce_overhead_give_natives_results():
    block(64 * MIB)
    peaks = [torch.cuda.max_memory_allocated()]
    torch.cuda.reset_peak_memory_stats()
    peaks.append(torch.cuda.max_memory_allocated())

    # Small whole numbers, so that whichever algorithm wins gives the same sums.
    torch.backends.cudnn.benchmark = True
    images = torch.randint(4, (8, 16, 32, 32), device="cuda").float()
    kernels = torch.randint(4, (32, 16, 3, 3), device="cuda").float()
    convolved = torch.nn.functional.conv2d(images, kernels).round().double().sum().item()

    model = compiled(network(), mode="reduce-overhead")
    with torch.no_grad():
        outputs = [model(torch.randn(8, 256, device="cuda")).tolist() for _ in range(5)]
    assert tree().path_state.name == "EXECUTION"
    return peaks, convolved, outputs


@like_native
def test_a_compiled_function_trains():
    weight = torch.randn(512, 512, device="cuda", requires_grad=True)
    step = compiled(lambda x: (x @ weight).relu() * 2)
    for _ in range(3):
        step(torch.randn(64, 512, device="cuda")).sum().backward()
    return weight.grad.double().sum().item()


@like_native
def test_a_graph_tree_branches_from_a_checkpoint():
    trunk = compiled(lambda x: (x + 1, x * 2), mode="reduce-overhead")
    branches = [
        compiled(lambda y: y.sin() + 3, mode="reduce-overhead"),
        compiled(lambda y: y.repeat(2) - 5, mode="reduce-overhead"),
    ]
    results = []
    for step, branch in enumerate([0, 0, 0, 1, 1, 1, 0, 1]):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.full((MIB,), float(step), device="cuda", requires_grad=True)
        kept, passed = trunk(x)
        last = branches[branch](passed)
        results.append((kept[-1].item(), passed[-1].item(), last[-1].item()))
        last.sum().backward()
        results.append(x.grad[-1].item())
    assert tree().debug_checkpointing_counter > 0
    return results
