"""Several libraries on one pool, each test in a process of its own."""

from importlib.util import find_spec

import pytest

RUN = ["-m", "streampool", "run"]


def needs(*packages):
    missing = [package for package in packages if find_spec(package) is None]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


@needs("cupy", "numba", "rmm")
def test_the_manuals_examples_run(python, examples):
    python("\n".join(examples("cupy-numba-rmm.md")))


@pytest.mark.whole_device
@needs("torch", "cupy")
def test_pytorch_and_cupy_take_turns_with_most_of_the_gpu(python):
    python("""
        import streampool, cupy, torch
        streampool.install()
        pool = streampool.Device("cuda").default_pool()
        size = int(0.6 * pool.device.total_memory)

        for turn, pieces in enumerate([1, 1, 300, 7]):
            with torch.cuda.stream(torch.cuda.Stream() if turn % 2 else None):
                tensors = [
                    torch.full((size // pieces,), turn, dtype=torch.uint8, device="cuda")
                    for _ in range(pieces)
                ]
                ends = torch.stack([tensor[-1] for tensor in tensors])
                del tensors
            with cupy.cuda.Stream(non_blocking=True) if turn > 1 else cupy.cuda.Stream.null:
                array = cupy.empty(size, "u1")
                array.data.memset_async(100 + turn, size)
                assert (array[:: 1 << 20] == 100 + turn).all()
                del array
            torch.cuda.synchronize()
            assert (ends == turn).all()
        print(pool.stats())
        assert size <= pool.stats().peak_used < 1.01 * size
    """)


@needs("torch", "cupy")
def test_pytorchs_graph_keeps_cupys_temporaries(python):
    python("""
        import streampool, cupy, torch
        streampool.install()
        pool = streampool.Device("cuda").default_pool()
        x, y = torch.ones(2, 1 << 24, device="cuda")
        source, result = cupy.asarray(x), cupy.asarray(y)

        def step():
            with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
                cupy.multiply(source + 1, 3, out=result)

        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        torch.cuda.synchronize()
        canaries = [torch.full_like(x, 9) for _ in range(4)]
        x.fill_(2)
        graph.replay()
        assert all((canary == 9).all() for canary in canaries)
        assert (y == 9).all()
        assert pool.stats().graph_owned >= x.nbytes
        del graph
        torch.cuda.empty_cache()
        assert pool.stats().graph_owned == 0
    """)


@needs("torch", "cupy", "numba", "rmm")
def test_arrays_stay_valid_in_other_libraries_and_the_exit_is_quiet(python):
    done = python(
        """
        import os, streampool
        streampool.install()
        import cupy, numba.cuda, numpy, rmm, torch
        gpu = streampool.Device("cuda")
        pool, values = gpu.default_pool(), numpy.arange(256, dtype="u1")

        def ours():
            buffer = pool.alloc(gpu.create_queue(), 256)
            buffer.write(values)
            return buffer

        makers = [
            lambda: cupy.asarray(values),
            lambda: torch.from_numpy(values).cuda(),
            lambda: numba.cuda.to_device(values),
            lambda: rmm.DeviceBuffer.to_device(values),
            ours,
        ]
        takers = [cupy.asarray, numba.cuda.as_cuda_array]
        takers.append(lambda array: torch.as_tensor(array, device="cuda"))
        held = [take(make()) for make in makers for take in takers]
        for make in makers[:2] + [ours]:
            held += [cupy.from_dlpack(make()), torch.from_dlpack(make())]
        assert pool.stats().used >= 256 * len(held)

        gpu.synchronize()
        pool.trim()
        noise = [cupy.zeros(256, "u1") for _ in range(1000)]
        noise += [torch.zeros(256, dtype=torch.uint8, device="cuda") for _ in range(1000)]
        assert all((cupy.asarray(array).get() == values).all() for array in held)

        own = [makers[0](), makers[2](), makers[3](), ours()]
        if os.fork() == 0:
            own.clear()
            os._exit(0)
        assert os.wait()[1] == 0
        assert all((cupy.asarray(array).get() == values).all() for array in own)
    """,
        env={"PYTHONWARNINGS": "ignore::DeprecationWarning"},
    )
    assert done.stderr == ""


@needs("torch", "cupy")
def test_run_reaches_torchruns_workers(python, tmp_path):
    (tmp_path / "worker.py").write_text("""if True:
        import cupy, sys, torch
        kept = torch.ones(1 << 20, device="cuda"), cupy.empty(1 << 20, "f4")
        used = sys.modules["streampool"].Device("cuda").default_pool().stats().used
        sys.stdout.write(f"{used >> 20}\\n")
    """)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port", "29617"]
    assert python([*RUN, *torchrun, "worker.py"]).stdout.split() == ["8", "8"]


@pytest.mark.parametrize(
    "first_use",
    [
        pytest.param("import cupy; cupy.empty(1)", marks=needs("cupy")),
        pytest.param("import numba.cuda; numba.cuda.device_array(1)", marks=needs("numba")),
    ],
)
def test_installing_after_the_first_array_is_too_late(python, first_use):
    done = python(f"import streampool; {first_use}; streampool.install()", status=1)
    assert "streampool.TooLateError" in done.stderr


@pytest.mark.parametrize("first_line", ["", "import streampool; streampool.install()"])
def test_a_capture_through_the_driver_is_left_alone_and_keeps_its_temporaries(python, first_line):
    pytest.importorskip("torch")
    pytest.importorskip("cuda.bindings")
    program = f"""
        {first_line}
        import torch
        from cuda.bindings import driver

        def call(result):
            assert result[0] == 0, result[0]
            return result[-1]

        origin, other = torch.cuda.Stream(), torch.cuda.Stream()
        source, result = torch.ones(2, 16 << 20, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(origin):
            torch.add(source * 2, 1, out=result)
            relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            call(driver.cuStreamBeginCapture(origin.cuda_stream, relaxed))
            torch.add(source * 2, 1, out=result)
            with torch.cuda.stream(other):
                torch.empty(64 << 20, device="cuda")
            graph = call(driver.cuStreamEndCapture(origin.cuda_stream))
        torch.cuda.synchronize()
        bystanders = [torch.full_like(source, 7) for _ in range(8)]
        torch.cuda.synchronize()
        call(driver.cuGraphLaunch(call(driver.cuGraphInstantiate(graph, 0)), origin.cuda_stream))
        torch.cuda.synchronize()
        assert all((bystander == 7).all() for bystander in bystanders)
    """
    python(program)
