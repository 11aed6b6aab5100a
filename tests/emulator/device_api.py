"""Runs the kernels of device_api.hip on two GPUs: device_api.py LIBRARY CODE_OBJECT"""

import ctypes
import multiprocessing
import struct
import sys
from ctypes import byref, c_size_t, c_void_p
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier

from hip_rules import Rank

THREADS, ROUNDS, RANKS = 128, 3, 2
COPY_DEFAULT, SYMMETRIC = 4, 1
DEV_COMM_BYTES = 240


def requirements() -> ctypes.Array[ctypes.c_char]:
    """As our header lays them out for RCCL: an LSA barrier, a hybrid one and a signal."""
    fields = ctypes.create_string_buffer(96)
    struct.pack_into("QII", fields, 0, 96, 0xCAFEBEEF, 23004)
    for offset, value in {36: 1, 40: 1, 60: 1, 64: 1, 72: 1, 92: 0x0CC1DE71}.items():
        struct.pack_into("I", fields, offset, value)
    return fields


def run_rank(library: str, code: str, rank: int, ids: "Queue[bytes]", barrier: Barrier) -> None:
    own, size = Rank(library, rank, ids, barrier), c_size_t(4 * THREADS)
    module, right = own.make("hipModuleLoad", code.encode()), own.make("hipMalloc", size)
    rows, window = own.make("ncclMemAlloc", c_size_t(RANKS * size.value)), c_void_p()
    own.call(
        "ncclCommWindowRegister",
        own.comm,
        rows,
        c_size_t(RANKS * size.value),
        byref(window),
        SYMMETRIC,
    )
    dev_comm = ctypes.create_string_buffer(DEV_COMM_BYTES)
    own.call("ncclDevCommCreate", own.comm, requirements(), dev_comm)
    arguments = (c_void_p * 3)(*map(ctypes.addressof, (dev_comm, window, right)))
    for name in ("barrier_and_store", "put_and_signal"):
        kernel, counts = (
            own.make("hipModuleGetFunction", module, name.encode()),
            (ctypes.c_int * THREADS)(),
        )
        own.call("hipMemcpy", right, counts, size, COPY_DEFAULT)
        barrier.wait()
        own.call(
            "hipModuleLaunchKernel", kernel, 1, 1, 1, THREADS, 1, 1, 0, own.stream, arguments, None
        )
        own.finish(own.stream)
        own.call("hipMemcpy", counts, right, size, COPY_DEFAULT)
        assert set(counts) == {ROUNDS * RANKS}, f"rank {rank}: {name} counted {list(counts)}"
        print(f"rank {rank}: {name} is right", flush=True)
    own.call("ncclDevCommDestroy", own.comm, dev_comm)
    barrier.wait()


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    shared = (context.Queue(), context.Barrier(RANKS))
    ranks = [
        context.Process(target=run_rank, args=(*sys.argv[1:], it, *shared)) for it in range(RANKS)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
