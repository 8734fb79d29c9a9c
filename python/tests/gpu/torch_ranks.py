"""One rank of a job that knows nothing of streampool. It prints its allocator and its losses."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel


def fsdp(model):
    policy = ModuleWrapPolicy([torch.nn.Linear])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=0)


def fsdp2(model):
    mesh = dist.init_device_mesh("cuda", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def train(wrap):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    torch.manual_seed(dist.get_rank())
    for rows in (64, 900, 300, 2000):
        optimizer.zero_grad()
        loss = model(torch.randn(rows, 1024, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        yield loss.detach()


def register_a_pool():
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    pool = torch.cuda.MemPool()
    backend.register_mem_pool(pool)
    with torch.cuda.use_mem_pool(pool):
        ones = torch.ones(1 << 20, device="cuda")
    dist.all_reduce(ones)
    assert ones.sum() == ones.numel() * dist.get_world_size()
    backend.deregister_mem_pool(pool)


os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.use_deterministic_algorithms(True)
torch.cuda.set_device(0)
dist.init_process_group(sys.argv[1])
for wrap in (DistributedDataParallel, fsdp, fsdp2):
    losses = [loss.item() for loss in list(train(wrap))]
    name = torch.cuda.get_allocator_backend()
    os.write(1, f"{name} {wrap.__name__} {dist.get_rank()} {losses}\n".encode())
if sys.argv[1] == "nccl":
    register_a_pool()
dist.destroy_process_group()
