"""Measure the tables of docs/performance.md beside a peer library, and print them in Markdown.

With 2 ranks no variable is set. With more, NCCL needs NCCL_MAX_CTAS to fit on one GPU, and both
get the same. `tests/gpu/run --peer LIBRARY figures` runs this, with MPS where it is needed.
"""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path

from bench_runs import FORMS, Bench, Sweep, column, paired
from tables import KIB, MIB, TIMES, number, size, table, versus

COLLECTIVES = "all_reduce,all_gather,reduce_scatter,broadcast,alltoall,sendrecv,reduce"
# Small calls come from a graph, or the cost of launching would hide the kernels'. A replay
# costs up to 35 µs itself, which only a long graph hides.
SMALL = "-b 1K -e 1M -f 2 -n 100 -G 2"
LARGE = "-b 2M -e 256M -f 2 -n 5 -w 2"
FROM_GRAPHS = (
    "--sizes 1K,32K,256K,1M,4M -n 100 -G 2 -w 2 --fixed-buffers",
    "--sizes 16M,256M -n 20 -G 1 -w 2 --fixed-buffers",
)


def by_ranks(bench: Bench, title: str, rows: dict[str, list[str]]) -> None:
    table(title, (f"{ranks} ranks" for ranks in bench.ranks), rows)


def summary(sweep: Sweep, collective: str) -> str:
    """The geometric mean of the gains, and the lowest with its size."""
    gains = [(peer / ours, key[1]) for key, (ours, peer) in sweep.items() if key[0] == collective]
    lowest, at = min(gains)
    return f"{statistics.geometric_mean(gain for gain, _ in gains):.2f}; {lowest:.2f} at {size(at)}"


def list_slower(bench: Bench, found: list[Sweep]) -> None:
    slower: dict[str, list[str]] = {}
    for ranks, sweep in zip(bench.ranks, found, strict=True):
        for (collective, count, form), (ours, peer) in sweep.items():
            if ours > peer:
                point = f"{size(count)}{' in place' * (form == FORMS[1])} {versus(ours, peer)}"
                slower.setdefault(f"{collective}, {ranks} ranks", []).append(point)
    print(f"Below 1.0{TIMES}: {sum(map(len, slower.values()))} of {sum(map(len, found))} points.")
    print(*(f"- {name}: {'; '.join(each)}\n" for name, each in slower.items()), sep="", flush=True)


def sweeps(bench: Bench, name: str, collectives: str, shown: list[int], *runs: str) -> None:
    """Print the first collective at the sizes `shown`, then a summary of each."""
    collectives = bench.collectives or collectives
    found: list[Sweep] = [{} for _ in bench.ranks]
    for ranks, sweep in zip(bench.ranks, found, strict=True):
        for index, flags in enumerate(runs):
            both = bench.run_both(f"{name}{index}", ranks, f"--collective {collectives} {flags}")
            sweep |= paired(*both)
    names = collectives.split(",")
    rows = {size(at): [versus(*each[names[0], at, FORMS[0]]) for each in found] for at in shown}
    by_ranks(bench, f"{names[0]}, {name}", rows)
    by_ranks(bench, name, {each: [summary(sweep, each) for sweep in found] for each in names})
    list_slower(bench, found)


def plain(bench: Bench) -> None:
    shown = [KIB, 32 * KIB, MIB, 16 * MIB, 256 * MIB]
    sweeps(bench, "plain", f"{COLLECTIVES},gather,scatter", shown, SMALL, LARGE)


def windows(bench: Bench) -> None:
    shown = [KIB, 32 * KIB, MIB, 16 * MIB, 256 * MIB]
    sweeps(bench, "windows", COLLECTIVES, shown, f"{SMALL} -R 2", f"{LARGE} -R 2")


def eager(bench: Bench) -> None:
    shown = [KIB << shift for shift in range(0, 11, 2)]
    sweeps(bench, "eager", COLLECTIVES, shown, "-b 1K -e 1M -f 4 -n 50 --repeats 7")


def graphs(bench: Bench) -> None:
    rows = {}
    for ranks in bench.ranks:
        for on, name in ((1, f"{ranks} ranks"), (0, f"{ranks} ranks, staged")):
            runs = [
                bench.run_ours(f"graphs{on}{index}", ranks, flags, NCCL_GRAPH_REGISTER=on)
                for index, flags in enumerate(FROM_GRAPHS)
            ]
            rows[name] = [number(time) for run in runs for time in column(run)]
    table("From a graph", (size(row["bytes"]) for run in runs for row in run["results"]), rows)


def vllm(bench: Bench) -> None:
    if not bench.vllm_kernel:
        print("The table `vllm` needs --vllm-kernel FILE, and is left out.\n")
        return
    rows, gains, beside = {}, [], replace(bench, peer=bench.vllm_kernel)
    for ranks in bench.ranks:
        sweep: Sweep = {}
        for index, flags in enumerate(FROM_GRAPHS):
            # That kernel has no in-place form.
            sweep |= paired(*beside.run_both(f"vllm{index}", ranks, flags), FORMS[:1])
        rows[f"{ranks} ranks"] = [versus(*pair) for pair in sweep.values()]
        gains += [(other / own, key[1], ranks) for key, (own, other) in sweep.items()]
    table("oxccl / vLLM's kernel", (size(key[1]) for key in sweep), rows)
    mean = statistics.geometric_mean(gain for gain, *_ in gains)
    lowest, at, ranks = min(gains)
    print(f"Over {len(gains)} points the geometric mean is {mean:.2f}{TIMES},", end=" ")
    print(f"and the lowest is {lowest:.2f}{TIMES}, at {size(at)} with {ranks} ranks.\n")


