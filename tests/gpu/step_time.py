"""Time the steps of a job that mostly communicates, under DDP and then under FSDP2.

    LD_PRELOAD=build/lib/libnccl.so.2 python3 -m torch.distributed.run \\
        --standalone --local-addr 127.0.0.1 --nproc-per-node 4 tests/gpu/step_time.py

Ranks that share a GPU need MPS, and NCCL then needs NCCL_MULTI_RANK_GPU_ENABLE=1. Both jobs train
the same model on the same data, so their losses should agree, whichever library carries them.
"""

import argparse
import ctypes
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

LAYERS = 8
SAMPLES_PER_RANK = 16
WARM_UP_STEPS, TIMED_STEPS = 5, 20


def collective_library() -> str:
    """Return the file to which PyTorch's calls of ncclAllReduce resolve."""
    # The loader looks in the global scope, where preloads are, and then in PyTorch's dependencies.
    for scope in (None, torch._C.__file__):
        if function := getattr(ctypes.CDLL(scope), "ncclAllReduce", None):
            address = ctypes.cast(function, ctypes.c_void_p).value or 0
            for mapping in Path("/proc/self/maps").read_text().splitlines():
                start, end = (int(bound, 16) for bound in mapping.split()[0].split("-"))
                if start <= address < end:
                    return mapping.split(maxsplit=5)[-1]
    return "a copy linked into PyTorch"


def make_model(width: int, device: torch.device) -> nn.Sequential:
    torch.manual_seed(0)
    layers = [nn.Linear(width, width, device=device) for _ in range(LAYERS)]
    for layer in layers:
        # With the default weights the signal fades, and the loss would hardly depend on gradients.
        nn.init.xavier_uniform_(layer.weight)
    return nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers))


def with_ddp(model: nn.Sequential, device: torch.device) -> nn.Module:
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def with_fsdp2(model: nn.Sequential, device: torch.device) -> nn.Module:
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type, mesh_dim_names=("shards",))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model: nn.Module, batch: torch.Tensor) -> tuple[float, float]:
    """Return this rank's median step in milliseconds, and the last loss over all ranks."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, foreach=False)
    target, seconds = batch.flip(-1).tanh(), []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), target)
        loss.backward()
        optimizer.step()
        if batch.is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    total = loss.detach().clone()
    dist.all_reduce(total)
    return statistics.median(seconds[WARM_UP_STEPS:]) * 1e3, total.item() / dist.get_world_size()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--width", type=int, default=8192, help="8192 gives 537 million parameters")
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, over gloo")
    options = parser.parse_args()
    if options.cpu:
        device, backend, carrier = torch.device("cpu"), "gloo", "gloo"
    else:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        backend, carrier = "nccl", collective_library()
    dist.init_process_group(backend)
    rank = dist.get_rank()

    torch.manual_seed(1 + rank)
    batch = torch.randn(SAMPLES_PER_RANK, options.width).to(device)
    for name, parallelize in (("DDP", with_ddp), ("FSDP2", with_fsdp2)):
        step_ms, loss = train(parallelize(make_model(options.width, device), device), batch)
        if rank == 0:
            print(f"{name}: {step_ms:.2f} ms a step, loss {loss:.6f}, by {carrier}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
