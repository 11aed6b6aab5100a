"""Break a PyTorch job of two ranks, and check that the library in LD_PRELOAD names the culprit.

Rank 1 goes wrong. Rank 0 must then end by itself, with an error and with the diagnosis on stderr.
Never run this under MPS, whose server may not survive a client that dies in a kernel.
"""

import argparse
import multiprocessing
import os
import re
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from torch_dumps import write_dumps_to

SECONDS_TO_END = 30
# PyTorch's own handling stays as it is, but for the minute that it would wait before it exits.
TORCH_VARIABLES = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "25"}


@dataclass
class Fault:
    # What rank 1 does in place of an all-reduce.
    commit: Callable[[], None]
    # Patterns that rank 0's stderr must match, from the library's first warning on.
    diagnosis: tuple[str, ...]
    variables: dict[str, str] = field(default_factory=dict)


FAULTS = {
    "killed": Fault(
        lambda: os.kill(os.getpid(), signal.SIGKILL),
        (r"rank 1 \((job rank 1, )?pid \d+ on \S+\) died",),
    ),
    "skips_a_collective": Fault(
        lambda: None,
        (
            "mismatched calls",
            r"rank 0( \([^)]*\))? made allreduce",
            r"rank 1( \([^)]*\))? made allgather",
        ),
    ),
    "never_calls": Fault(
        lambda: time.sleep(2 * SECONDS_TO_END),
        ("has stalled for", r"rank 1 \([^)]*\), which never made the call", "timed out after"),
        {"OXCCL_STALL_WARNING": "3", "OXCCL_TIMEOUT": "6"},
    ),
}


def run_rank(rank: int, fault: Fault, folder: Path) -> None:
    os.dup2(os.open(folder / f"stderr{rank}", os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ.update(TORCH_VARIABLES | fault.variables)
    write_dumps_to(folder / "dump")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "store"))
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2, device_id=device)
    values, gathered = torch.ones(1000, device=device), torch.ones(2000, device=device)
    for step in range(2):
        if rank == 1 and step == 1:
            fault.commit()
        else:
            dist.all_reduce(values)
        dist.all_gather_into_tensor(gathered, values)
        torch.cuda.synchronize()
        print(f"rank {rank} finished step {step}", file=sys.stderr, flush=True)


def problems_with(fault: Fault) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        folder, context = Path(name), multiprocessing.get_context("fork")
        logs = [folder / f"stderr{rank}" for rank in range(2)]
        ranks = [context.Process(target=run_rank, args=(rank, fault, folder)) for rank in range(2)]
        for log, process in zip(logs, ranks, strict=True):
            log.touch()
            process.start()
        ranks[0].join(SECONDS_TO_END)
        status = ranks[0].exitcode
        for process in ranks:
            process.kill()
            process.join()
        said = [log.read_text(errors="replace") for log in logs]
    for rank, text in enumerate(said):
        print(f"---- rank {rank} ----\n{text}", flush=True)

    found = re.search(r"NCCL WARN .*", said[0], re.DOTALL)
    demands = {
        "rank 0 failed before the fault": "finished step 0" in said[0],
        "rank 0 went on with partial data": "finished step 1" not in said[0],
        f"rank 0 still ran after {SECONDS_TO_END} s": status is not None,
        "rank 0 exited with success": status != 0,
        "the library gave no warning": found is not None,
    }
    for pattern in fault.diagnosis if found else ():
        demands[f"the diagnosis lacks {pattern!r}"] = bool(re.search(pattern, found[0]))
    return [problem for problem, is_met in demands.items() if not is_met]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fault", choices=FAULTS)
    problems = problems_with(FAULTS[parser.parse_args().fault])
    sys.exit("; ".join(problems) or None)


if __name__ == "__main__":
    main()
