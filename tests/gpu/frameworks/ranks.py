"""Run a framework's scenarios on ranks that are processes, and print one line for each.

A job is a set of scenarios: functions that every rank calls with its `Rank`. One set of ranks runs
them all, since starting a framework takes seconds. An exception, a crash or a hang ends that set,
and a fresh one takes the next scenario.
"""

import argparse
import ctypes
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.synchronize import Barrier
from pathlib import Path

# With these counts the scenarios' sums and averages are exact in every type.
RANK_COUNTS = (2, 4)
START_SECONDS = 40
# How long the other ranks get to report after one has raised or died.
STRAGGLER_SECONDS = 1
# How long a rank that gives up gets to stop its kernels.
ABORT_SECONDS = 4
MOST_PROBLEMS_SHOWN = 4
# A library that hangs this often would spend the limit on every other scenario too.
MOST_HANGS = 3


@dataclass
class Rank:
    """One process of a job. Nothing here goes through the library under test."""

    index: int
    count: int
    folder: Path
    barrier: Barrier
    hosts: int
    files: int = 0
    checks: int = 0
    problems: list[str] = field(default_factory=list)

    def check(self, holds: bool, problem: str) -> None:
        """Record a failure and carry on: raising would leave the peers waiting."""
        self.checks += 1
        if not holds:
            self.problems.append(problem)

    def meet(self) -> None:
        self.barrier.wait()

    def next_file(self) -> Path:
        """Return a new path, the same on every rank."""
        self.files += 1
        return self.folder / str(self.files)

    def share(self, make: Callable[[], bytes]) -> bytes:
        """Return, on every rank, what `make` gives on the first."""
        path = self.next_file()
        if self.index == 0:
            path.write_bytes(make())
        self.meet()
        return path.read_bytes()


Scenario = Callable[[Rank], None]


@dataclass
class Job:
    scenarios: Iterable[Scenario]
    # Prepares a rank, and returns the address to which the framework's ncclAllReduce resolves.
    start: Callable[[Rank], int]
    # Stops a rank's kernels, from another thread. One left spinning can wedge the MPS server.
    abort: Callable[[], None] | None = None
    # "fork" imports the framework only once, but suits only one whose import leaves the GPU alone.
    start_method: str = "spawn"
    # Names of the scenarios that must be the first in their processes.
    need_fresh_ranks: tuple[str, ...] = ()
    # How many hosts the library is to take the ranks for.
    hosts: int = 1


def report(text: str) -> None:
    """Print with one write, so that the ranks' lines do not mix."""
    print(f"{text}\n", end="", flush=True)


def all_reduce_address(library: str | None) -> int:
    """Look ncclAllReduce up from a library, or with None in the global scope."""
    return ctypes.cast(ctypes.CDLL(library).ncclAllReduce, ctypes.c_void_p).value


def file_mapped_at(address: int) -> Path:
    for mapping in Path("/proc/self/maps").read_text().splitlines():
        fields = mapping.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in fields[0].split("-"))
        if start <= address < end:
            return Path(fields[-1])
    raise LookupError(f"nothing is mapped at {address:#x}")


# ---- In a rank ----


def start_rank(job: Job, rank: Rank) -> None:
    if job.hosts > 1:
        os.environ["NCCL_HOSTID"] = f"host{rank.index * job.hosts // rank.count}"
    carrier = file_mapped_at(job.start(rank))
    preloads = os.environ["LD_PRELOAD"].replace(":", " ").split()
    if carrier not in [Path(preload).resolve() for preload in preloads]:
        raise RuntimeError(f"the framework calls {carrier}, which is not the preloaded library")
    rank.checks += 1
    report(f"rank {rank.index} of {rank.count}: collectives carried by {carrier}")


def give_up_at(deadline: ctypes.c_double, job: Job, rank: Rank, busy: threading.Event) -> None:
    # A little after the parent, which would otherwise take a hang for a death.
    while time.monotonic() < deadline.value + 0.2:
        time.sleep(0.05)
    faulthandler.dump_traceback_later(ABORT_SECONDS, exit=True)
    try:
        if busy.is_set():
            stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident])
            report(f"rank {rank.index} gives up in:\n{''.join(stack[-6:]).rstrip()}")
        if job.abort:
            job.abort()
    finally:
        os._exit(1)


def serve(job: Job, rank: Rank, parent: Connection, deadline: ctypes.c_double) -> None:
    """Run each scenario that the parent sends, and answer (problems, whether it raised)."""
    faulthandler.enable()
    busy = threading.Event()
    threading.Thread(target=give_up_at, args=(deadline, job, rank, busy), daemon=True).start()
    steps = {scenario.__name__: scenario for scenario in job.scenarios}
    steps["start"] = lambda rank: start_rank(job, rank)
    while name := parent.recv():
        # Unlike the thread above, this fires even if the stuck call holds the interpreter's lock.
        seconds = deadline.value - time.monotonic() + ABORT_SECONDS
        faulthandler.dump_traceback_later(max(seconds, 1), exit=True)
        rank.checks, rank.problems, raised = 0, [], False
        busy.set()
        try:
            steps[name](rank)
            rank.check(rank.checks > 0, "the scenario checked nothing")
        except Exception:
            rank.problems.insert(0, traceback.format_exc().rstrip())
            raised = True
        busy.clear()
        parent.send((rank.problems, raised))
    faulthandler.cancel_dump_traceback_later()


