"""Check PyTorch's symmetric memory, on its NCCL back end and the library that LD_PRELOAD names."""

from contextlib import ExitStack

import ranks
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
import torch_world
from ranks import Rank
from torch_world import blank, device, exercise, expect, mine, sample, settle, stacked, world

COUNTS = (1024, 1 << 20)
operators = torch.ops.symm_mem

# PyTorch keeps windows and device communicators until the process ends, under their group's name.
# So the scenarios share one group.
the_world = ExitStack()
# A tensor that reused another's memory would get its signal pad too, with the signals in it.
kept: list[torch.Tensor] = []


def start(rank: Rank) -> int:
    address = torch_world.start(rank)
    symm_mem.set_backend("NCCL")
    the_world.enter_context(world(rank))
    exercise(rank, "before any window", range(rank.count))
    return address


def symmetric(rank: Rank, count: int) -> torch.Tensor:
    """Return this rank's input, in memory that all ranks have mapped and filled."""
    kept.append(symm_mem.empty(count, device=device()).copy_(mine(rank, count)))
    symm_mem.rendezvous(kept[-1], dist.group.WORLD)
    settle(rank)
    return kept[-1]


def peers_buffers(rank: Rank) -> None:
    rank.check(symm_mem.get_backend(device()) == "NCCL", "the back end is not NCCL")
    for count in COUNTS:
        own = symmetric(rank, count)
        handle = symm_mem.rendezvous(own, dist.group.WORLD)
        buffers = [handle.get_buffer(peer, (count,), own.dtype) for peer in range(rank.count)]
        expect(rank, f"reading {count}", torch.stack(buffers), stacked(range(rank.count), count))
        settle(rank)
        buffers[rank.index - 1].copy_(mine(rank, count, salt=1))
        settle(rank)
        expect(rank, f"writing {count}", own, sample((rank.index + 1) % rank.count, count, salt=1))


def put_and_get(rank: Rank) -> None:
    partner, is_odd = rank.index ^ 1, rank.index % 2
    for count in COUNTS:
        pushed, pulled = symmetric(rank, count), symmetric(rank, count)
        if is_odd:
            operators.nccl_put(pushed, partner)
            operators.nccl_get(pulled, partner)
        settle(rank)
        expect(rank, f"put of {count}", pushed, sample(rank.index | 1, count))
        expect(rank, f"get of {count}", pulled, sample(rank.index & ~1, count))


def put_with_signal(rank: Rank) -> None:
    for count in COUNTS:
        own = symmetric(rank, count)
        if rank.index % 2:
            operators.nccl_put_with_signal(own, 5, rank.index - 1)
        else:
            operators.nccl_wait_for_signal(own, 5)
        expect(rank, f"put of {count}", own, sample(rank.index | 1, count))


def one_shot_all_reduce(rank: Rank) -> None:
    for count in COUNTS:
        own, expected = symmetric(rank, count), stacked(range(rank.count), count).sum(0)
        for run in range(3):
            total = operators.one_shot_all_reduce(own, "sum", dist.group.WORLD.group_name)
            expect(rank, f"run {run} on {count}", total, expected)


def collectives(rank: Rank) -> None:
    for count in COUNTS:
        own, inputs = symmetric(rank, count), stacked(range(rank.count), count)
        gathered = symmetric(rank, count * rank.count).copy_(blank(count * rank.count))
        dist.all_gather_into_tensor(gathered, own)
        expect(rank, f"all_gather of {count}", gathered, inputs)
        dist.all_reduce(own)
        expect(rank, f"all_reduce of {count}", own, inputs.sum(0))


def destroyed_before_its_windows(rank: Rank) -> None:
    """At exit, PyTorch then destroys the device communicator of a communicator that is gone."""
    own = symmetric(rank, COUNTS[0])
    the_world.close()
    expect(rank, "a tensor that outlives its group", own, sample(rank.index, COUNTS[0]))


SCENARIOS = (
    peers_buffers,
    put_and_get,
    put_with_signal,
    one_shot_all_reduce,
    collectives,
    destroyed_before_its_windows,
)

if __name__ == "__main__":
    ranks.main(ranks.Job(SCENARIOS, start, torch_world.abort))
