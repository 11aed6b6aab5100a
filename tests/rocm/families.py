"""The instructions with which each family of GPUs orders memory at system scope.

They follow the memory model tables of LLVM's AMDGPU guide. Each is a pattern for one instruction.
"""

import re
from dataclasses import dataclass

BARRIER = r"s_barrier(_signal .*)?"
WIDE_LOAD = r"global_load_(dwordx4|b128) .*"
WIDE_STORE = r"global_store_(dwordx4|b128) .*"
WORD_LOAD = r"global_load_(dwordx2|b64) .*"
WORD_STORE = r"global_store_(dwordx2|b64) .*"
REGISTER_STORE = r"global_store_(dword|b32) .*"
VMCNT = r"s_waitcnt .*vmcnt\(0\).*"


@dataclass(frozen=True)
class Family:
    targets: str
    wave: int
    # What ends a system-scope load and store.
    load_scope: str
    store_scope: str
    invalidate: tuple[str, ...]
    # Empty where the caches write through.
    write_back: tuple[str, ...] = ()
    wait_for_loads: str = VMCNT
    wait_for_stores: str = VMCNT
    # What marks an atomic as system-scope, where the encoding says.
    system_atomic: str | None = None
    # Whether inboxes may be cached, so that every poll must acquire and every line be released.
    fences_polls: bool = False

    @property
    def poll(self) -> str:
        return WORD_LOAD + self.load_scope

    @property
    def post(self) -> str:
        return WORD_STORE + self.store_scope

    @property
    def poll_line(self) -> str:
        return WIDE_LOAD + self.load_scope

    @property
    def post_line(self) -> str:
        return WIDE_STORE + self.store_scope

    @property
    def release(self) -> list[str]:
        return [*self.write_back, self.wait_for_stores, self.post]

    @property
    def flush(self) -> list[str]:
        """Of a peer's HDP, which the data must have reached."""
        return [*self.write_back, self.wait_for_stores, REGISTER_STORE + self.store_scope]

    @property
    def acquire(self) -> list[str]:
        return [self.poll, self.wait_for_loads, *self.invalidate]


VSCNT = r"s_waitcnt_vscnt null, 0x0"
RDNA_INVALIDATE = ("buffer_gl1_inv", "buffer_gl0_inv")

FAMILIES = [
    Family("gfx90[024689c]|gfx9-generic", 64, "glc", "", ("buffer_wbinvl1_vol",)),
    Family("gfx90a", 64, "glc", "", ("buffer_invl2", "buffer_wbinvl1_vol"), ("buffer_wbl2",)),
    Family(
        "gfx942|gfx950|gfx9-4-generic",
        wave=64,
        load_scope="sc0 sc1",
        store_scope="sc0 sc1",
        invalidate=("buffer_inv sc0 sc1",),
        write_back=("buffer_wbl2 sc0 sc1",),
        system_atomic="sc1",
    ),
    Family("gfx10[13].|gfx10-.-generic", 32, "glc dlc", "", RDNA_INVALIDATE, wait_for_stores=VSCNT),
    Family("gfx11[05].|gfx11-generic", 32, "glc", "", RDNA_INVALIDATE, wait_for_stores=VSCNT),
    Family(
        "gfx120.|gfx12-generic",
        wave=32,
        load_scope="scope:SCOPE_SYS",
        store_scope="scope:SCOPE_SYS",
        invalidate=("global_inv scope:SCOPE_SYS",),
        write_back=("global_wb scope:SCOPE_SYS",),
        wait_for_loads=r"s_wait_loadcnt(_dscnt)? 0x0",
        wait_for_stores=r"s_wait_storecnt(_dscnt)? 0x0",
        system_atomic="scope:SCOPE_SYS",
        fences_polls=True,
    ),
]


def family_of(target: str) -> Family:
    for family in FAMILIES:
        if re.fullmatch(family.targets, target):
            return family
    raise SystemExit(f"{target} needs a row in {__file__}")
