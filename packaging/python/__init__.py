"""oxccl's libraries, headers and command, laid out in this folder as in an installed tree."""

import os
import signal
import sys
from pathlib import Path

PREFIX = Path(__file__).resolve().parent


def main() -> None:
    """Replaces this process with the `oxccl` command."""
    # Python ignores these, and the programs that the command starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    command = str(PREFIX / "bin/oxccl")
    os.execv(command, [command, *sys.argv[1:]])
