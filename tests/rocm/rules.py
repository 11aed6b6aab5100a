"""What a code object's instructions and metadata must show. Each rule yields its complaints."""

import re
from collections.abc import Iterator
from itertools import pairwise

from code_object import CodeObject, Kernel
from families import BARRIER, WIDE_LOAD, WIDE_STORE, Family, family_of

ORDERS_MEMORY = re.compile(r"global_|flat_|buffer_|s_wait|s_barrier")
ANY_WAITS = r"(s_wait.*\n)*"
# For constants and shared memory alone.
SCALAR_WAITS = r"(s_waitcnt lgkmcnt\(\d+\)\n)*"
# Where nothing is stored after a barrier, the compiler lets the barrier's own wait do.
ANY_BARRIER = rf"({BARRIER}\nbuffer_gl0_inv\n{ANY_WAITS})?"
# The branch that reports a damaged counter, which begins by halting the rank.
ANY_FAILURE = r"(global_atomic_swap.*\n(.*\n)*)?"
# The blocks of a channel meet by adding to a word of their own GPU, in these kernels alone.
ARRIVAL = r"global_atomic_add_(x2|u64) .*"
# For a profiler, the blocks of any launch count their ends in such a word.
END_COUNT = r"global_atomic_inc(_u32)? .*"
MEETING_KERNELS = ("ncclKernel_Schedule", "ncclKernel_Generic", "arrive")
# Only load_pack and store_pack, which move the bulk data, ask not to be cached.
STREAMING = re.compile(r"\b(nt|slc|th:TH_(LOAD|STORE)_NT)\b")
# Fewer in flight would leave a link idle.
PACKS_PER_TILE = 8


def memory_order(kernel: Kernel) -> str:
    return "".join(f"{each}\n" for each in kernel.instructions if ORDERS_MEMORY.match(each))


def in_a_row(kernel: Kernel, complaint: str, steps: list[str]) -> Iterator[str]:
    """Only waits, and instructions that touch no global memory, may come between the steps."""
    pattern = ANY_WAITS.join(f"^{step}\n" for step in steps)
    if not re.search(pattern, memory_order(kernel), re.MULTILINE):
        yield f"{kernel.name}: {complaint}: expected {' ; '.join(steps)}"


def write_backs_complete(kernel: Kernel, family: Family) -> Iterator[str]:
    """A write-back is asynchronous, so a post right after it could overtake the data."""
    for write_back in family.write_back:
        pattern = f"^{write_back}\n((?!{family.wait_for_stores})s_wait.*\n)*global_store"
        if re.search(pattern, memory_order(kernel), re.MULTILINE):
            yield f"{kernel.name}: a store does not wait for the write-back before it"


def copies_are_wide(kernel: Kernel) -> Iterator[str]:
    streaming = [each for each in kernel.instructions if STREAMING.search(each)]
    for wide in (WIDE_LOAD, WIDE_STORE):
        if sum(bool(re.fullmatch(wide, each)) for each in streaming) < PACKS_PER_TILE:
            yield f"{kernel.name}: narrow copies: expected {PACKS_PER_TILE} streaming {wide}"


def lines_are_polled(kernel: Kernel, family: Family, peers: int) -> Iterator[str]:
    """A line is one access that bypasses the caches, and no peer's waits for another's."""
    polls = f"^({family.poll_line}\n){{{peers}}}{family.wait_for_loads}$"
    if not re.search(polls, "\n".join(kernel.instructions), re.MULTILINE):
        yield f"{kernel.name}: lines are not polled together: expected {polls!r}"


def lines_are_sent(kernel: Kernel, family: Family, count: int) -> Iterator[str]:
    if family.fences_polls:
        released = [*family.write_back, family.wait_for_stores, family.post_line]
        yield from in_a_row(kernel, "lines are not sent together, or released", released * count)
        return
    lines = f"^({family.post_line}\n{SCALAR_WAITS}){{{count}}}"
    if not re.search(lines, memory_order(kernel), re.MULTILINE):
        yield f"{kernel.name}: lines are not sent together: expected {count} of {family.post_line}"


def polls_acquire(kernel: Kernel, family: Family) -> Iterator[str]:
    """Branches may lie between a poll and its acquire, and the polls on their other sides too."""
    poll, (invalidate, *_) = f"({family.poll}|{family.poll_line})", family.invalidate
    stale = rf"^{poll}\n((s_wait.*|{poll})\n)*(?!s_wait|{poll}|{invalidate})"
    if family.fences_polls and re.search(stale, memory_order(kernel), re.MULTILINE):
        yield f"{kernel.name}: a poll does not acquire"


