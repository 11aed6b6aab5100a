"""Check unmodified PyTorch on the library that LD_PRELOAD names."""

import os

import ranks
import torch
import torch._dynamo  # Optimizers need it. It takes seconds, better spent once before forking.
import torch.distributed as dist
import torch_collectives
import torch_graph_buffers
import torch_graphs
import torch_groups
import torch_pools
import torch_training
import torch_transfers
from torch_world import device

PARTS = (
    torch_collectives,
    torch_transfers,
    torch_training,
    torch_graphs,
    torch_graph_buffers,
    torch_pools,
    torch_groups,
)


def start(rank: ranks.Rank) -> int:
    # On an error PyTorch's watchdog would sleep for a minute and then end the process with its
    # kernels still running. `world` asks it what it saw instead.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "25"
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")  # No TF32.
    torch.cuda.set_device(rank.index % torch.cuda.device_count())
    # Loads the matrix library now, outside any scenario's time limit.
    square = torch.ones(8, 8, device=device())
    (square @ square).cpu()
    return ranks.all_reduce_address(None)


def abort() -> None:
    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group()


if __name__ == "__main__":
    scenarios = [scenario for part in PARTS for scenario in part.SCENARIOS]
    # PyTorch 2.11 crashes in split_group unless the default group is the process's first
    # (pytorch/pytorch#192109), whatever the library.
    fresh = ("tensor_parallel_within_fsdp2", "split_group_twice")
    ranks.main(ranks.Job(scenarios, start, abort, start_method="fork", need_fresh_ranks=fresh))
