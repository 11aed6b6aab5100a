"""Runs the library against a real HIP runtime, with no GPU. `make rocm-test` runs it."""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import code_object
import rules
import tables

UNHANDLED_DEVICE_ERROR = 1


def missing_symbols(folder: Path) -> Iterator[str]:
    """A lookup in HIP also searches the HSA runtime that it needs."""
    hip, hiprtc = (ctypes.CDLL(f"{folder}/lib{name}.so.6") for name in ("amdhip64", "hiprtc"))
    names = [function.name for function in tables.functions((6, 3))]
    for name in names:
        if not hasattr(hiprtc if name.startswith("hiprtc") else hip, name):
            yield f"HIP lacks {name}"
    print(f"looked up {len(names)} symbols")


def unclear_absence(library: Path) -> Iterator[str]:
    """HIP is in the process by now, and on no search path: the library must bind to that copy."""
    os.environ["OXCCL_BACKEND"] = "hip"
    oxccl = ctypes.CDLL(str(library.resolve()))
    oxccl.ncclGetLastError.restype = ctypes.c_char_p
    result = oxccl.ncclCommInitAll(ctypes.byref(ctypes.c_void_p()), 1, None)
    message = oxccl.ncclGetLastError(None).decode()
    parts = ("hip sees no GPU", "driver", "VISIBLE_DEVICES")
    if result != UNHANDLED_DEVICE_ERROR or not all(part in message for part in parts):
        yield f"with no GPU, init gave {result}: {message}"
    print("tried init with no GPU, which must print the error above")


def hiprtc_faults(folder: Path, cargo_test: list[str]) -> Iterator[str]:
    """What hipRTC builds must meet the same rules as the embedded code."""
    with tempfile.TemporaryDirectory() as scratch:
        # Only the test gets HIP's folder, whose other libraries would break cargo.
        runner = json.dumps(["env", f"LD_LIBRARY_PATH={folder}", f"TMPDIR={scratch}"])
        options = ["--config", f"target.'cfg(unix)'.runner={runner}", "--lib"]
        subprocess.run([*cargo_test, *options, "--", "--ignored", "real_hiprtc"], check=True)
        code = code_object.read(Path(scratch, "oxccl-hiprtc.co").read_bytes())
    yield from (f"hipRTC's {code.target}: {each}" for each in rules.of_library_kernels(code))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hip", type=Path, help="where HIP is installed")
    parser.add_argument("library", type=Path)
    parser.add_argument("cargo_test", nargs=argparse.REMAINDER, help="the command for unit tests")
    options = parser.parse_args()
    folder = options.hip.resolve() / "lib"
    if not folder.exists():
        print("real HIP: SKIPPED, since scripts/install-hip needs micromamba")
        return 0

    # The same outcome on a machine that has GPUs.
    os.environ["HIP_VISIBLE_DEVICES"] = "-1"
    faults = [*missing_symbols(folder), *unclear_absence(options.library)]
    faults += hiprtc_faults(folder, options.cargo_test)
    print("\n".join(faults) or "real HIP: symbols, the no-GPU message and hipRTC's code pass")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
