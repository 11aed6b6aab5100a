"""Kill one of three ranks, and let the others go on as docs/pytorch.md says. Never under MPS."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import SHRINK_ABORT
from torch_dumps import holds_all_reduce, wait_until, write_dumps_to

RANKS, KILLED = 3, 2
SECONDS_TO_END = 30
RECIPE = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "3",
}


def expect_sum_over(count: int, device: torch.device) -> None:
    values = torch.ones(1000, device=device)
    dist.all_reduce(values)
    if values.cpu().unique().tolist() != [count]:
        sys.exit(f"the sum over {count} ranks is {values}")


def run_rank(rank: int, folder: Path, barrier: Barrier) -> None:
    os.environ.update(RECIPE)
    write_dumps_to(folder / "dump")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "store"))
    dist.init_process_group("nccl", store=store, rank=rank, world_size=RANKS, device_id=device)
    expect_sum_over(RANKS, device)
    barrier.wait()
    if rank == KILLED:
        # By then the others are in their next collective.
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    work = dist.all_reduce(torch.ones(1000, device=device), async_op=True)
    wait_until(work.is_completed, "the all-reduce to fail")
    # The hardest case: PyTorch's threads have begun their own handling of the failure.
    wait_until(lambda: holds_all_reduce(folder / f"dump{rank}"), "PyTorch's dump")
    dist.shrink_group([KILLED], shrink_flags=SHRINK_ABORT)
    expect_sum_over(RANKS - 1, device)
    dist.destroy_process_group()


def main() -> None:
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        shared = (Path(folder), context.Barrier(RANKS))
        ranks = [context.Process(target=run_rank, args=(rank, *shared)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + SECONDS_TO_END
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
        statuses = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
            process.join()
    if statuses != [0, 0, -signal.SIGKILL]:
        sys.exit(f"the ranks' exit statuses are {statuses}, where None is a hang")


if __name__ == "__main__":
    main()
