"""Check vLLM's own NCCL wrapper, PyNcclCommunicator, on the library that LD_PRELOAD names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import ranks
import torch
import torch.distributed as dist
import torch_world
import vllm_import
from ranks import Rank
from torch_world import (
    COUNTS,
    LARGE,
    MEDIUM,
    blank,
    device,
    expect,
    mine,
    sample,
    settle,
    stacked,
    world,
)

pynccl, utilities = vllm_import.load("distributed.device_communicators.pynccl", "utils.nccl")
Communicator = pynccl.PyNcclCommunicator
# Rows on each rank. A rank with no tokens has none.
TOKENS, WIDTH = (81, 0, 20, 57), 64

opened: list[Communicator] = []


def start(rank: Rank) -> int:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch_world.start(rank)
    # vLLM opens the library by its soname, which finds the first one loaded.
    return ranks.all_reduce_address(utilities.find_nccl_library())


def abort() -> None:
    for comm in opened:
        comm.destroy()


@contextmanager
def communicator(rank: Rank) -> Iterator[Communicator]:
    """Provide one that a group on the CPU has started, as in vLLM. It ends by an abort."""
    store = dist.FileStore(str(rank.next_file()))
    dist.init_process_group("gloo", store=store, rank=rank.index, world_size=rank.count)
    opened.append(Communicator(dist.group.WORLD, device()))
    if opened[-1].disabled:
        raise RuntimeError("vLLM could not load the library, or one of its functions")
    yield opened[-1]
    settle(rank)
    opened.pop().destroy()
    dist.destroy_process_group()


def collectives(rank: Rank) -> None:
    with communicator(rank) as comm:
        for dtype in (torch.bfloat16, torch.float32, torch.int64):
            for count in COUNTS:
                size, case = count * rank.count, f"of {count} {dtype}"
                own, inputs = mine(rank, size, dtype), stacked(range(rank.count), size, dtype)
                expect(rank, f"all_reduce {case}", comm.all_reduce(own), inputs.sum(0))
                comm.all_gather(gathered := blank(size, dtype), own[:count])
                expect(rank, f"all_gather {case}", gathered, inputs[:, :count])
                comm.reduce_scatter(part := blank(count, dtype), own)
                expected = inputs.sum(0).chunk(rank.count)[rank.index]
                expect(rank, f"reduce_scatter {case}", part, expected)
                comm.broadcast(own, 1)
                expect(rank, f"broadcast {case}", own, inputs[1])


def uneven_parts(rank: Rank) -> None:
    sizes = list(TOKENS[: rank.count])
    count, own_rows = sum(sizes) * WIDTH, sizes[rank.index]
    whole = mine(rank, count).view(-1, WIDTH)
    # By owner, and then by the rank that the rows are for.
    parts = [each.view(-1, WIDTH).split(sizes) for each in stacked(range(rank.count), count)]
    for_me = [each[rank.index] for each in parts]

    def output(rows: int) -> torch.Tensor:
        return blank(rows * WIDTH).view(rows, WIDTH)

    with communicator(rank) as comm:
        comm.all_gatherv(found := output(sum(sizes)), whole.split(sizes)[rank.index], sizes)
        expect(rank, "all_gatherv", found, torch.cat([each[at] for at, each in enumerate(parts)]))
        comm.reduce_scatterv(found := output(own_rows), whole, sizes)
        expect(rank, "reduce_scatterv", found, sum(for_me))
        comm.scatter(found := output(own_rows), whole, sizes, root=1)
        expect(rank, "scatter", found, for_me[1])
        found = output(own_rows * rank.count)
        comm.all_to_all_single(found, whole, [own_rows] * rank.count, sizes)
        expect(rank, "all_to_all_single", found, torch.cat(for_me))


def pipeline(rank: Rank) -> None:
    with communicator(rank) as comm:
        activations = mine(rank, LARGE)
        if rank.index > 0:
            comm.recv(activations, rank.index - 1)
        if rank.index < rank.count - 1:
            comm.send(activations, rank.index + 1)
        expect(rank, "what the first stage sent", activations, sample(0, LARGE))


def graphs(rank: Rank) -> None:
    """A stream that is bound gets a communicator of its own."""
    with communicator(rank) as comm:
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        comm.bind_stream(side)
        small, large = blank(MEDIUM), blank(LARGE)
        with torch.cuda.graph(graph):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                beside = comm.all_reduce(small)
            total = comm.all_reduce(large)
            torch.cuda.current_stream().wait_stream(side)
        for salt in range(3):
            small.copy_(mine(rank, MEDIUM, salt=salt))
            large.copy_(mine(rank, LARGE, salt=salt))
            graph.replay()
            for found in (beside, total):
                expected = stacked(range(rank.count), len(found), salt=salt).sum(0)
                expect(rank, f"replay {salt} of {len(found)}", found, expected)
        graph.reset()


def sleep_and_wake_up(rank: Rank) -> None:
    with communicator(rank) as comm:
        rank.check(comm.nccl.has_symbol("ncclCommSuspend"), "vLLM would not suspend")
        for salt in range(2):
            settle(rank)
            comm.suspend()
            comm.resume()
            expected = stacked(range(rank.count), LARGE, salt=salt).sum(0)
            expect(rank, "after waking up", comm.all_reduce(mine(rank, LARGE, salt=salt)), expected)


def gin_query(rank: Rank) -> None:
    """vLLM asks PyTorch's communicator, before it uses DeepEP v2."""
    with world(rank):
        kind = utilities.query_nccl_gin_type(dist.group.WORLD)
        rank.check(kind is not None, "the query failed")


SCENARIOS = (collectives, uneven_parts, pipeline, graphs, sleep_and_wake_up, gin_query)

if __name__ == "__main__":
    ranks.main(ranks.Job(SCENARIOS, start, abort, start_method="fork"))
