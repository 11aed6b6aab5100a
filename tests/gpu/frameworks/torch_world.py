"""What the PyTorch scenarios share: a fresh process group, inputs, and expected results."""

import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from ranks import Rank, all_reduce_address
from torch._C._distributed_c10d import ErrorType

BACKEND = "nccl"
# Odd counts, from a single element to one that is split among blocks.
SMALL, MEDIUM, LARGE = 1, 1001, 300_007
COUNTS = (SMALL, MEDIUM, LARGE)


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def backend_of(group: dist.ProcessGroup | None = None) -> "dist.ProcessGroupNCCL":
    return (group or dist.group.WORLD)._get_backend(device())


def start(rank: Rank) -> int:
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
    return all_reduce_address(None)


def abort() -> None:
    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group()


@contextmanager
def world(
    rank: Rank, *, bound: bool = True, blocks: int | None = None, **variables: str
) -> Iterator[None]:
    """Provide a default group, with a budget of blocks and some environment variables set.

    One that is bound to a device connects at once and makes subgroups with ncclCommSplit. Otherwise
    each group makes its own communicator on first use.
    """
    options = None
    if blocks:
        options = dist.ProcessGroupNCCL.Options()
        options.config.max_ctas = blocks
    with mock.patch.dict(os.environ, variables):
        dist.init_process_group(
            BACKEND,
            store=dist.FileStore(str(rank.next_file())),
            rank=rank.index,
            world_size=rank.count,
            device_id=device() if bound else None,
            pg_options=options,
        )
        # After an exception the group is left to be aborted, since destroying it could hang.
        yield
        if dist.is_initialized():
            torch.cuda.synchronize()
            error = backend_of().get_error()
            if error != ErrorType.SUCCESS:
                rank.problems.append(f"PyTorch's watchdog saw {error}")
            dist.destroy_process_group()


def settle(rank: Rank) -> None:
    """Wait until every rank's GPU work is done."""
    torch.cuda.synchronize()
    rank.meet()


@functools.lru_cache(maxsize=32)
def draw(seed: int, count: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-2, 3, (count,), generator=generator, dtype=torch.int8)


def sample(
    owner: int, count: int, dtype: torch.dtype = torch.float32, salt: int = 0
) -> torch.Tensor:
    """Return a rank's input, on the CPU, so that any rank can work out any result alone.

    The values are so small that up to four of them reduce exactly in any type and order.
    """
    values = draw(salt * 64 + owner, count)
    return (values if dtype.is_signed else values.abs()).to(dtype, copy=True)


def mine(rank: Rank, count: int, dtype: torch.dtype = torch.float32, salt: int = 0) -> torch.Tensor:
    return sample(rank.index, count, dtype, salt).to(device())


def blank(count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return an output filled with a value that no result has."""
    return torch.full((count,), 96).to(dtype).to(device())


def stacked(
    owners: Iterable[int], count: int, dtype: torch.dtype = torch.float32, salt: int = 0
) -> torch.Tensor:
    """Return the inputs of several ranks, one a row."""
    return torch.stack([sample(owner, count, dtype, salt).float() for owner in owners])


def expect(rank: Rank, what: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    found, expected = found.cpu().float().flatten(), expected.float().flatten()
    if found.shape != expected.shape:
        rank.check(False, f"{what}: {len(found)} elements, not {len(expected)}")
        return
    wrong = (found != expected).nonzero().flatten()
    first = [f"[{at}] is {found[at]}, not {expected[at]}" for at in wrong[:2].tolist()]
    rank.check(not first, f"{what}: {len(wrong)} of {len(found)} wrong; {'; '.join(first)}")


def exercise(
    rank: Rank, what: str, members: Iterable[int], group: dist.ProcessGroup | None = None
) -> None:
    """Check that a group holds exactly these processes, in this order."""
    members = list(members)
    for count in (MEDIUM, LARGE):
        total, gathered = mine(rank, count), blank(count * len(members))
        dist.all_gather_into_tensor(gathered, total, group=group)
        dist.all_reduce(total, group=group)
        inputs = stacked(members, count)
        expect(rank, f"{what}: all_gather of {count}", gathered, inputs)
        expect(rank, f"{what}: all_reduce of {count}", total, inputs.sum(0))
