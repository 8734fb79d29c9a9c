"""A forecast from a snapshot of PyTorch's own allocator, against the same job on streampool."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

JOB = """
import sys
allocator, name = sys.argv[1:]
if allocator == "streampool":
    import streampool
    streampool.install(strict=True)
import torch, torch_worker, torch_workloads

assert torch_worker.start()[2] == allocator
if allocator == "native":
    torch.cuda.memory._record_memory_history(context="alloc", stacks="python")
torch_workloads.WORKLOADS["BERT serving"] = lambda: torch_workloads.bert_serving(one_stream=True)
torch_worker.load(name)
for seed in range(3):
    torch_worker.run(seed)
if allocator == "native":
    torch.cuda.memory._dump_snapshot("snapshot.pickle")
print(torch.cuda.max_memory_reserved())
"""


@pytest.mark.parametrize(
    "name", ["GPT-2 training", "Llama generation", "ResNet-50 training", "BERT serving"]
)
def test_the_forecast_is_within_five_percent(python, name):
    for module in ("torch", "torchvision", "transformers"):
        if find_spec(module) is None:
            pytest.skip(f"needs {module}")
    path = os.pathsep.join(filter(None, [str(BENCHMARKS), os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}

    def held(allocator, **more):
        return int(python(["-c", JOB, allocator, name], env=env | more).stdout.split()[-1])

    native = held("native")
    result = json.loads(python(["-m", "streampool", "replay", "snapshot.pickle", "--json"]).stdout)
    assert (result["streams"], result["warnings"]) == (1, [])
    assert result["pytorch"]["peak_reserved_bytes"] == native
    forecast, real = result["peak_reserved_bytes"], held("streampool")
    print(f"{name}: PyTorch {native}, forecast {forecast}, streampool {real}")
    assert forecast == pytest.approx(real, rel=0.05)

    limit = int(result["smallest_limit_bytes"] * 1.05)
    assert held("streampool", STREAMPOOL=f"limit={limit}") <= limit
