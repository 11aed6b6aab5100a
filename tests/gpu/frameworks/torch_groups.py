"""The life of PyTorch's process groups: making, splitting, shrinking, aborting and destroying."""

import time
from unittest import mock

import torch
import torch.distributed as dist
from ranks import Rank
from torch.distributed import distributed_c10d as c10d
from torch_transfers import pass_round_the_ring
from torch_world import LARGE, backend_of, exercise, expect, mine, stacked, world

NON_BLOCKING = {"TORCH_NCCL_USE_COMM_NONBLOCKING": "1"}


def expect_splits(rank: Rank, expected: int) -> None:
    found = backend_of().comm_split_count()
    rank.check(found == expected, f"PyTorch called ncclCommSplit {found} times, not {expected}")


def use_subgroups(rank: Rank) -> int:
    """Make overlapping groups, use them apart and at once, and return how many there were."""
    everyone = list(range(rank.count))
    memberships = [everyone, everyone[1:], everyone[::2]]
    groups = [(members, dist.new_group(members)) for members in memberships]
    joined = [(members, group) for members, group in groups if rank.index in members]
    for members, group in joined:
        exercise(rank, f"group {members}", members, group)

    joined.append((everyone, dist.group.WORLD))
    totals = [mine(rank, LARGE, salt=len(members)) for members, _ in joined]
    works = [
        dist.all_reduce(total, group=group, async_op=True)
        for total, (_, group) in zip(totals, joined, strict=True)
    ]
    for work, total, (members, _) in zip(works, totals, joined, strict=True):
        work.wait()
        expected = stacked(members, LARGE, salt=len(members)).sum(0)
        expect(rank, f"group {members}, beside the others", total, expected)

    dist.destroy_process_group(groups[0][1])
    exercise(rank, "the default group, after destroying another", everyone)
    return len(groups)


def new_group_by_init(rank: Rank) -> None:
    with world(rank, bound=False):
        use_subgroups(rank)
        expect_splits(rank, 0)


def new_group_by_split(rank: Rank) -> None:
    with world(rank):
        expect_splits(rank, use_subgroups(rank))


def split_group_twice(rank: Rank) -> None:
    everyone = list(range(rank.count))
    halves = [everyone[0::2], everyone[1::2]]
    with world(rank):
        child = dist.split_group(split_ranks=[everyone])
        grandchild = dist.split_group(child, halves)
        exercise(rank, "the child", everyone, child)
        dist.destroy_process_group(child)
        exercise(rank, "a group that outlived its parent", halves[rank.index % 2], grandchild)


def scalable_init(rank: Rank) -> None:
    # With more ranks than this, PyTorch calls ncclCommInitRankScalable.
    with world(rank, TORCH_NCCL_RANKS_PER_ROOT=str(rank.count // 2)):
        exercise(rank, "two roots", range(rank.count))


def non_blocking(rank: Rank) -> None:
    with world(rank, **NON_BLOCKING):
        expect_splits(rank, use_subgroups(rank))
        pass_round_the_ring(rank)


def destroy_unused_non_blocking_split(rank: Rank) -> None:
    """NCCL 2.25 crashed here, in ncclCommFinalize of the group that was never used."""
    with world(rank, **NON_BLOCKING):
        unused = dist.new_group()
        dist.barrier()
        expect_splits(rank, 1)
        for group in (None, unused):
            rank.check(backend_of(group).options.config.blocking == 0, "a group is blocking")
    with world(rank):
        exercise(rank, "a later group", range(rank.count))


def strand_all_reduce(rank: Rank, absent: int) -> None:
    """Leave the other ranks in an all-reduce that one never joins."""
    if rank.index != absent:
        work = dist.all_reduce(mine(rank, LARGE), async_op=True)
        time.sleep(0.2)
        rank.check(not work.is_completed(), f"an all-reduce ended without rank {absent}")
    rank.meet()


def shrink_without(rank: Rank, excluded: int, flags: int) -> None:
    survivors = [index for index in range(rank.count) if index != excluded]
    # PyTorch destroys the old group as well, and only logs it if that fails.
    with mock.patch.object(c10d.logger, "warning", wraps=c10d.logger.warning) as warning:
        group = dist.shrink_group([excluded], shrink_flags=flags)
    rank.check(not warning.called, f"shrink_group warned: {warning.call_args}")
    place = (group.rank(), group.size())
    rank.check(place == (survivors.index(rank.index), len(survivors)), f"rank and size: {place}")
    exercise(rank, f"without rank {excluded}", survivors, group)


def shrink_group(rank: Rank) -> None:
    # The first rank made the communicator's id, so its leaving is a case of its own.
    for excluded in (rank.count - 1, 0):
        with world(rank):
            exercise(rank, "before shrinking", range(rank.count))
            if rank.index != excluded:
                shrink_without(rank, excluded, c10d.SHRINK_DEFAULT)


def shrink_group_with_collective_pending(rank: Rank) -> None:
    absent = 1
    # The rest of what docs/pytorch.md asks for is set for the whole job.
    with world(rank, TORCH_NCCL_ENABLE_MONITORING="0", TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC="3"):
        exercise(rank, "before shrinking", range(rank.count))
        strand_all_reduce(rank, absent)
        if rank.index != absent:
            shrink_without(rank, absent, c10d.SHRINK_ABORT)
        rank.meet()
        if rank.index == absent:
            c10d._abort_process_group()


def abort_with_collective_pending(rank: Rank) -> None:
    absent = rank.count - 1
    with world(rank):
        exercise(rank, "a second group", range(rank.count), dist.new_group())
        exercise(rank, "before aborting", range(rank.count))
        strand_all_reduce(rank, absent)
        # The absent rank does nothing until the others' kernels have stopped without its help.
        if rank.index != absent:
            c10d._abort_process_group()
            torch.cuda.synchronize()
        rank.meet()
        if rank.index == absent:
            c10d._abort_process_group()
    with world(rank):
        exercise(rank, "a group made after the abort", range(rank.count))


SCENARIOS = (
    new_group_by_init,
    new_group_by_split,
    split_group_twice,
    scalable_init,
    non_blocking,
    destroy_unused_non_blocking_split,
    shrink_group,
    shrink_group_with_collective_pending,
    abort_with_collective_pending,
)
