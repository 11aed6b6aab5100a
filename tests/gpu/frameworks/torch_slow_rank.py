"""Train with DDP on four ranks, evenly and then with one that computes 30% longer.

`oxccl status` must name nobody at first, and then that rank alone. The argument is the command.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANKS, SLOW = 4, 2
STEPS = 100
# About 12 ms. Unlike a matrix product, this takes as long however many ranks share the GPU by MPS.
CYCLES = 20_000_000
SECONDS_A_PHASE = 25
# For the last verdict to reach every process.
SETTLE_SECONDS = 1


def run_rank(rank: int, folder: Path, barrier: Barrier) -> None:
    os.environ["OXCCL_SLOW_WARNING"] = "1"
    os.dup2(os.open(folder / f"log{rank}", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    torch.set_num_threads(1)
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "store"))
    dist.init_process_group("nccl", store=store, rank=rank, world_size=RANKS, device_id=device)
    model = DistributedDataParallel(torch.nn.Linear(256, 256).to(device))
    batch = torch.ones(8, 256, device=device)
    for slowness in (1.0, 1.3 if rank == SLOW else 1.0):
        for _ in range(STEPS):
            torch.cuda._sleep(int(CYCLES * slowness))
            model(batch).sum().backward()
            model.zero_grad()
        torch.cuda.synchronize()
        # The parent looks between these two.
        barrier.wait(SECONDS_A_PHASE)
        barrier.wait(SECONDS_A_PHASE)
    dist.destroy_process_group()


def ask(command: str, pid: int, *arguments: str) -> str:
    line = [command, *arguments, f"--pid={pid}"]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True, timeout=15).stdout


def watch(command: str, pids: list[int], barrier: Barrier) -> None:
    for phase, expected in enumerate([[], [(SLOW, pids[SLOW])]], start=1):
        barrier.wait(SECONDS_A_PHASE)
        time.sleep(SETTLE_SECONDS)
        text = ask(command, pids[0], "status")
        print(text)
        report = json.loads(ask(command, pids[0], "status", "--json"))
        named = [(slow["who"]["job_rank"], slow["who"]["pid"]) for slow in report["slow"]]
        if named != expected or text.count("\nSlow ") != len(expected):
            sys.exit(f"oxccl status names {named}, and not {expected}")
        counters = report["communicators"][0]["counters"]["0"]
        print(json.dumps(counters))
        calls = {counter["kind"]: counter for counter in counters["calls"]}["allreduce"]
        if calls["calls"] < phase * STEPS or calls["time_ns"] == 0:
            sys.exit(f"after {phase * STEPS} steps the all-reduces add up to {calls}")
        if expected:
            events = json.loads(ask(command, pids[0], "trace"))["traceEvents"]
            waits = sum(event["name"] == f"wait for job rank {SLOW}" for event in events)
            if waits < STEPS * (RANKS - 1) * 0.8:
                sys.exit(f"the trace marks only {waits} waits for the slow rank")
        barrier.wait(SECONDS_A_PHASE)


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else "oxccl"
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        barrier = context.Barrier(RANKS + 1)
        shared = (Path(folder), barrier)
        ranks = [context.Process(target=run_rank, args=(rank, *shared)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        try:
            watch(command, [process.pid or 0 for process in ranks], barrier)
        finally:
            # Ranks that wait here end by themselves, with no kernel running.
            if sys.exc_info()[0]:
                barrier.abort()
            for process in ranks:
                process.join(5)
                process.kill()
            log = "".join(path.read_text() for path in sorted(Path(folder).glob("log*")))
            print(log, file=sys.stderr)
    if any(process.exitcode != 0 for process in ranks):
        sys.exit(f"the ranks' exit statuses are {[process.exitcode for process in ranks]}")
    if log.count("Slow ") != 1 or f"Slow rank: job rank {SLOW}," not in log:
        sys.exit("the job's log must name the slow rank once, and nothing else")


if __name__ == "__main__":
    main()
