"""Runs of `oxccl bench` for figures.py, each library with the settings that it is to have."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BLOCKS_IN_ALL = 128
FORMS = ("out_of_place", "in_place")

Run = dict[str, Any]
# By collective, size and form: our microseconds and the other library's.
Sweep = dict[tuple[str, int, str], tuple[float, float]]


def share(ranks: int) -> dict[str, int]:
    """With NCCL's defaults, the blocks of more than two ranks do not fit on one GPU at once."""
    return {"NCCL_MAX_CTAS": BLOCKS_IN_ALL // ranks} if ranks > 2 else {}


def column(run: Run, field: str = "time_us") -> list[float]:
    return [row[FORMS[0]][field] for row in run["results"]]


def paired(ours: Run, other: Run, forms: tuple[str, ...] = FORMS) -> Sweep:
    return {
        (row["collective"], row["bytes"], form): (row[form]["time_us"], theirs[form]["time_us"])
        for row, theirs in zip(ours["results"], other["results"], strict=True)
        for form in filter(row.get, forms)
    }


@dataclass(frozen=True)
class Bench:
    command: Path
    ours: Path
    peer: Path
    folder: Path
    ranks: list[int]
    # Where None, each table has its own.
    collectives: str | None
    # Whether oxccl keeps its defaults where the others need a `share`.
    our_defaults: bool
    vllm_kernel: Path | None

    def run(self, library: Path, name: str, ranks: int, flags: str, **variables: int) -> Run:
        """Return the library's run. A wrong result or a failure ends the program."""
        path = self.folder / f"{name}-{ranks}.json"
        command = [self.command, "bench", "--ranks", ranks, "-T", 30, "--json", path]
        words = [*map(str, command), "--library", str(library), *flags.split()]
        environment = {key: value for key, value in os.environ.items() if key != "NCCL_MAX_CTAS"}
        environment |= {key: str(value) for key, value in variables.items()}
        log = path.with_suffix(".log")
        with log.open("w") as output:
            if subprocess.run(words, env=environment, stdout=output, stderr=output).returncode:
                raise SystemExit(f"{' '.join(words)} failed:\n{log.read_text()[-1500:]}")
        run: Run = json.loads(path.read_text())["runs"][0]
        return run

    def run_ours(self, name: str, ranks: int, flags: str, **variables: int) -> Run:
        settings = {} if self.our_defaults else share(ranks)
        return self.run(self.ours, f"{name}-ours", ranks, flags, **settings | variables)

    def run_peer(self, name: str, ranks: int, flags: str, **variables: int) -> Run:
        return self.run(self.peer, f"{name}-peer", ranks, flags, **share(ranks) | variables)

    def run_both(self, name: str, ranks: int, flags: str, **variables: int) -> tuple[Run, Run]:
        ours = self.run_ours(name, ranks, flags, **variables)
        return ours, self.run_peer(name, ranks, flags, **variables)
