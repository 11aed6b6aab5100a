"""Measure the tables of docs/performance.md beside a peer library, and print them in Markdown.

`tests/gpu/run --peer LIBRARY figures` runs this, with MPS where it is needed.
"""

import argparse
import json
import os
import statistics
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KIB, MIB = 1 << 10, 1 << 20
RANKS = (2, 4, 8)
BLOCKS_IN_ALL = 128
COLLECTIVES = "all_reduce,all_gather,reduce_scatter,broadcast,alltoall,sendrecv,reduce"
# Small calls come from a graph, or the cost of launching would hide the kernels'.
SMALL = "-b 1K -e 1M -f 2 -n 20 -G 10"
LARGE = "-b 2M -e 256M -f 2 -n 5 -w 2"
FORMS = ("out_of_place", "in_place")
TIMES = "\N{MULTIPLICATION SIGN}"

Run = dict[str, Any]
# By collective, size and form: our microseconds and the peer's.
Sweep = dict[tuple[str, int, str], tuple[float, float]]


@dataclass(frozen=True)
class Bench:
    command: Path
    ours: Path
    peer: Path
    folder: Path

    def run(
        self, name: str, ranks: int, flags: str, *libraries: Path, **variables: int
    ) -> list[Run]:
        """Return each library's run, by default ours and the peer's. Wrong results raise."""
        path = self.folder / f"{name}-{ranks}.json"
        command = [self.command, "bench", "--ranks", ranks, "-T", 30, "--json", path]
        for library in libraries or (self.ours, self.peer):
            command += ["--library", library]
        settings = {"NCCL_MAX_CTAS": BLOCKS_IN_ALL // ranks, **variables}
        environment = os.environ | {key: str(value) for key, value in settings.items()}
        with path.with_suffix(".log").open("w") as log:
            words = [*map(str, command), *flags.split()]
            subprocess.run(words, env=environment, stdout=log, stderr=log, check=True)
        runs: list[Run] = json.loads(path.read_text())["runs"]
        return runs

    def sweep(self, name: str, ranks: int, flags: str) -> Sweep:
        sweep = {}
        for half, sizes in (("small", SMALL), ("large", LARGE)):
            ours, peer = self.run(f"{name}-{half}", ranks, f"{sizes} {flags}")
            for row, other in zip(ours["results"], peer["results"], strict=True):
                for form in filter(row.get, FORMS):
                    pair = row[form]["time_us"], other[form]["time_us"]
                    sweep[row["collective"], row["bytes"], form] = pair
        return sweep


def column(run: Run, field: str = "time_us") -> list[float]:
    return [row["out_of_place"][field] for row in run["results"]]


def size(count: int) -> str:
    return f"{count // MIB} MiB" if count >= MIB else f"{count // KIB} KiB"


def number(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def versus(ours: float, peer: float) -> str:
    return f"{number(ours)} / {number(peer)} ({peer / ours:.2f}{TIMES})"


def table(title: str, heads: Iterable[str], rows: dict[str, list[str]]) -> None:
    lines = [[title, *heads]]
    lines += [["---"] * len(lines[0]), *([name, *cells] for name, cells in rows.items())]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)


def by_ranks(title: str, rows: dict[str, list[str]]) -> None:
    table(title, (f"{ranks} ranks" for ranks in RANKS), rows)


def summary(sweep: Sweep, collective: str) -> str:
    """The geometric mean of the gains, and the lowest with its size."""
    gains = [(peer / ours, key[1]) for key, (ours, peer) in sweep.items() if key[0] == collective]
    lowest, at = min(gains)
    return f"{statistics.geometric_mean(gain for gain, _ in gains):.2f}; {lowest:.2f} at {size(at)}"


def sweeps(bench: Bench, name: str, collectives: str, flags: str = "") -> None:
    found = [bench.sweep(name, ranks, f"--collective {collectives} {flags}") for ranks in RANKS]
    by_ranks(
        f"All-reduce, {name}",
        {
            size(count): [versus(*sweep["all_reduce", count, FORMS[0]]) for sweep in found]
            for count in (KIB, 32 * KIB, MIB, 16 * MIB, 256 * MIB)
        },
    )
    names = collectives.split(",")
    by_ranks(name, {each: [summary(sweep, each) for sweep in found] for each in names})


def graphs(bench: Bench) -> None:
    flags = "--sizes 1K,32K,256K,1M,4M,16M,256M -n 20 -G 4 -w 2 --repeats 3 --fixed-buffers"
    rows = {}
    for ranks in RANKS:
        for on, name in ((1, f"{ranks} ranks"), (0, f"{ranks} ranks, staged")):
            (run,) = bench.run(f"graphs{on}", ranks, flags, bench.ours, NCCL_GRAPH_REGISTER=on)
            rows[name] = list(map(number, column(run)))
    table("From a graph", (size(row["bytes"]) for row in run["results"]), rows)


def costs(bench: Bench) -> None:
    pairs = [bench.run("eager", ranks, "--sizes 1K -n 100 --repeats 21 --split") for ranks in RANKS]
    readers = {
        "1 KiB, eager, µs": lambda run: column(run)[0],
        "Host time of that call, µs": lambda run: column(run, "host_us")[0],
        "Init and a first call, ms": lambda run: run["init_ms"],
        "A split and a first call, ms": lambda run: run["split_ms"],
        "GPU memory a rank, MiB": lambda run: run["init_gpu_bytes"] / MIB,
    }
    rows = {name: [versus(*map(read, pair)) for pair in pairs] for name, read in readers.items()}
    by_ranks("Cost", rows)
    (alone,) = bench.run("eager", 1, "--sizes 1K", bench.ours)
    print(f"One rank takes {alone['init_gpu_bytes'] / MIB:.1f} MiB.\n")


def buffers(bench: Bench) -> None:
    rows: dict[str, list[str]] = {}
    cases = "-d float,bfloat16,half,f8e4m3", "-u 1", "-u 1 -d bfloat16", "-R 1"
    names = "fp32", "bf16", "fp16", "fp8", "fp32, odd", "bf16, odd", "fp32, Register"
    for ranks in RANKS:
        times = []
        for index, case in enumerate(cases):
            count = 64 * MIB - 4 * ("-u" in case)
            flags = f"--sizes {count} -n 5 -w 2 {case}"
            times += column(bench.run(f"buffers{index}", ranks, flags, bench.ours)[0])
        for name, time in zip(names, times, strict=True):
            rows.setdefault(name, []).append(number(time))
    by_ranks("All-reduce of 64 MiB", rows)


def few_blocks(bench: Bench) -> None:
    rows = {}
    for blocks in (8, 16):
        runs = bench.run(f"blocks{blocks}", 4, "--sizes 16M,256M -n 5 -w 2", NCCL_MAX_CTAS=blocks)
        rates = zip(*(column(run, "busbw_gb_s") for run in runs), strict=True)
        rows[str(blocks)] = [f"{ours:.0f} / {peer:.0f}" for ours, peer in rates]
    table("`NCCL_MAX_CTAS`", ["16 MiB", "256 MiB"], rows)


def tcp(bench: Bench) -> None:
    flags = "--hosts 2 -b 1K -e 16M -f 4 -n 10"
    ours, plain = bench.run("tcp", 2, flags, NCCL_MAX_CTAS=8)
    peers = [column(plain)]
    for threads, sockets in ((2, 2), (4, 1), (4, 4)):
        tuning = {"NCCL_SOCKET_NTHREADS": threads, "NCCL_NSOCKS_PERTHREAD": sockets}
        name = f"tcp{threads}x{sockets}"
        peers.append(column(bench.run(name, 2, flags, bench.peer, NCCL_MAX_CTAS=8, **tuning)[0]))
    own, best = column(ours), [min(times) for times in zip(*peers, strict=True)]
    heads = (size(row["bytes"]) for row in ours["results"])
    rows = {"oxccl": list(map(number, own)), "The peer's best": list(map(number, best))}
    table("Over TCP", heads, rows)
    mean = statistics.geometric_mean(best) / statistics.geometric_mean(own)
    print(f"The geometric mean is {mean:.2f}{TIMES}.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("command", "ours", "peer", "folder"):
        parser.add_argument(name, type=Path)
    bench = Bench(**vars(parser.parse_args()))
    bench.folder.mkdir(parents=True, exist_ok=True)
    sweeps(bench, "plain", COLLECTIVES)
    sweeps(bench, "windows", COLLECTIVES, "-R 2")
    for part in (graphs, costs, buffers, few_blocks, tcp):
        part(bench)
    # The plot's legend names a file by its soname, which both libraries have.
    flags = f"-b 1K -e 256M -f 2 -n 10 -G 2 --svg {bench.folder / 'plot.svg'}"
    bench.run("plot", 4, flags, Path("builtin"), bench.peer)


if __name__ == "__main__":
    main()
