"""Place, await and read the dumps of PyTorch's flight recorder."""

import os
import pickle
import time
from collections.abc import Callable
from pathlib import Path

WAIT_SECONDS = 15


def write_dumps_to(prefix: Path) -> None:
    """PyTorch appends the rank to the prefix."""
    # The variable's new name and its old one.
    for name in ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"):
        os.environ[name] = str(prefix)


def holds_all_reduce(dump: Path) -> bool:
    """Whether the dump is there, is whole, and records an all-reduce."""
    try:
        entries = pickle.loads(dump.read_bytes())["entries"]
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):
        return False
    return any("all_reduce" in entry["profiling_name"] for entry in entries)


def wait_until(holds: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {WAIT_SECONDS} s for {what}")
        time.sleep(0.05)
