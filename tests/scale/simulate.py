"""Prints the simulated figures of docs/scale.md, after checking the simulation and the plans.

simulate.py [--check] REPLAY UNIT_TEST_COMMAND...
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

from baselines import best_tree, ring_bound, tree_bound
from model import Case, Network, Outcome, export, replay

KIB, MIB = 1 << 10, 1 << 20
HOSTS = (16, 64, 256, 1024)
SIZES = (KIB, 32 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 128 * MIB, 1024 * MIB)
NETWORK = Network()

Simulate = Callable[[list[Case]], list[Outcome]]


def name_of(size: int) -> str:
    return f"{size // MIB:,} MiB" if size >= MIB else f"{size // KIB} KiB"


def expect(what: str, ratio: float, least: float, most: float) -> None:
    if not least <= ratio <= most:
        sys.exit(f"{what}: the ratio is {ratio:.3f}, and should be from {least} to {most}")


def check_simulation(program: str, simulate: Simulate) -> None:
    whole = [
        Case("AllReduce", 256, 32 * KIB, is_folded=False),
        Case("AllReduce", 64, 16 * MIB, is_folded=False),
        Case("ReduceScatter", 64, 4 * MIB, is_folded=False),
    ]
    folded = [case._replace(is_folded=True) for case in whole]
    for case, of_all, of_one in zip(whole, simulate(whole), simulate(folded), strict=True):
        expect(f"rank 0 against all, {case}", of_one[0] / of_all[0], 0.999, 1.001)

    # Our own ring comes close to the bound where trips alone count, or bytes alone.
    rings = [
        Case("AllReduce", hosts, size, is_folded=False, algorithm="ring")
        for hosts, size in ((64, 8 * KIB), (16, 128 * MIB))
    ]
    for case, outcome in zip(rings, simulate(rings), strict=True):
        bound = ring_bound(NETWORK, case.hosts, case.size, laps=2)
        expect(f"the ring against its bound, {case}", outcome.microseconds / bound, 1, 1.02)

    tree = best_tree(program, NETWORK, 16, 32 * MIB).microseconds
    expect("the tree against its bound", tree / tree_bound(NETWORK, 16, 32 * MIB), 1, 1.05)


def check_plans(simulate: Simulate) -> None:
    """On the most hosts, an all-reduce is within 1% of what any ring or tree could do."""
    cases = [Case("AllReduce", HOSTS[-1], size) for size in SIZES]
    for (_, hosts, size, *_), ours in zip(cases, simulate(cases), strict=True):
        bound = min(ring_bound(NETWORK, hosts, size, laps=2), tree_bound(NETWORK, hosts, size))
        expect(f"{name_of(size)} against the baselines", ours.microseconds / bound, 0, 1.01)


def print_all_reduce(program: str, simulate: Simulate, most_replayed: int) -> None:
    print("| Hosts | Size | oxccl | Ring | Tree | Speed-up | Over the spine |")
    print("|---|---|---|---|---|---|---|")
    cases = [Case("AllReduce", hosts, size) for hosts in HOSTS for size in SIZES]
    for (_, hosts, size, *_), ours in zip(cases, simulate(cases), strict=True):
        ring, tree = ring_bound(NETWORK, hosts, size, laps=2), tree_bound(NETWORK, hosts, size)
        is_replayed = hosts * size <= most_replayed
        if is_replayed:
            bound, tree = tree, best_tree(program, NETWORK, hosts, size).microseconds
            expect("the tree against its bound", tree / bound, 1, float("inf"))
        gain = min(ring, tree) / ours.microseconds
        print(
            f"| {hosts:,} | {name_of(size)} | {ours.microseconds:,.0f} | ≥ {ring:,.0f} "
            f"| {'' if is_replayed else '≥ '}{tree:,.0f} "
            f"| {gain:.{2 if gain > 1.1 else 3}f} | {ours.spine_share:.1%} |",
            flush=True,
        )


def print_by_parts(simulate: Simulate, collective: str) -> None:
    sizes = (32 * KIB, MIB, 16 * MIB, 128 * MIB, 1024 * MIB)
    print(f"\n| {collective}, hosts | {' | '.join(map(name_of, sizes))} |")
    print("|---" * (1 + len(sizes)) + "|")
    for hosts in HOSTS:
        outcomes = simulate([Case(collective, hosts, size) for size in sizes])
        cells = (
            f"{time:,.0f} ({ring_bound(NETWORK, hosts, size, laps=1) / time:.2f})"
            for size, (time, _) in zip(sizes, outcomes, strict=True)
        )
        print(f"| {hosts:,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="check, and print no tables")
    parser.add_argument(
        "--tree-gib",
        type=int,
        default=1,
        help="replay the tree while all hosts' buffers come to no more than this",
    )
    parser.add_argument("replay")
    parser.add_argument("unit_tests", nargs=argparse.REMAINDER)
    given = parser.parse_args()

    def simulate(cases: list[Case]) -> list[Outcome]:
        traces = export(given.unit_tests, cases)
        return [replay(given.replay, NETWORK, case.hosts, traces[case]) for case in cases]

    check_simulation(given.replay, simulate)
    check_plans(simulate)
    if not given.check:
        print("Simulated microseconds.\n")
        print_all_reduce(given.replay, simulate, given.tree_gib << 30)
        print_by_parts(simulate, "AllGather")
        print_by_parts(simulate, "ReduceScatter")


if __name__ == "__main__":
    main()
