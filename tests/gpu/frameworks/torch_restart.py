"""A worker for `torchrun --nproc-per-node 2 --max-restarts 1`, whose first attempt loses a rank.

The second attempt must train undisturbed for longer than PyTorch would let it live after a dump
signal. PyTorch must write its dumps in both attempts. Never run this under MPS.
"""

import argparse
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import report
from torch_dumps import holds_all_reduce, wait_until, write_dumps_to

HEARTBEAT_SECONDS = 4
# These only shorten PyTorch's waits.
TORCH_VARIABLES = {
    "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": str(HEARTBEAT_SECONDS),
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "400",
    "TORCH_NCCL_COORD_CHECK_MILSEC": "100",
}
# PyTorch looks for the signal only when no collective has ended for 0.1 s.
PAUSE_SECONDS = 0.4
STEPS = int((HEARTBEAT_SECONDS + 1.5) / PAUSE_SECONDS)
MOST_SECONDS = 40


def require(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(problem)


def train(weights: torch.Tensor, steps: int) -> None:
    """Halve the distance to the mean of the ranks' targets, which is 1, at each step."""
    for _ in range(steps):
        gradient = weights - 2 * dist.get_rank()
        dist.all_reduce(gradient)
        weights -= gradient / 4
        torch.cuda.synchronize()
        time.sleep(PAUSE_SECONDS)


def first_attempt(weights: torch.Tensor) -> None:
    # The agent's signal would otherwise race with PyTorch's handling of the failure.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    train(weights, 1)
    if dist.get_rank() == 1:
        # By then rank 0 is in its next collective.
        time.sleep(PAUSE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)
    train(weights, 1)


def second_attempt(weights: torch.Tensor, folder: Path) -> None:
    rank = dist.get_rank()
    require(holds_all_reduce(folder / "dump-0-0"), "the first attempt wrote no dump")
    train(weights, STEPS)
    require(weights.unique().tolist() == [1 - 0.5**STEPS], f"the weights are {weights}")
    dump = folder / f"dump-1-{rank}"
    require(not dump.exists(), "the first attempt's signal reached the second")
    dist.barrier()
    report(f"rank {rank} trained to the end")

    # This is what a rank does whose collective has failed.
    if rank == 0:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        store.set("exception_dump", bytes(4))
    wait_until(lambda: holds_all_reduce(dump), "the second attempt's dump")
    dist.destroy_process_group()
    report(f"rank {rank} dumped on a new signal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an empty folder for the dumps")
    parser.add_argument("--late", type=int, required=True, help="the rank that joins last")
    options = parser.parse_args()
    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # A worker has a session of its own, so it would outlive an agent that is killed.
    signal.alarm(MOST_SECONDS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ.update(TORCH_VARIABLES)
    write_dumps_to(options.folder / f"dump-{attempt}-")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    weights = torch.zeros(1000, device=device)

    other_is_joining = options.folder / f"joining-{attempt}"
    if rank == options.late:
        wait_until(other_is_joining.exists, "the other rank")
        time.sleep(0.5)
    other_is_joining.touch()
    dist.init_process_group("nccl", device_id=device)
    if attempt == 0:
        first_attempt(weights)
    else:
        second_attempt(weights, options.folder)


if __name__ == "__main__":
    main()
