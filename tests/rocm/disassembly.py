"""Checks the AMD machine code in a built library. `make test` runs it.

The embedded kernels are too long to follow, so small probes over the same headers show that each
fence is in the right place. Then faults are planted in those headers, and each must be caught.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import code_object
import rules
from code_object import CodeObject
from families import Family, family_of

HERE = Path(__file__).resolve().parent
KERNELS = HERE.parents[1] / "kernels-hip"


@dataclass(frozen=True)
class Fault:
    """An edit of the platform headers, and the complaint that it must cause."""

    complaint: str
    old: str
    new: str
    shows_on: Callable[[Family], bool] = lambda _: True


BARRIER = "__builtin_amdgcn_s_barrier();"
HOSTCALL_BUFFER = "((const u64*)__builtin_amdgcn_implicitarg_ptr())[10]"
FLUSH = "__atomic_store_n((OX_GLOBAL u32*)at, 1, __ATOMIC_RELAXED);"
DRAIN = '("s_waitcnt vmcnt(0)"'
VOLATILE_LINES = "for (u32 i = 0; i < Count; ++i) packs[i] = *(volatile OX_GLOBAL Pack*)at[i];"
HALF_LINES = "store_relaxed(at, line.low), store_relaxed(at + 8, line.high);"
FAULTS = [
    Fault("publish: no release", "write_back();", ""),
    Fault("arrive: no release", "write_back();", ""),
    Fault("no flush", FLUSH, ""),
    Fault("no flush", f"write_back();\n        {FLUSH}", FLUSH),
    Fault("consume: no acquire", "(at), __ATOMIC_ACQUIRE", "(at), __ATOMIC_RELAXED"),
    Fault("in flight", DRAIN, '(""', lambda family: family.targets == "gfx90a"),
    Fault("a line in flight", DRAIN, '(""', lambda family: family.store_scope == "sc0 sc1"),
    Fault(
        "in flight",
        '__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");',
        "",
        lambda family: family.wave == 32,
    ),
    Fault(
        "narrow copies",
        "__builtin_nontemporal_store(pack, (OX_GLOBAL Pack*)at);",
        "for (u32 i = 0; i < 4; ++i) ((volatile OX_GLOBAL u32*)at)[i] = pack[i];",
    ),
    Fault("not polled together", "load_present(at, packs);", VOLATILE_LINES),
    Fault("not polled together", 'loads "s_wait', 'loads "; '),
    Fault("not polled together", '", off ', '", off ; '),
    Fault("not sent together", "store_at_once(at, __builtin_bit_cast(Pack, line));", HALF_LINES),
    Fault("overwritten", "s_nop 1", "", lambda family: family.store_scope == "sc0 sc1"),
    *(
        Fault(complaint, old, old.replace("kFencesPolls", "0"), lambda family: family.fences_polls)
        for complaint, old in [
            ("poll_word: a poll does not acquire", "kFencesPolls ? load_acquire"),
            ("poll_lines: a poll does not acquire", "(kFencesPolls) __builtin_amdgcn_fence"),
            ("released", "(kFencesPolls) write_back"),
        ]
    ),
    Fault("scratch", BARRIER, BARRIER + "volatile u32 words[64]; words[id()] = 0;"),
    Fault("hostcall", BARRIER, BARRIER + f'asm volatile("" :: "s"({HOSTCALL_BUFFER}));'),
    Fault("PCIe", "SCOPE_DEVICE", "SCOPE_SYSTEM", lambda family: bool(family.system_atomic)),
    Fault("PCIe", "__scoped_atomic_exchange_n", "__scoped_atomic_fetch_add"),
    Fault("wave size", "kWave = ", "kWave = 2 * "),
]


def compile_probes(like: CodeObject, fault: Fault | None = None) -> CodeObject:
    with tempfile.TemporaryDirectory() as scratch:
        headers, output = Path(shutil.copytree(KERNELS, f"{scratch}/include")), Path(scratch, "out")
        for header in headers.glob("*_amd.h"):
            if fault:
                header.write_text(header.read_text().replace(fault.old, fault.new))
        code_object.run(
            *(code_object.CLANG, "-x", "hip", "-std=c++20", "-O2", "-fno-strict-aliasing"),
            *("--offload-device-only", "--no-gpu-bundle-output", "-nogpulib", "-nogpuinc"),
            *(f"--offload-arch={like.target}", f"-mcode-object-version={like.version}"),
            *(f"-I{headers}", HERE / "probes.hip", "-o", output),
        )
        return code_object.read(output.read_bytes())


def complaints_about(code: CodeObject) -> list[str]:
    found = [*rules.of_library_kernels(code), *rules.of_probes(compile_probes(code))]
    # HIP 6 loads version 5 for an exact target; generic targets need version 6.
    if code.version != (6 if code.target.endswith("generic") else 5):
        found.append(f"wrong code object version, {code.version}")
    return [f"{code.target}: {complaint}" for complaint in found]


def if_unnoticed(code: CodeObject, fault: Fault) -> list[str]:
    if any(fault.complaint in each for each in rules.of_probes(compile_probes(code, fault))):
        return []
    return [f"{code.target}: nothing noticed {fault.old!r} becoming {fault.new!r}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    images = list(code_object.embedded_in(parser.parse_args().library))
    if not images:
        if "gfx" in (os.environ.get("OXCCL_GPU_TARGETS") or "gfx"):
            raise SystemExit("the library holds no AMD code objects")
        print("disassembly: SKIPPED, since OXCCL_GPU_TARGETS names no AMD target")
        return 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        built = list(pool.map(code_object.read, images))
        one_of_each = {family_of(code.target): code for code in built}
        planted = [
            pool.submit(if_unnoticed, code, fault)
            for family, code in one_of_each.items()
            for fault in FAULTS
            if fault.shows_on(family)
        ]
        checks = [pool.submit(complaints_about, code) for code in built]
        complaints = [complaint for job in checks + planted for complaint in job.result()]
    targets = " ".join(code.target for code in built)
    print("\n".join(complaints) or f"disassembly: {targets} pass; {len(planted)} faults caught")
    return 1 if complaints else 0


if __name__ == "__main__":
    sys.exit(main())
