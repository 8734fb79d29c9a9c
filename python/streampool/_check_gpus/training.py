"""One rank of a short training run, whose losses must not depend on the allocator."""

import os
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from . import report

_WIDTH = 512


def parallel_model(method: str, device: torch.device) -> torch.nn.Module:
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(_WIDTH, 8, dropout=0.0) for _ in range(4)]
    model = torch.nn.Sequential(*layers).to(device)
    if method == "ddp":
        return DistributedDataParallel(model, bucket_cap_mb=4)
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


def losses(model: torch.nn.Module, device: torch.device) -> Iterator[torch.Tensor]:
    """Nothing here waits for the GPU, so that memory is reused while collectives are running."""
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    for length in (16, 200, 40, 256, 8, 120):
        inputs, targets = torch.randn(2, length, 4, _WIDTH, device=device)
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


def main(method: str) -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    found = torch.stack(list(losses(parallel_model(method, device), device)))
    assert found.isfinite().all(), found
    report(f"rank {dist.get_rank()} had losses {found.tolist()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
