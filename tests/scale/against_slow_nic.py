"""Compares the simulation with the library itself, on 16 hosts over tests/network/slow_nic.c.

against_slow_nic.py OXCCL FOLDER REPLAY UNIT_TEST_COMMAND...
"""

import os
import subprocess
import sys
from pathlib import Path

from model import Case, Network, export, replay

HOSTS = 16
COLLECTIVES = {"all_reduce": "AllReduce", "all_gather": "AllGather"}
# The slow NIC is 50 times slower than the simulated one. Each size in KiB is slowed so many times
# more, until a call takes a second or so and a few cores can keep up.
SLOWDOWNS = {1: 2000, 32: 1500, 1024: 500, 16384: 100}


def measure(oxccl: str, folder: Path, kib: int) -> dict[str, float]:
    """Each collective's microseconds out of place, at the simulated NIC's speed."""
    script = Path(__file__).parents[1] / "network/slow_nic.py"
    flags = {
        "--folder": folder,
        "--layouts": f"{HOSTS}x1",
        "--collectives": ",".join(COLLECTIVES),
        "--sizes": f"{kib}K",
        "--slowdown": SLOWDOWNS[kib],
        "--iters": 1,
    }
    # Four blocks give large calls the four channels that they have on a GPU.
    settings = {"OXCCL_BACKEND": "host", "NCCL_MIN_CTAS": "4", "NCCL_MAX_CTAS": "4"}
    command = [sys.executable, script, oxccl, *(f"{flag}={it}" for flag, it in flags.items())]
    subprocess.run(command, env=os.environ | settings, stdout=subprocess.DEVNULL, check=True)
    rows = (line.split() for line in (folder / "table.txt").read_text().splitlines())
    return {it[0]: float(it[3]) / (50 * SLOWDOWNS[kib]) for it in rows if it[2:3] == ["out"]}


def main() -> None:
    oxccl, folder, program, *unit_tests = sys.argv[1:]
    print("| Call | KiB | Slow NIC | Simulated | Error |\n|---|---|---|---|---|")
    for kib in SLOWDOWNS:
        for collective, time in measure(oxccl, Path(folder, f"{kib}K"), kib).items():
            [trace] = export(unit_tests, [Case(COLLECTIVES[collective], HOSTS, kib << 10)]).values()
            # In slow motion a step takes next to no time.
            simulated = replay(program, Network(step=0), HOSTS, trace).microseconds
            cells = f"{time:.1f} | {simulated:.1f} | {simulated / time - 1:+.1%}"
            print(f"| {collective} | {kib:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
