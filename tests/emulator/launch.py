"""Runs one command on emulated AMD GPUs, under real HIP, with limits on its time and memory."""

import argparse
import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Model(NamedTuple):
    """What the emulator needs to know of a target."""

    isa: str
    version: int
    pci_device: int
    family: int
    lanes: int
    lds_kib: int


MODELS = {
    "gfx90a": Model("cdna2", 90010, 0x740F, 141, 64, 64),
    "gfx942": Model("cdna3", 90402, 0x74A1, 141, 64, 64),
    # HIP 6.3.3 does not know gfx950, so it is shown a gfx90a: see as_gfx950.c.
    "gfx950": Model("cdna4", 90010, 0x740F, 141, 64, 160),
    "gfx1100": Model("rdna3", 110000, 0x7448, 145, 32, 64),
    "gfx1201": Model("rdna4", 120001, 0x7551, 152, 32, 64),
}
COMPUTE_UNITS = 8
TIMED_OUT, OUT_OF_MEMORY, EMULATOR_FAILED = 124, 125, 126


def configuration(target: str, gpus: int) -> dict[str, object]:
    model = MODELS[target]
    simds = 4 if model.lanes == 64 else 2
    device = {
        "marketing_name": f"Emulated {target}",
        "gpu_id": 1000,
        "unique_id": 1000,
        "hive_id": 1,
        "vendor_id": 0x1002,
        "device_id": model.pci_device,
        "family_id": model.family,
        "gfx_target_version": model.version,
        "wave_front_size": model.lanes,
        "lds_size_kb": model.lds_kib,
        "local_mem_size": 16 << 30,
        "num_shader_engines": 1,
        "num_shader_arrays_per_engine": 1,
        "num_cu_per_sh": COMPUTE_UNITS,
        "simd_per_cu": simds,
        "simd_count": simds * COMPUTE_UNITS,
        "max_waves_per_simd": 32 // simds,
    }
    unit = {
        "num_wf_slots": 32,
        "sgprs_per_wf": 128,
        "vgprs_per_wf": 8 * model.lanes,
        "lds_size_kb": model.lds_kib,
    }
    units = {
        "name": f"cu[0:{COMPUTE_UNITS}]",
        "type": "compute_unit",
        "config": [{"key": key, "value": str(value)} for key, value in unit.items()],
    }
    die = [
        {"name": "l2", "type": "l2_cache"},
        {"name": "cp", "type": "command_processor"},
        {"name": "se0", "type": "shader_engine", "children": [units]},
    ]
    chip = [
        {"name": "vram", "type": "gpu_memory"},
        {"name": "xcd0", "type": "xcd", "children": die},
    ]
    each_unit = [{"var_name": "k", "start": 0, "end": COMPUTE_UNITS}]
    links = ("xcd0.cp.req_[k] -> xcd0.se0.cu[k].cpl", "xcd0.se0.cu[k].req -> xcd0.l2.cpl_[k]")
    return {
        "num_threads": 1,
        "exec_mode": "functional",
        "vm": {"arch": model.isa, "gpu": {"num_gpus": gpus, "device": device}},
        "topology": {
            "root": {"name": "soc", "type": "soc", "children": chip},
            "links": [{"pattern": link, "for_ranges": each_unit, "latency": 1} for link in links],
        },
    }


def descendants(pid: int) -> Iterator[int]:
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, path.read_text().split()):
                yield child
                yield from descendants(child)


def memory_in_use(daemon: int) -> int:
    """Private pages of all our processes, and the files in which the daemon keeps GPU memory.

    An rlimit cannot cap these: HIP reserves terabytes of addresses, and files count for nobody.
    """
    total, files = 0, {}
    for pid in descendants(os.getpid()):
        with contextlib.suppress(OSError):
            pages = Path(f"/proc/{pid}/statm").read_text().split()
            total += (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{daemon}/fd").iterdir():
            with contextlib.suppress(OSError):
                if str(descriptor.readlink()).startswith("/memfd:"):
                    status = descriptor.stat()
                    files[status.st_ino] = status.st_blocks * 512
    return total + sum(files.values())


def kill_descendants() -> None:
    while pids := list(descendants(os.getpid())):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.wait()


def environment(hip: Path, folder: Path) -> dict[str, str]:
    libraries = filter(None, (str(hip / "lib"), os.environ.get("LD_LIBRARY_PATH")))
    return os.environ | {
        "ROCJITSU_RUNTIME_DIR": str(folder),
        "LD_LIBRARY_PATH": ":".join(libraries),
        # The emulator has no preloaded kernel arguments, copy engines or dma-buf sharing.
        "DEBUG_CLR_BLIT_KERNARG_OPT": "0",
        "HSA_ENABLE_SDMA": "0",
        "HSA_ENABLE_IPC_MODE_LEGACY": "1",
        # A HIP that finds no GPU must not pass as the host back end.
        "OXCCL_BACKEND": "hip",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def stopped(status: int, why: str) -> int:
    print(f"launch.py: {why}", file=sys.stderr)
    return status


def run(options: argparse.Namespace, folder: Path) -> int:
    config = folder / "gpus.json"
    config.write_text(json.dumps(configuration(options.target, options.gpus)))
    emulator = [str(options.emulator / "bin/rocjitsu"), "--config", str(config)]
    variables = environment(options.hip.resolve(), folder)
    deadline = time.monotonic() + options.timeout
    daemon = subprocess.Popen([*emulator, "--daemon"], env=variables)
    command, peak = None, 0
    while command is None or command.poll() is None:
        if daemon.poll() is not None:
            return stopped(EMULATOR_FAILED, f"the emulator ended with status {daemon.returncode}")
        if time.monotonic() > deadline:
            return stopped(TIMED_OUT, f"still running after {options.timeout} s")
        peak = max(peak, memory_in_use(daemon.pid) >> 20)
        if peak > options.memory:
            return stopped(OUT_OF_MEMORY, f"{peak} MiB in use, over the cap of {options.memory}")
        if command is None and (folder / "daemon.sock").exists():
            # Ranks spin while they wait, and would take the emulator's share of the CPU.
            attached = ["nice", "-n", "19", *emulator, "--attach", "--", *options.command]
            command = subprocess.Popen(attached, env=variables)
        time.sleep(0.2)
    status = command.returncode if command.returncode >= 0 else 128 - command.returncode
    return stopped(status, f"exit status {status}, with at most {peak} MiB in use")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulator", type=Path, required=True, help="holds bin/rocjitsu")
    parser.add_argument("--hip", type=Path, default=Path(__file__).parents[2] / ".tools/hip")
    parser.add_argument("--target", choices=MODELS, default="gfx942")
    parser.add_argument("--gpus", type=int, default=2)
    parser.add_argument("--timeout", type=int, default=300, metavar="SECONDS")
    parser.add_argument("--memory", type=int, default=6144, metavar="MIB")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    # PR_SET_CHILD_SUBREAPER: a rank whose parent died still counts, and still gets killed.
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    with tempfile.TemporaryDirectory(prefix="oxccl-emulator-") as folder:
        try:
            return run(options, Path(folder))
        finally:
            kill_descendants()


if __name__ == "__main__":
    sys.exit(main())
