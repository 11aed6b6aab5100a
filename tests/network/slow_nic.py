"""Time collectives on many hosts over slow_nic.c, beside the NICs' own time and a peer library's.

docs/performance.md has the method. Times are in microseconds. "x NIC" is our time over the time
that the bytes need, and "gain" the peer's time over ours.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

KIB, MIB = 1 << 10, 1 << 20
BYTES_A_US, TRIP_US = 1000, 150
PEERS_BLOCKS_IN_ALL = 128
LARGEST_SMALL = MIB
SWEEP = [KIB * 4**step for step in range(9)]
COLLECTIVES = (
    *("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"),
    *("alltoall", "gather", "scatter", "sendrecv"),
)
FORMS = {"out_of_place": "out", "in_place": "in"}

# By collective, size and form.
Times = dict[tuple[str, int, str], float]


@dataclass(frozen=True)
class Layout:
    hosts: int
    ranks_a_host: int

    @property
    def ranks(self) -> int:
        return self.hosts * self.ranks_a_host

    def __str__(self) -> str:
        return f"{self.hosts}x{self.ranks_a_host}"

    def rounded(self, size: int) -> int:
        """The size with each rank's part aligned."""
        return max(size // (16 * self.ranks), 1) * 16 * self.ranks

    def iterations(self, size: int) -> int:
        """A loop pays for two trips more than its calls do, so short calls need many."""
        return 10 if size <= LARGEST_SMALL or self.ranks_a_host > 1 else 2

    def nic_bytes(self, collective: str, size: int) -> float:
        """What the busiest NIC must carry in one direction."""
        remote = (self.hosts - 1) / self.hosts
        shares = {
            "all_reduce": 2 * remote / self.ranks_a_host,
            "all_gather": remote / self.ranks_a_host,
            "reduce_scatter": remote / self.ranks_a_host,
            "broadcast": 1 / self.ranks_a_host,
            "reduce": 1 / self.ranks_a_host,
            "sendrecv": 1,
        }
        return self.rounded(size) * shares.get(collective, remote)


@dataclass(frozen=True)
class Point:
    collective: str
    size: int
    form: str
    ours: float
    nic: float
    peer: float | None

    def place(self) -> str:
        return f"{name_size(self.size)} {self.form}"

    def row(self) -> str:
        cells = [f"{self.ours:.0f}", f"{self.nic:.0f}", f"{self.ours / self.nic:.2f}"]
        if self.peer:
            cells += [f"{self.peer:.0f}", f"{self.peer / self.ours:.2f}"]
        return row(self.collective, self.place(), cells)


def row(collective: str, place: str, cells: list[str]) -> str:
    return f"{collective:15}{place:>8}" + "".join(cell.rjust(9) for cell in cells)


def name_size(size: int) -> str:
    unit, letter = next(it for it in ((MIB, "M"), (KIB, "K"), (1, "")) if size % it[0] == 0)
    return f"{size // unit}{letter}"


def parse_sizes(text: str) -> list[int]:
    units = {"K": KIB, "M": MIB}
    words = text.upper().split(",")
    sizes = [int(word.rstrip("KM")) * units.get(word[-1:], 1) for word in words]
    if min(sizes) < 1:
        raise argparse.ArgumentTypeError("a size must be positive")
    return sorted(set(sizes))


def parse_layouts(text: str) -> list[Layout]:
    layouts = [Layout(*map(int, word.split("x"))) for word in text.split(",")]
    if any(layout.hosts < 2 or layout.ranks_a_host < 1 for layout in layouts):
        raise argparse.ArgumentTypeError("a layout needs 2 hosts or more, each with a rank")
    return layouts


def parse_collectives(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(COLLECTIVES):
        raise argparse.ArgumentTypeError(f"{min(unknown)} is none of {','.join(COLLECTIVES)}")
    return list(dict.fromkeys(text.split(",")))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be positive")
    return int(text)


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.has_failed = options, False
        self.folder: Path = options.folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        plugin, source = self.folder / "libnccl-net-slow.so", Path(__file__).with_suffix(".c")
        compiler = os.environ.get("CC", "cc").split()
        subprocess.run([*compiler, "-O2", "-shared", "-fPIC", source, "-o", plugin], check=True)
        self.environment = os.environ | {
            "NCCL_NET_PLUGIN": str(plugin),
            "NCCL_NET": "slow",
            "SLOW_NIC_GBPS": str(BYTES_A_US / 1000 / options.slowdown),
            "SLOW_NIC_US": str(TRIP_US * options.slowdown),
        }
        self.table = (self.folder / "table.txt").open("w")

    def say(self, line: str) -> None:
        for output in (sys.stdout, self.table):
            print(line, file=output, flush=True)

    def run(self, layout: Layout, sizes: list[int], is_peer: bool) -> Times:
        """One start of the ranks. If it fails, this gives the rows that were right until then."""
        options, environment = self.options, self.environment
        path = self.folder / f"{layout}-{name_size(sizes[0])}-{'peer' if is_peer else 'ours'}.json"
        path.unlink(missing_ok=True)
        nominal = {layout.rounded(size): size for size in sizes}
        flags = {
            "--library": options.peer if is_peer else options.library,
            "--ranks": layout.ranks,
            "--hosts": layout.hosts,
            "--collective": ",".join(options.collectives),
            "--sizes": ",".join(map(str, nominal)),
            "--iters": options.iters or layout.iterations(sizes[0]),
            "--warmup_iters": 1,
            "--repeats": options.repeats,
            "--average": options.average,
            # The proxies need the cores.
            "--sleep-us": 20,
            "--timeout": 40 + 10 * options.slowdown,
            "--json": path,
        }
        if is_peer:
            # So that the blocks of all ranks fit on one GPU at once.
            blocks = max(PEERS_BLOCKS_IN_ALL // layout.ranks, 1)
            environment = {"NCCL_MAX_CTAS": str(blocks)} | environment
        command = [options.oxccl, "bench", *(f"{flag}={value}" for flag, value in flags.items())]
        with path.with_suffix(".log").open("w") as log:
            if subprocess.run(command, env=environment, stdout=log, stderr=log).returncode:
                self.has_failed = True
                self.say(f"FAILED: see {log.name}")
        runs = json.loads(path.read_text() or '{"runs": []}')["runs"] if path.exists() else []
        return {
            (result["collective"], nominal[result["bytes"]], form): result[key]["time_us"]
            for run in runs
            for result in run["results"]
            for key, form in FORMS.items()
            if result[key] and not result[key]["wrong"]
        }

    def measure(self, layout: Layout) -> Iterator[Point]:
        """Small and large sizes apart, since a run has one count of iterations."""
        options, is_alone = self.options, layout.ranks_a_host == 1
        sizes = options.sizes or (SWEEP if is_alone else SWEEP[-1:])
        small = [size for size in sizes if size <= LARGEST_SMALL]
        for part in filter(None, [sizes] if options.iters else [small, sizes[len(small) :]]):
            ours = self.run(layout, part, is_peer=False)
            peer = self.run(layout, part, is_peer=True) if options.peer and is_alone else {}
            for key, time in ours.items():
                nic = layout.nic_bytes(*key[:2]) / BYTES_A_US * options.slowdown
                yield Point(*key, time, nic, peer.get(key))


def summary(points: list[Point]) -> str:
    """Of one collective's points."""
    largest = max(point.size for point in points)
    over_nic = max(point.ours / point.nic for point in points if point.size == largest)
    text = f"{points[0].collective:15}{over_nic:.2f} x NIC at {name_size(largest)}"
    gains = [(point.peer / point.ours, point) for point in points if point.peer]
    if gains:
        lowest, point = min(gains, key=lambda pair: pair[0])
        text += f"; lowest gain {lowest:.2f} at {point.place()}"
    if small := [gain for gain, point in gains if point.size <= LARGEST_SMALL]:
        text += f"; geometric mean to 1M {statistics.geometric_mean(small):.2f}"
    return text


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("oxccl", help="the command")
    add("--folder", type=Path, required=True, help="receives the table, the logs and the JSON")
    add("--library", default="builtin")
    add("--peer", help="another library, to run on the layouts with one rank a host")
    add(
        "--layouts",
        type=parse_layouts,
        default="6x1,8x1,12x1,16x1,2x8,4x4",
        help="hosts x ranks a host (default: %(default)s)",
    )
    add("--collectives", type=parse_collectives, default=COLLECTIVES, help="default: all")
    add("--sizes", type=parse_sizes, help="default: 1K,4K,...,64M with one rank a host, else 64M")
    add("--slowdown", type=positive, default=1, help="slow the NIC by this factor more")
    add("--iters", type=positive, help="calls in a loop (default: 10; one rank a host: 2 above 1M)")
    add("--repeats", type=positive, default=3, help="loops, whose median counts (default: 3)")
    add("--average", choices=("max", "mean"), default="max", help="over the ranks (default: max)")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    bench, summaries = Bench(options), []
    for layout in options.layouts:
        bench.say(row(f"# {layout}", "", ["ours", "NIC", "x NIC", "peer", "gain"]))
        by_collective: dict[str, list[Point]] = {}
        for point in bench.measure(layout):
            bench.say(point.row())
            by_collective.setdefault(point.collective, []).append(point)
        summaries += [f"{layout!s:6}{summary(points)}" for points in by_collective.values()]
    bench.say("\n".join(["# Summary, in and out of place", *summaries]))
    sys.exit("some runs failed, and their points are missing" if bench.has_failed else 0)


if __name__ == "__main__":
    main()
