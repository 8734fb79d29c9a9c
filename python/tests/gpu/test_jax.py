"""JAX on the pool. Each test has a process of its own, since JAX picks its allocator only once."""

import textwrap
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(find_spec("jax") is None, reason="needs JAX")

START = """
import streampool
streampool.install("jax", strict=True)
streampool.install()
import jax, jax.numpy as jnp
gpu = streampool.Device("cuda")
pool, (device, *_) = gpu.default_pool(), jax.devices("cuda")
GIB = 1 << 30
"""


@pytest.fixture
def with_jax(python):
    return lambda program, **options: python(START + textwrap.dedent(program), **options)


def test_it_takes_nothing_up_front_and_its_figures_are_true(with_jax):
    with_jax("""
        assert pool.stats().reserved < 64 << 20
        array = jnp.ones(GIB, "uint8").block_until_ready()
        assert GIB <= device.memory_stats()["bytes_in_use"] <= pool.stats().used < GIB + (64 << 20)
        del array
        assert device.memory_stats()["bytes_in_use"] <= pool.stats().used < 64 << 20
    """)


def test_running_out_is_resource_exhausted_and_loses_nothing(with_jax):
    program = """
        import pytest
        kept = jnp.ones(GIB // 4, "float32")
        with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
            jnp.ones((4, GIB), "uint8").block_until_ready()
        assert (kept + 1)[-1] == 2
    """
    with_jax(program, env={"STREAMPOOL": "limit=4GiB"})


def test_tags_and_sleep_cover_its_arrays(with_jax):
    with_jax("""
        with streampool.tag("weights"):
            weights = jnp.arange(GIB // 4, dtype="int32").block_until_ready()
        streampool.sleep("weights")
        assert pool.stats().asleep >= GIB and pool.stats().reserved < 64 << 20
        streampool.wake()
        assert weights[-1] == GIB // 4 - 1
    """)


def test_the_manuals_example_runs(python, examples):
    python(examples("jax-onnx.md")[0])


@pytest.mark.whole_device
@pytest.mark.skipif(not (find_spec("torch") and find_spec("cupy")), reason="needs both")
def test_three_libraries_take_turns_with_most_of_the_gpu(with_jax):
    with_jax("""
        import cupy, torch
        count = gpu.total_memory * 6 // 10 // GIB
        makers = [
            lambda: jnp.ones(GIB, "uint8").block_until_ready(),
            lambda: torch.ones(GIB, dtype=torch.uint8, device="cuda"),
            lambda: cupy.ones(GIB, "uint8"),
        ]
        for make in makers * 2:
            arrays = [make() for _ in range(count)]
            assert int(arrays[-1][-1]) == 1 and pool.stats().used >= count * GIB
            del arrays
    """)