def costs(bench: Bench) -> None:
    flags = "--sizes 1K -n 100 --repeats 21 --split"
    pairs = [bench.run_both("costs", ranks, flags) for ranks in bench.ranks]
    readers = {
        "1 KiB, eager, µs": lambda run: column(run)[0],
        "Host time of that call, µs": lambda run: column(run, "host_us")[0],
        "Init and a first call, ms": lambda run: run["init_ms"],
        "A split and a first call, ms": lambda run: run["split_ms"],
        "GPU memory a rank, MiB": lambda run: run["init_gpu_bytes"] / MIB,
    }
    rows = {name: [versus(*map(read, pair)) for pair in pairs] for name, read in readers.items()}
    by_ranks(bench, "Cost", rows)
    alone = bench.run_ours("costs", 1, "--sizes 1K")
    print(f"One rank takes {alone['init_gpu_bytes'] / MIB:.1f} MiB.\n")


def buffers(bench: Bench) -> None:
    rows: dict[str, list[str]] = {}
    cases = "-d float,bfloat16,half,f8e4m3", "-u 1 -d float,bfloat16", "-R 1"
    names = "fp32", "bf16", "fp16", "fp8", "fp32, odd", "bf16, odd", "fp32, Register"
    for ranks in bench.ranks:
        times = []
        for index, case in enumerate(cases):
            count = 64 * MIB - 4 * ("-u" in case)
            flags = f"--sizes {count} -n 5 -w 2 {case}"
            times += column(bench.run_ours(f"buffers{index}", ranks, flags))
        for name, time in zip(names, times, strict=True):
            rows.setdefault(name, []).append(number(time))
    by_ranks(bench, "All-reduce of 64 MiB", rows)


def four_blocks(bench: Bench) -> None:
    collectives = bench.collectives or COLLECTIVES
    flags = f"--collective {collectives} -d float,bfloat16 --sizes 256M -n 2 -w 1 --repeats 3"
    ours, peer = bench.run_both("four-blocks", 2, flags, NCCL_MAX_CTAS=4)
    rows: dict[str, list[str]] = {}
    for row, other in zip(ours["results"], peer["results"], strict=True):
        rows.setdefault(row["collective"], []).extend(
            versus(row[form]["time_us"], other[form]["time_us"]) if row[form] else ""
            for form in FORMS
        )
    table("4 blocks, 2 ranks, 256 MiB", ["fp32", "fp32 in place", "bf16", "bf16 in place"], rows)


def few_blocks(bench: Bench) -> None:
    rows, flags = {}, "--sizes 16M,256M -n 5 -w 2"
    for blocks in (8, 16):
        runs = bench.run_both(f"blocks{blocks}", 4, flags, NCCL_MAX_CTAS=blocks)
        rates = zip(*(column(run, "busbw_gb_s") for run in runs), strict=True)
        rows[str(blocks)] = [f"{ours:.0f} / {peer:.0f}" for ours, peer in rates]
    table("`NCCL_MAX_CTAS`", ["16 MiB", "256 MiB"], rows)


def tcp(bench: Bench) -> None:
    flags = "--hosts 2 -b 1K -e 16M -f 4 -n 10"
    ours, untuned = bench.run_both("tcp", 2, flags, NCCL_MAX_CTAS=8)
    peers = [column(untuned)]
    for threads, sockets in ((2, 2), (4, 1), (4, 4)):
        tuning = {"NCCL_SOCKET_NTHREADS": threads, "NCCL_NSOCKS_PERTHREAD": sockets}
        name = f"tcp{threads}x{sockets}"
        peers.append(column(bench.run_peer(name, 2, flags, NCCL_MAX_CTAS=8, **tuning)))
    own, best = column(ours), [min(times) for times in zip(*peers, strict=True)]
    heads = (size(row["bytes"]) for row in ours["results"])
    rows = {"oxccl": list(map(number, own)), "The peer's best": list(map(number, best))}
    table("Over TCP", heads, rows)
    mean = statistics.geometric_mean(best) / statistics.geometric_mean(own)
    print(f"The geometric mean is {mean:.2f}{TIMES}.\n")


def plot(bench: Bench) -> None:
    # The legend names a file by its soname, which both libraries have.
    flags = f"--library {bench.peer} -b 1K -e 256M -f 2 -n 10 -G 2 --svg {bench.folder}/plot.svg"
    bench.run(Path("builtin"), "plot", 2, flags)


TABLES = (plain, windows, eager, graphs, vllm, costs, buffers, four_blocks, few_blocks, tcp, plot)


def main() -> None:
    known = {each.__name__: each for each in TABLES}
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Tables: {', '.join(known)}.")
    for name in ("command", "ours", "peer", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="default: all")
    parser.add_argument("--ranks", type=int, action="append", help="default: 2, 4 and 8")
    parser.add_argument("--collectives", help="a comma list, for the tables that have several")
    parser.add_argument(
        "--our-defaults", action="store_true", help="set no variable for oxccl, with any ranks"
    )
    parser.add_argument("--vllm-kernel", type=Path, metavar="FILE", help="see tests/gpu/README.md")
    options = vars(parser.parse_intermixed_args())
    names = options.pop("tables") or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no such table: {', '.join(unknown)}; see --help")
    bench = Bench(**options | {"ranks": options["ranks"] or [2, 4, 8]})
    bench.folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        known[name](bench)


if __name__ == "__main__":
    main()
