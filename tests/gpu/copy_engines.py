"""Time matmuls beside an all-gather in a window, with and without the zero CTA policy.

    python3 -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 8 \\
        tests/gpu/copy_engines.py build/lib/libnccl.so.2 /path/to/nccl/libnccl.so.2

A step is one all-gather on a side stream and some matmuls, as where FSDP fetches the next layer.
Only rank 0 multiplies, so that its matmuls have the whole GPU even if ranks share one. The other
ranks are then always early, and wait. Shared GPUs need MPS, and NCCL_MULTI_RANK_GPU_ENABLE=1.
"""

import argparse
import ctypes
import os
import statistics
import struct
from collections.abc import Callable

import torch
import torch.distributed as dist

POLICIES = {"default": 0, "zero": 2}
UNSET, MAGIC, VERSION = -(2**31), 0xCAFEBEEF, 22800
UINT8, SYMMETRIC = 1, 1
WIDTH, MATMULS = 8192, 4
WARM_UP_STEPS, TIMED_STEPS = 3, 15


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class DeviceBytes:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }


def config(policy: int, blocks: int) -> bytes:
    """An ncclConfig_t of version 2.28."""
    head = struct.pack("QII4iQ2iQ", 80, MAGIC, VERSION, *[UNSET] * 3, blocks, 0, UNSET, UNSET, 0)
    return head + struct.pack("6i", UNSET, policy, *[UNSET] * 4)


class Gather:
    """An all-gather in place, among the first `ranks` processes."""

    def __init__(
        self, library: ctypes.CDLL, unique: UniqueId, ranks: int, policy: int, size: int
    ) -> None:
        self.library, self.part, self.stream = library, size // ranks, torch.cuda.Stream()
        self.comm, self.buffer, self.window = (ctypes.c_void_p() for _ in range(3))
        # Blocks that fill a shared GPU would stall beside matmuls.
        blocks = 64 // ranks if torch.cuda.device_count() < ranks else UNSET
        rank, ref = dist.get_rank(), ctypes.byref
        self.call("CommInitRankConfig", ref(self.comm), ranks, unique, rank, config(policy, blocks))
        length = ctypes.c_size_t(size)
        self.call("MemAlloc", ref(self.buffer), length)
        self.call("CommWindowRegister", self.comm, self.buffer, length, ref(self.window), SYMMETRIC)
        whole = torch.as_tensor(DeviceBytes(self.buffer.value or 0, size), device="cuda")
        self.parts = whole[: ranks * self.part].view(ranks, self.part)

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self.library, "nccl" + name)(*arguments):
            raise RuntimeError(f"nccl{name} gave {code}")

    def enqueue(self) -> None:
        own = ctypes.c_void_p(self.parts[dist.get_rank()].data_ptr())
        count, stream = ctypes.c_size_t(self.part), ctypes.c_void_p(self.stream.cuda_stream)
        self.call("AllGather", own, self.buffer, count, UINT8, self.comm, stream)

    def fill(self) -> None:
        self.parts.zero_()
        self.parts[dist.get_rank()] = 1 + dist.get_rank()

    def check(self) -> None:
        if not all((part == 1 + rank).all() for rank, part in enumerate(self.parts)):
            raise RuntimeError("the all-gather is wrong")

    def close(self) -> None:
        self.call("CommWindowDeregister", self.comm, self.window)
        self.call("CommDestroy", self.comm)
        self.call("MemFree", self.buffer)


def time_steps(gather: Gather | None, multiply: Callable[[], None]) -> tuple[float, float]:
    """The median milliseconds of a step's matmuls, and of the whole step."""
    main, steps = torch.cuda.current_stream(), []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        began, multiplied, ended = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        began.record()
        if gather:
            gather.stream.wait_stream(main)
            gather.enqueue()
        multiply()
        multiplied.record()
        if gather:
            main.wait_stream(gather.stream)
        ended.record()
        steps.append((began, multiplied, ended))
    torch.cuda.synchronize()
    timed = steps[WARM_UP_STEPS:]
    matmuls, whole = ([step[0].elapsed_time(step[end]) for step in timed] for end in (1, 2))
    return statistics.median(matmuls), statistics.median(whole)


def measure(gather: Gather, multiply: Callable[[], None]) -> str:
    gather.fill()
    gather_alone = time_steps(gather, lambda: None)[1]
    gather.check()
    gather.fill()
    # Before and after, and not on a cold GPU, since its clocks drift as it warms.
    time_steps(None, multiply)
    before = time_steps(None, multiply)[0]
    beside, step = time_steps(gather, multiply)
    gather.check()
    alone = (before + time_steps(None, multiply)[0]) / 2
    slowdown = beside / max(alone, 1e-6)
    return f"{gather_alone:9.3f} {alone:8.3f} {beside:8.3f} {slowdown:8.3f} {step:8.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("libraries", nargs="+", metavar="LIBRARY")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--policies", choices=POLICIES, nargs="+", default=list(POLICIES))
    parser.add_argument("--mebibytes", type=int, default=64, help="of the gathered buffer")
    options = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    if rank == 0:
        left, right, product = torch.randn(3, WIDTH, WIDTH, dtype=torch.bfloat16, device="cuda")
        print("ranks policy  gather ms  matmuls   beside slowdown  step ms library")

    def multiply() -> None:
        for _ in range(MATMULS if rank == 0 else 0):
            torch.mm(left, right, out=product)

    multiply()
    # PyTorch has loaded an NCCL of its own, to which no name of these may bind.
    libraries = {path: ctypes.CDLL(path, os.RTLD_DEEPBIND) for path in options.libraries}
    for ranks in (count for count in options.ranks if count <= dist.get_world_size()):
        for policy in options.policies:
            for path, library in libraries.items():
                unique = UniqueId()
                if rank == 0 and library.ncclGetUniqueId(ctypes.byref(unique)):
                    raise RuntimeError("ncclGetUniqueId failed")
                dist.broadcast(torch.frombuffer(unique, dtype=torch.uint8), 0)
                if rank < ranks:
                    size = options.mebibytes << 20
                    gather = Gather(library, unique, ranks, POLICIES[policy], size)
                    figures = measure(gather, multiply)
                    gather.close()
                if rank == 0:
                    print(f"{ranks:5} {policy:7} {figures} {path}", flush=True)
                dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
