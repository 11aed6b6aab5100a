"""Checks under real HIP what the stand-in models: hip_rules.py LIBRARY [SCENARIO]...

Each scenario runs in two new processes, with a GPU each.
"""

import ctypes
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_void_p
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier

NON_BLOCKING = 1
HIGH_PRIORITY = -1
NOT_READY = 600
INT32, SUM = 2, 0
ONE = c_size_t(1)
# The emulator is slow, so only a wait this long counts as a hang.
HUNG_AFTER_SECONDS = 40
# For the library's threads to do harm in.
HEAD_START_SECONDS = 1


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


class Rank:
    def __init__(self, library: str, rank: int, ids: "Queue[bytes]", barrier: Barrier) -> None:
        self.rank, self.ids, self.barrier = rank, ids, barrier
        self.runtime = ctypes.CDLL("libamdhip64.so.6")
        self.library = ctypes.CDLL(library)
        self.call("hipSetDevice", rank)
        self.stream = self.make("hipStreamCreateWithFlags", NON_BLOCKING)
        self.word = self.make("hipMalloc", c_size_t(8))
        self.comm = self.init()

    def call(self, name: str, *arguments: object) -> None:
        code = getattr(self.runtime if name.startswith("hip") else self.library, name)(*arguments)
        assert code == 0, f"rank {self.rank}: {name} gave {code}"

    def make(self, name: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self.call(name, byref(handle), *arguments)
        return handle

    def init(self) -> c_void_p:
        unique = UniqueId()
        if self.rank == 0:
            self.call("ncclGetUniqueId", byref(unique))
            self.ids.put(bytes(unique))
        else:
            unique = UniqueId.from_buffer_copy(self.ids.get())
        return self.make("ncclCommInitRank", 2, unique, self.rank)

    def pass_word(self, name: str, stream: c_void_p) -> None:
        self.call(name, self.word, ONE, INT32, 1 - self.rank, self.comm, stream)

    def double_word(self) -> None:
        self.call("ncclAllReduce", self.word, self.word, ONE, INT32, SUM, self.comm, self.stream)

    def finish(self, stream: c_void_p) -> None:
        while self.runtime.hipStreamQuery(stream) == NOT_READY:
            time.sleep(0.01)
        self.call("hipStreamSynchronize", stream)

    def capture(self, enqueue: Callable[[], None]) -> c_void_p:
        graph = c_void_p()
        self.call("hipStreamBeginCapture", self.stream, 0)
        enqueue()
        self.call("hipStreamEndCapture", self.stream, byref(graph))
        return graph


def registering_holds_up_no_stream(own: Rank) -> None:
    waiting, unrelated = (own.make("hipStreamCreateWithFlags", 0) for _ in range(2))
    size = c_size_t(1 << 20)
    buffer, handle = own.make("ncclMemAlloc", size), c_void_p()
    if own.rank == 1:
        own.pass_word("ncclRecv", waiting)
    for step in ("ncclCommRegister", "ncclCommDeregister"):
        own.barrier.wait()
        if own.rank == 0:
            rest = (buffer, size, byref(handle)) if handle.value is None else (handle,)
            own.call(step, own.comm, *rest)
        own.barrier.wait()
        time.sleep(HEAD_START_SECONDS)
        own.call("hipMemsetD8Async", buffer, 0, ONE, unrelated)
        own.finish(unrelated)
    own.barrier.wait()
    if own.rank == 0:
        own.pass_word("ncclSend", waiting)
    own.finish(waiting)


def a_linear_capture_stays_linear(own: Rank) -> None:
    calls, other = 6, own.make("hipMalloc", c_size_t(8))

    def enqueue() -> None:
        own.call("hipMemsetD32Async", own.word, own.rank, ONE, own.stream)
        for _ in range(calls):
            own.double_word()
            own.call("hipMemsetD32Async", other, 0, ONE, own.stream)

    graph, counts = own.capture(enqueue), [c_size_t() for _ in range(3)]
    own.call("hipGraphGetRootNodes", graph, None, byref(counts[0]))
    own.call("hipGraphGetNodes", graph, None, byref(counts[1]))
    own.call("hipGraphGetEdges", graph, None, None, byref(counts[2]))
    roots, nodes, edges = (count.value for count in counts)
    assert (roots, nodes, edges) == (1, 2 * calls + 5, nodes - 1), (roots, nodes, edges)
    sources = (c_void_p * edges)()
    own.call("hipGraphGetEdges", graph, sources, (c_void_p * edges)(), byref(counts[2]))
    assert len(set(sources)) == edges, "the graph forks"

    executable, result = own.make("hipGraphInstantiateWithFlags", graph, c_size_t(0)), c_int()
    for _ in range(2):
        own.call("hipGraphLaunch", executable, own.stream)
        own.call("hipMemcpyDtoHAsync", byref(result), own.word, c_size_t(4), own.stream)
        own.finish(own.stream)
        assert result.value == 1 << (calls - 1), result


def the_reaper_spoils_no_capture(own: Rank) -> None:
    other = own.init()
    own.double_word()
    own.finish(own.stream)

    def release() -> None:
        own.call("ncclCommDestroy", other)
        time.sleep(HEAD_START_SECONDS)

    own.capture(release)


def init_does_not_queue_behind_a_receive(own: Rank) -> None:
    for priority in (0, HIGH_PRIORITY):
        stream = own.make("hipStreamCreateWithPriority", NON_BLOCKING, priority)
        if own.rank == 1:
            own.pass_word("ncclRecv", stream)
        own.init()
        if own.rank == 0:
            own.pass_word("ncclSend", stream)
        own.finish(stream)


# Each with its hardware queues: the first needs one for each stream, and the last shares one.
SCENARIOS = {
    scenario.__name__: (scenario, queues)
    for scenario, queues in [
        (registering_holds_up_no_stream, 8),
        (a_linear_capture_stays_linear, 4),
        (the_reaper_spoils_no_capture, 4),
        (init_does_not_queue_behind_a_receive, 1),
    ]
}


def run_rank(name: str, library: str, rank: int, ids: "Queue[bytes]", barrier: Barrier) -> None:
    scenario, queues = SCENARIOS[name]
    os.environ["GPU_MAX_HW_QUEUES"] = str(queues)
    scenario(Rank(library, rank, ids, barrier))
    barrier.wait()


def passes(name: str, library: str) -> bool:
    context = multiprocessing.get_context("spawn")
    shared = (context.Queue(), context.Barrier(2))
    ranks = [context.Process(target=run_rank, args=(name, library, it, *shared)) for it in (0, 1)]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + HUNG_AFTER_SECONDS
    for rank in ranks:
        rank.join(max(0, deadline - time.monotonic()))
    codes = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
    print(f"{name}: {'ok' if codes == [0, 0] else f'FAILED, with exit codes {codes}'}", flush=True)
    return codes == [0, 0]


if __name__ == "__main__":
    sys.exit(not all([passes(name, sys.argv[1]) for name in sys.argv[2:] or SCENARIOS]))