def needs_no_help(kernel: Kernel, family: Family) -> Iterator[str]:
    """Scratch is slow to set up, and hostcall and system-scope atomics need PCIe atomics."""
    scratch = kernel.field("private_segment_fixed_size")
    if scratch != "0" or kernel.field("uses_dynamic_stack") != "false":
        yield f"{kernel.name}: uses scratch memory, {scratch} bytes of it fixed"
    if kernel.field("vgpr_spill_count") != "0":
        yield f"{kernel.name}: spills {kernel.field('vgpr_spill_count')} vector registers"
    if "hidden_hostcall_buffer" in kernel.metadata:
        yield f"{kernel.name}: uses hostcall"
    for atomic in {each for each in kernel.instructions if re.match(r"\w+_atomic_", each)}:
        # Where the scope does not show, the exchange on a rank's own halt word is the only other.
        is_arrival = kernel.name in MEETING_KERNELS and re.fullmatch(ARRIVAL, atomic)
        is_marked = family.system_atomic is not None and family.system_atomic in atomic
        is_count = is_arrival or re.fullmatch(END_COUNT, atomic)
        if is_marked or not (is_count or atomic.startswith("global_atomic_swap_")):
            yield f"{kernel.name}: may need PCIe atomics: {atomic}"


def wide_stores_keep_their_data(kernel: Kernel) -> Iterator[str]:
    """The compiler does not know that assembly stores, so it leaves no gap for the hazard."""
    for store, after in pairwise(kernel.instructions):
        if re.fullmatch(WIDE_STORE + "sc0 sc1", store) and after != "s_nop 1":
            yield f"{kernel.name}: a line's registers may be overwritten by {after}"


def of_every_kernel(code: CodeObject, family: Family) -> Iterator[str]:
    for kernel in code.kernels.values():
        yield from needs_no_help(kernel, family)
        yield from write_backs_complete(kernel, family)
        yield from wide_stores_keep_their_data(kernel)
        yield from polls_acquire(kernel, family)
        if kernel.field("wavefront_size") != str(family.wave):
            yield f"{kernel.name}: wrong wave size: expected {family.wave}"


def of_library_kernels(code: CodeObject) -> Iterator[str]:
    family = family_of(code.target)
    yield from of_every_kernel(code, family)
    for name in ("Simple", "Direct", "Schedule", "P2p", "ShortP2p", "Generic"):
        kernel = code.kernels[f"ncclKernel_{name}"]
        yield from in_a_row(kernel, "no release", family.release)
        *drain, flush = family.flush
        if name == "ShortP2p":
            flush = ANY_BARRIER + flush
        yield from in_a_row(kernel, "no flush", [*drain, flush])
        yield from in_a_row(kernel, "no acquire", family.acquire)
        if name != "ShortP2p":
            yield from copies_are_wide(kernel)
    for what, wanted in (("no release", family.release), ("no acquire", family.acquire)):
        yield from in_a_row(code.kernels["ncclKernel_ShortRemote"], what, wanted)
    # With no cache to write back, the wait before the barrier is all that an arrival needs.
    for name in ("Schedule", "Generic") if family.write_back else ():
        arrival = [*family.write_back, family.wait_for_stores, ARRIVAL]
        yield from in_a_row(code.kernels[f"ncclKernel_{name}"], "no release", arrival)
    for name in ("OneShot", "Ll"):
        kernel = code.kernels[f"ncclKernel_{name}"]
        yield from lines_are_polled(kernel, family, 8 if name == "OneShot" else 4)
        # A header is two lines.
        yield from lines_are_sent(kernel, family, 2)
    for name in code.kernels:
        if not name.startswith("ncclKernel_"):
            yield f"{name}: trace tools would count it as compute; start its name with ncclKernel_"


def of_probes(code: CodeObject) -> Iterator[str]:
    family, probes = family_of(code.target), code.kernels
    yield from of_every_kernel(code, family)
    yield from in_a_row(probes["publish"], "no release", [WIDE_STORE, *family.release])
    arrival = [WIDE_STORE, *family.write_back, family.wait_for_stores, ARRIVAL]
    yield from in_a_row(probes["arrive"], "no release", arrival)
    flushed = [WIDE_STORE, *family.flush, *family.release]
    yield from in_a_row(probes["publish_over_pcie"], "no flush", flushed)
    yield from in_a_row(probes["consume"], "no acquire", [*family.acquire, ANY_FAILURE + WIDE_LOAD])
    early = "the barrier leaves accesses in flight"
    yield from in_a_row(
        probes["finish_writing"], early, [WIDE_STORE, family.wait_for_stores, BARRIER]
    )
    yield from in_a_row(
        probes["finish_reading"], early, [WIDE_LOAD, family.wait_for_loads, BARRIER]
    )
    sent = [family.post_line, family.wait_for_stores, BARRIER]
    yield from in_a_row(probes["finish_sending"], "the barrier leaves a line in flight", sent)
    yield from lines_are_polled(probes["poll_lines"], family, 8)
    yield from lines_are_sent(probes["send_lines"], family, 8)
    yield from copies_are_wide(probes["copy"])
    if any(each.startswith("s_trap") for each in probes["wave_size"].instructions):
        yield "wrong wave size: kWave is not the compiler's"
