"""Check unmodified PyTorch on the library that LD_PRELOAD names."""

import ranks
import torch._dynamo  # noqa: F401  # Optimizers need it. Its seconds are best spent before forking.
import torch_collectives
import torch_graph_buffers
import torch_graphs
import torch_groups
import torch_pools
import torch_training
import torch_transfers
from torch_world import abort, start

PARTS = (
    torch_collectives,
    torch_transfers,
    torch_training,
    torch_graphs,
    torch_graph_buffers,
    torch_pools,
    torch_groups,
)


if __name__ == "__main__":
    scenarios = [scenario for part in PARTS for scenario in part.SCENARIOS]
    # PyTorch 2.11 crashes in split_group unless the default group is the process's first
    # (pytorch/pytorch#192109), whatever the library.
    fresh = ("tensor_parallel_within_fsdp2", "split_group_twice")
    ranks.main(ranks.Job(scenarios, start, abort, start_method="fork", need_fresh_ranks=fresh))
