"""Graphs on PyTorch's own memory, whose calls must be right and need no staging."""

import ctypes
import os
import re

import torch
import torch.distributed as dist
from ranks import Rank
from torch_world import device, world

# 48 MiB of floats, which span several of an expandable segment's allocations.
COUNT = 12 << 20
ROUNDS, REPLAYS, CALLS = 2, 2, 2


def capture_and_replay(rank: Rank, salt: int, expandable: bool) -> None:
    """Use one tensor from outside the graph's pool, and two from inside."""
    pattern = (torch.arange(COUNT, device=device()) % 251).float()
    source, graph = torch.empty_like(pattern), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = source.clone()
        dist.all_reduce(total)
        part = source.new_empty(COUNT // rank.count)
        dist.reduce_scatter_tensor(part, source)
    for tensor in (source, total):
        found = [
            segment["is_expandable"]
            for segment in torch.cuda.memory_snapshot()
            if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]
        ]
        rank.check(found == [expandable], f"a tensor's segment is expandable: {found}")
    rank.meet()
    for step in range(salt, salt + REPLAYS):
        source.copy_(pattern + step + rank.index)
        graph.replay()
        expected = (pattern + step) * rank.count + sum(range(rank.count))
        rank.check(torch.equal(total, expected), f"all_reduce, step {step}")
        own = expected.chunk(rank.count)[rank.index]
        rank.check(torch.equal(part, own), f"reduce_scatter, step {step}")
    graph.reset()


def use_graphs(rank: Rank, expandable: bool) -> None:
    log = rank.next_file().with_suffix(f".{rank.index}.log")
    torch.cuda.empty_cache()
    torch.cuda.memory._set_allocator_settings(f"expandable_segments:{expandable}")
    with world(rank, NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,REG", NCCL_DEBUG_FILE=str(log)):
        for salt in range(0, ROUNDS * REPLAYS, REPLAYS):
            capture_and_replay(rank, salt, expandable)
            # The next round gets other memory, most likely at the same addresses.
            torch.cuda.empty_cache()
    torch.cuda.memory._set_allocator_settings("expandable_segments:False")

    # Only oxccl counts them, and only on one host are there any.
    text = log.read_text() if log.exists() else ""
    is_oxccl = hasattr(ctypes.CDLL(None), "rcclGetAlgoName")
    if is_oxccl and "NCCL_HOSTID" not in os.environ:
        counts = re.findall(r"(\d+) with no staging", text)
        rank.check(counts == [str(ROUNDS * REPLAYS * CALLS)], f"direct calls: {counts}\n{text}")


def graphs_need_no_staging(rank: Rank) -> None:
    use_graphs(rank, expandable=False)


def graphs_on_expandable_segments_need_no_staging(rank: Rank) -> None:
    use_graphs(rank, expandable=True)


SCENARIOS = (graphs_need_no_staging, graphs_on_expandable_segments_need_no_staging)
