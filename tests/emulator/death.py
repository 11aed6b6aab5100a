"""Kills one of three ranks while the others' kernels wait for it. They must name it, and go on."""

import array
import ctypes
import multiprocessing
import sys
import time
from ctypes import byref, c_int, c_size_t, c_void_p
from multiprocessing.connection import Connection

RANKS, VICTIM = 3, 2
# For the flag-in-data kernel, and for the pipelined one.
COUNTS = (10, 300_000)
INT32, SUM, REMOTE_ERROR, SHRINK_ABORT = 2, 0, 6, 1
HIP_NOT_READY, HIP_COPY_DEFAULT, HIP_NON_BLOCKING = 600, 4, 1


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * 128),)


def check(status: int) -> None:
    assert status == 0, f"a call returned {status}"


def rank_main(library: str, rank: int, count: int, parent: Connection) -> None:
    hip, nccl = ctypes.CDLL("libamdhip64.so.6"), ctypes.CDLL(library)
    nccl.ncclGetLastError.restype = ctypes.c_char_p
    comm, child, stream, buffer = c_void_p(), c_void_p(), c_void_p(), c_void_p()
    size, unique_id = c_size_t(4 * count), UniqueId()

    def start_sum(comm: c_void_p) -> None:
        values = array.array("i", range(rank, rank + count))
        check(hip.hipMemcpy(buffer, values.tobytes(), size, HIP_COPY_DEFAULT))
        check(nccl.ncclAllReduce(buffer, buffer, c_size_t(count), INT32, SUM, comm, stream))

    def check_sum(comm: c_void_p, ranks: int) -> None:
        start_sum(comm)
        result = (ctypes.c_int32 * count)()
        check(hip.hipStreamSynchronize(stream))
        check(hip.hipMemcpy(result, buffer, size, HIP_COPY_DEFAULT))
        assert list(result) == [ranks * i + sum(range(ranks)) for i in range(count)], "wrong sums"

    check(hip.hipSetDevice(rank))
    check(hip.hipStreamCreateWithFlags(byref(stream), HIP_NON_BLOCKING))
    check(hip.hipMalloc(byref(buffer), size))
    if rank == 0:
        check(nccl.ncclGetUniqueId(byref(unique_id)))
        parent.send(bytes(unique_id))
    unique_id = UniqueId.from_buffer_copy(parent.recv())
    check(nccl.ncclCommInitRank(byref(comm), RANKS, unique_id, rank))
    check_sum(comm, RANKS)
    if rank != VICTIM:
        start_sum(comm)
        # Lets the kernel start. The test holds either way.
        time.sleep(0.5)
        assert hip.hipStreamQuery(stream) == HIP_NOT_READY, "the call did not wait"
    parent.send("waiting")
    victim_pid = parent.recv()

    state = c_int()
    while state.value == 0:
        time.sleep(0.05)
        check(nccl.ncclCommGetAsyncError(comm, byref(state)))
    message = nccl.ncclGetLastError(comm).decode()
    assert state.value == REMOTE_ERROR, (state.value, message)
    assert f"pid {victim_pid} " in message and "died" in message, message
    assert hip.hipStreamQuery(stream) == HIP_NOT_READY, "the failed call let its stream go on"
    check(nccl.ncclCommShrink(comm, byref(c_int(VICTIM)), 1, byref(child), None, SHRINK_ABORT))
    check(hip.hipStreamSynchronize(stream))
    check_sum(child, RANKS - 1)
    check(nccl.ncclCommDestroy(child))
    check(nccl.ncclCommAbort(comm))
    print(f"rank {rank} survived: {message}", flush=True)


def run(library: str, count: int) -> None:
    pipes, ranks = [], []
    for rank in range(RANKS):
        ours, theirs = multiprocessing.Pipe()
        arguments = (library, rank, count, theirs)
        ranks.append(multiprocessing.Process(target=rank_main, args=arguments, daemon=True))
        ranks[-1].start()
        theirs.close()
        pipes.append(ours)
    unique_id = pipes[0].recv()
    for pipe in pipes:
        pipe.send(unique_id)
    for pipe in pipes:
        pipe.recv()
    ranks[VICTIM].kill()
    for pipe in pipes[:VICTIM]:
        pipe.send(ranks[VICTIM].pid)
    for survivor in ranks[:VICTIM]:
        survivor.join()
        assert survivor.exitcode == 0, f"a survivor ended with status {survivor.exitcode}"


if __name__ == "__main__":
    for count in COUNTS:
        run(sys.argv[1], count)
