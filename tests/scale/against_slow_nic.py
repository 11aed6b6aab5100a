"""Compares the simulation with the library itself, on 16 hosts over tests/network/slow_nic.c.

against_slow_nic.py OXCCL PLUGIN REPLAY UNIT_TEST_COMMAND...
"""

import json
import os
import subprocess
import sys

from model import Case, Network, export, replay

# In slow motion a step takes next to no time.
NETWORK = Network(step=0)
CASES = [
    Case("AllReduce", 16, 1 << 10),
    Case("AllReduce", 16, 1 << 20),
    Case("AllReduce", 16, 16 << 20),
    Case("AllGather", 16, 1 << 20),
    Case("AllGather", 16, 16 << 20),
]
NAMES = {"AllReduce": "all_reduce", "AllGather": "all_gather"}
# Each call is slowed to about this long, so that a wait for a core hardly counts.
CALL_MICROSECONDS = 6e6


def measure(oxccl: str, plugin: str, case: Case, slowdown: float) -> float:
    """The slowest rank's microseconds, at the simulated NIC's speed."""
    flags = {
        "--ranks": case.hosts,
        "--hosts": case.hosts,
        "--collective": NAMES[case.collective],
        "--sizes": case.size,
        "--iters": 1,
        "--warmup_iters": 1,
        "--repeats": 1,
        "--check": 0,
        "--average": "max",
        "--sleep-us": 5000,
    }
    settings = {
        "OXCCL_BACKEND": "host",
        "NCCL_NET_PLUGIN": plugin,
        "NCCL_NET": "slow",
        "SLOW_NIC_GBPS": str(NETWORK.bytes_a_microsecond / 1e3 / slowdown),
        "SLOW_NIC_US": str(NETWORK.leaf_trip * slowdown),
        # Four blocks give large calls the four channels that they have on a GPU.
        "NCCL_MIN_CTAS": "4",
        "NCCL_MAX_CTAS": "4",
    }
    command = [oxccl, "bench", *(f"{flag}={value}" for flag, value in flags.items()), "--json"]
    output = subprocess.check_output(command, env=os.environ | settings)
    [result] = json.loads(output)["runs"][0]["results"]
    # The library has one plan for both forms, and a wait for a core can only add time.
    return min(result[form]["time_us"] for form in ("out_of_place", "in_place")) / slowdown


def main() -> None:
    oxccl, plugin, program, *unit_tests = sys.argv[1:]
    print("| Call | KiB | Slow NIC | Simulated | Error |\n|---|---|---|---|---|")
    for case, trace in export(unit_tests, CASES).items():
        simulated = replay(program, NETWORK, case.hosts, trace).microseconds
        time = measure(oxccl, plugin, case, CALL_MICROSECONDS / simulated)
        cells = f"{time:.1f} | {simulated:.1f} | {simulated / time - 1:+.1%}"
        print(f"| {case.collective} | {case.size >> 10:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
