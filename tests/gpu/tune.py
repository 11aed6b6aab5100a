"""Fail unless `oxccl tune`, started from wrong costs, comes close to the best forced choice.

For each kind of link, one run tunes. A second has new processes, which load the profile as any job
does, and times every candidate anew beside what the library then chooses.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ALLOWED = 1.05
# The costs of CPUs nearly rule LL out on a GPU, and those of NVLink keep it far too long on PCIe.
LINKS = {
    "device": {"OXCCL_COSTS_OF": "cpu"},
    "pcie": {"OXCCL_COSTS_OF": "nvlink", "NCCL_P2P_DISABLE": "1"},
}


def lags(command: list[str], variables: dict[str, str], times: Path) -> dict[str, float]:
    """Run the command, and return how far the library is behind the winner at each point."""
    print("+", *(f"{name}={value}" for name, value in variables.items()), *command, flush=True)
    subprocess.run([*command, "--json", str(times)], env=os.environ | variables, check=True)
    document = json.loads(times.read_text())
    if not document["complete"]:
        sys.exit("the run did not reach every size")
    return {
        f"{point['collective']} of {point['bytes']} bytes on {before['buffers']} buffers": (
            before["time_us"] / after["time_us"]
        )
        for point in document["results"]
        for before, after in zip(point["before"], point["after"], strict=True)
    }


def passes(tune: list[str], link: str, folder: Path) -> bool:
    variables = LINKS[link] | {"OXCCL_TUNING": str(folder / f"{link}.json")}
    start = lags(tune, variables, folder / "times.json")
    end = lags([*tune, "--check"], variables, folder / "times.json")
    misses = {point: lag for point, lag in end.items() if lag > ALLOWED}
    for point, lag in misses.items():
        print(f"{link}: MISSED: {point} takes {lag:.3f} times the best")
    print(
        f"{link}: at most {max(start.values()):.2f} times the best before tuning, and"
        f" {max(end.values()):.3f} after; {len(end) - len(misses)} of {len(end)} points are"
        f" within {ALLOWED}",
        flush=True,
    )
    was_wrong = max(start.values()) > ALLOWED
    if not was_wrong:
        print(f"{link}: the wrong costs did no harm, so this shows nothing")
    return was_wrong and not misses


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `oxccl tune`.", allow_abbrev=False
    )
    parser.add_argument("oxccl", help="the command")
    parser.add_argument("--link", choices=LINKS, help="only this one")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        tune = [options.oxccl, "tune", *flags]
        links = [options.link] if options.link else LINKS
        verdicts = [passes(tune, link, Path(folder)) for link in links]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
