"""Time whole steps of PyTorch jobs on 4 ranks, under oxccl and under a peer library.

The two libraries' results must agree. `tests/gpu/run --peer LIBRARY steps` runs this, with MPS
where it is needed; the steps themselves are in frameworks/steps_job.py.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from tables import table, versus

JOB = Path(__file__).parent / "frameworks" / "steps_job.py"
# Beside matrix products, the peer's own default for collectives would fill a shared GPU.
PEER_BLOCKS = 16
# For each step, the budgets of blocks that oxccl and the peer get. None is the default.
BUDGETS = {step: [(None, PEER_BLOCKS)] for step in ("decode", "moe", "ddp", "fsdp2")}
BUDGETS["pipeline"] = [(None, None), (16, 16), (32, 32)]

Record = dict[str, Any]


class Case(NamedTuple):
    step: str
    blocks: int | None

    def __str__(self) -> str:
        return f"{self.step}_{self.blocks}_blocks" if self.blocks else self.step


def measure(library: Path, cases: list[Case], log: Path) -> tuple[dict[str, list[Record]], bool]:
    """Return each case's records, and whether the job passed. One launch saves the imports."""
    environment = {key: value for key, value in os.environ.items() if key != "NCCL_MAX_CTAS"}
    command = [sys.executable, JOB, "--ranks", "4", "--timeout", "25", *map(str, cases)]
    with log.open("w") as output:
        environment["LD_PRELOAD"] = str(library.resolve())
        status = subprocess.run(command, env=environment, stdout=output, stderr=output).returncode
    records: dict[str, list[Record]] = {}
    others = []
    for line in log.read_text().splitlines():
        if line.startswith("measured "):
            _, case, record = line.split(maxsplit=2)
            records.setdefault(case, []).append(json.loads(record))
        else:
            others.append(line)
    if status:
        print(f"The job failed on {library}; {log} ends:", *others[-40:], "", sep="\n")
    return records, status == 0


def difference(ours: Record, peer: Record) -> float:
    """How far the results are apart, over their length. Zeros, which prove nothing, give NaN."""
    return math.dist(ours["result"], peer["result"]) / (math.hypot(*peer["result"]) or math.nan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Steps: {', '.join(BUDGETS)}.")
    for name in ("ours", "peer", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("steps", nargs="*", metavar="STEP", help="default: all")
    parser.add_argument("--blocks", type=int, choices=(8, 16, 32), help="one budget for both")
    options = parser.parse_intermixed_args()
    if unknown := [step for step in options.steps if step not in BUDGETS]:
        parser.error(f"no such step: {', '.join(unknown)}; see --help")
    pairs = [
        (Case(step, ours), Case(step, peer))
        for step in options.steps or BUDGETS
        for ours, peer in ([(options.blocks,) * 2] if options.blocks else BUDGETS[step])
    ]
    options.folder.mkdir(parents=True, exist_ok=True)
    ours, passed = measure(options.ours, [pair[0] for pair in pairs], options.folder / "ours.log")
    peer, control = measure(options.peer, [pair[1] for pair in pairs], options.folder / "peer.log")

    rows, agreed = {}, []
    for pair in pairs:
        blocks = " / ".join(str(case.blocks or "default") for case in pair)
        both = ours.get(str(pair[0]), []), peer.get(str(pair[1]), [])
        for own, other in zip(*both, strict=False):
            apart = difference(own, other)
            agreed.append(apart <= own["tolerance"])
            verdict = f"{apart:.1e}{'' if agreed[-1] else ', TOO FAR'}" if apart else "equal"
            for what, time in own["ms"].items():
                name = f"{own['title']}{what} ({blocks})"
                rows[name] = [versus(time, other["ms"][what], 2), "" if what else verdict]
    table("Step (blocks)", ["ms", "Results differ by"], rows)
    sys.exit(not (passed and control and agreed and all(agreed)))


if __name__ == "__main__":
    main()