# ---- In the parent ----


class RankGroup:
    """A set of ranks. They watch one shared deadline, and exit by themselves once it passes."""

    def __init__(self, job: Job, count: int, folder: Path) -> None:
        context = multiprocessing.get_context(job.start_method)
        self.barrier = context.Barrier(count)
        self.deadline = context.RawValue(ctypes.c_double, time.monotonic() + START_SECONDS)
        self.usable, self.hung = True, False
        self.pipes, self.processes = [], []
        for index in range(count):
            ours, theirs = context.Pipe()
            rank = Rank(index, count, folder, self.barrier, job.hosts)
            process = context.Process(target=serve, args=(job, rank, theirs, self.deadline))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, name: str, seconds: float) -> list[str]:
        """Run one scenario on every rank, and return what went wrong."""
        self.deadline.value = time.monotonic() + seconds
        self.send(name)
        problems, waiting = [], list(self.pipes)
        while waiting and (ready := wait(waiting, self.deadline.value - time.monotonic())):
            for pipe in ready:
                waiting.remove(pipe)
                problems += self.receive(self.pipes.index(pipe))
        if waiting:
            self.hung, self.usable = self.usable, False
            ranks = [self.pipes.index(pipe) for pipe in waiting]
            problems.append(f"ranks {ranks} {'hung' if self.hung else 'were left waiting'}")
        elif self.usable:
            self.deadline.value = time.monotonic() + START_SECONDS
        return problems

    def send(self, name: str | None) -> None:
        for pipe in self.pipes:
            try:
                pipe.send(name)
            except OSError:
                self.usable = False

    def receive(self, index: int) -> list[str]:
        try:
            problems, broken = self.pipes[index].recv()
        except (EOFError, OSError):
            self.processes[index].join(1)
            problems, broken = [f"died with status {self.processes[index].exitcode}"], True
        if broken:
            self.usable = False
            self.deadline.value = min(self.deadline.value, time.monotonic() + STRAGGLER_SECONDS)
        if len(problems) > MOST_PROBLEMS_SHOWN:
            problems[MOST_PROBLEMS_SHOWN:] = [f"and {len(problems) - MOST_PROBLEMS_SHOWN} more"]
        return [f"rank {index}: {problem}" for problem in problems]

    def end(self, seconds: float) -> list[str]:
        """Wait for the ranks to exit, and return the statuses that are not zero."""
        if self.usable:
            self.deadline.value = time.monotonic() + seconds
            self.send(None)
        else:
            self.deadline.value = 0
        last_moment = max(self.deadline.value, time.monotonic()) + 2 * ABORT_SECONDS
        for process in self.processes:
            process.join(max(last_moment - time.monotonic(), 0))
            if process.is_alive():
                process.kill()
                process.join(ABORT_SECONDS)
        statuses = enumerate(process.exitcode for process in self.processes)
        return [f"rank {index}: exit status {status}" for index, status in statuses if status != 0]


@dataclass
class Tally:
    passed: int = 0
    hangs: int = 0
    failed: list[str] = field(default_factory=list)

    def record(self, label: str, step: Callable[..., list[str]], *arguments: object) -> bool:
        began = time.monotonic()
        problems = step(*arguments)
        heading = f"{'FAIL' if problems else 'ok':5} {label} ({time.monotonic() - began:.1f} s)"
        report("\n".join([heading, *problems]).replace("\n", "\n      "))
        if problems:
            self.failed.append(label)
        else:
            self.passed += 1
        return not problems


def run_all(job: Job, names: list[str], count: int, seconds: float, tally: Tally) -> None:
    names = list(names)
    while names and tally.hangs < MOST_HANGS:
        with tempfile.TemporaryDirectory() as folder:
            ranks = RankGroup(job, count, Path(folder))
            started = tally.record(f"start/{count}", ranks.run, "start", START_SECONDS)
            while names and ranks.usable:
                name = names.pop(0)
                tally.record(f"{name}/{count}", ranks.run, name, seconds)
                if names and names[0] in job.need_fresh_ranks:
                    break
            if ranks.usable:
                tally.record(f"exit/{count}", ranks.end, seconds)
            else:
                ranks.end(seconds)
            tally.hangs += ranks.hung
        if not started:
            break
    if names:
        report(f"not run on {count} ranks: {' '.join(names)}")


def main(job: Job) -> None:
    known = [scenario.__name__ for scenario in job.scenarios]
    parser = argparse.ArgumentParser(
        description=sys.modules["__main__"].__doc__, epilog=f"Scenarios: {', '.join(known)}."
    )
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help="default: all")
    parser.add_argument(
        "--ranks", type=int, choices=RANK_COUNTS, action="append", help="default: each"
    )
    parser.add_argument("--timeout", type=float, default=15, help="seconds for each scenario")
    parser.add_argument("--hosts", type=int, default=1, help="blocks of ranks, by NCCL_HOSTID")
    options = parser.parse_args()
    job.hosts = options.hosts
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no such scenario: {', '.join(unknown)}; see --help")
    if not os.environ.get("LD_PRELOAD"):
        parser.error("set LD_PRELOAD to the library under test")

    tally = Tally()
    for count in options.ranks or RANK_COUNTS:
        run_all(job, options.names or known, count, options.timeout, tally)
    report(f"{tally.passed} passed, {len(tally.failed)} failed {' '.join(tally.failed)}".rstrip())
    sys.exit(bool(tally.failed))
