"""Measure what a communicator costs a rank as it grows, with hosts of 8 ranks on this machine.

Each figure covers ncclCommInitRank and a first all-reduce. The ranks share this machine's cores, so
the processor time of one rank says more about a cluster than the wall time does.
"""

import argparse
import json
import os
import statistics
import subprocess

RANKS_A_HOST = 8
# The key in the benchmark's JSON, the column's title, and its unit.
COSTS = (
    ("cpu_us", "CPU ms", 1000),
    ("resident_bytes", "resident KiB", 1024),
    ("descriptors", "descriptors", 1),
    ("threads", "threads", 1),
)


def measure(command: list[str], ranks: int) -> str:
    flags = f"--ranks {ranks} --hosts {max(ranks // RANKS_A_HOST, 1)} --sizes 8 --json"
    brief = "-n 1 -w 0 --repeats 1 -T 300"
    bench = [*command, *flags.split(), *brief.split()]
    run = json.loads(subprocess.run(bench, stdout=subprocess.PIPE, check=True).stdout)["runs"][0]
    cells = [f"{ranks:5}", f"{run['init_ms']:9.0f}"]
    for key, _, unit in COSTS:
        values = [cost[key] / unit for cost in run["init_costs"]]
        cells.append(f"{statistics.median(values):.0f} / {max(values):.0f}".rjust(15))
    return "".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("oxccl", help="the command")
    parser.add_argument("--library", default="builtin")
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 64, 256])
    options = parser.parse_args()
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    print(f"# {cores} cores, load {load:.1f} before. Costs are the median / the most of any rank.")
    print("ranks  wall ms" + "".join(title.rjust(15) for _, title, _ in COSTS), flush=True)
    for ranks in options.ranks:
        print(measure([options.oxccl, "bench", "--library", options.library], ranks), flush=True)


if __name__ == "__main__":
    main()
