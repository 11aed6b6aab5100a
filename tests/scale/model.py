"""The simulated network, and how a trace is made and replayed on it."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


@dataclass(frozen=True)
class Network:
    """Times are in microseconds."""

    leaf_hosts: int = 32
    uplinks: int = 16
    bytes_a_microsecond: float = 50_000
    leaf_trip: float = 3
    spine_trip: float = 4
    step: float = 2.5


class Case(NamedTuple):
    """One of the library's plans. `size` is that of the larger buffer."""

    collective: str
    hosts: int
    size: int
    # Rank 0 alone can stand for a tree's plan, if the hosts are a power of two.
    is_folded: bool = True
    algorithm: str = "default"


class Outcome(NamedTuple):
    microseconds: float
    spine_share: float


def export(command: list[str], cases: Iterable[Case]) -> dict[Case, str]:
    """The traces of the cases. `command` runs the library's unit tests."""
    with tempfile.TemporaryDirectory() as folder:
        files = {}
        for case in cases:
            ranks = 1 if case.is_folded else case.hosts
            name = f"{case.collective}-{case.hosts}-{case.size}-{ranks}-{case.algorithm}"
            files[case] = Path(folder, name)
            files[case].touch()
        subprocess.run(
            [*command, "--ignored", "traces::write_traces"],
            env={**os.environ, "TRACES": folder},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return {case: file.read_text() for case, file in files.items()}


def replay(program: str, network: Network, hosts: int, trace: str, tick: float = 0.001) -> Outcome:
    """`replay.cpp` explains the trace and the tick."""
    shape = (hosts, network.leaf_hosts, network.uplinks, network.bytes_a_microsecond)
    times = (network.leaf_trip, network.spine_trip, network.step, tick)
    command = [program, *map(str, shape + times)]
    output = subprocess.run(command, input=trace, stdout=subprocess.PIPE, text=True, check=True)
    microseconds, sent, crossed = map(float, output.stdout.split())
    return Outcome(microseconds, crossed / sent)
