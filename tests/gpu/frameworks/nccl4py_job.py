"""Check NVIDIA's nccl4py, unmodified, on the library that LD_PRELOAD names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nccl.core as nccl
import ranks
import torch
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
    start,
)

opened: list[nccl.Communicator] = []


def abort() -> None:
    for comm in opened:
        comm.abort()


@contextmanager
def communicator(rank: Rank) -> Iterator[nccl.Communicator]:
    unique_id = nccl.UniqueId.from_bytes(rank.share(lambda: bytes(nccl.get_unique_id())))
    comm = nccl.Communicator.init(rank.count, rank.index, unique_id, nccl.NCCLConfig())
    opened.append(comm)
    yield comm
    settle(rank)
    error = comm.get_async_error()
    rank.check(error == 0, f"the communicator has the error {error!r}")
    opened.pop().destroy()


def in_window(
    comm: nccl.Communicator, values: torch.Tensor
) -> tuple[torch.Tensor, nccl.RegisteredWindowHandle]:
    tensor = nccl.torch.empty(len(values), dtype=values.dtype).copy_(values)
    return tensor, comm.register_window(tensor, nccl.WindowFlag.COLL_SYMMETRIC)


def probes(rank: Rank) -> None:
    library = nccl.get_version().libnccl
    preloaded = Path(os.environ["LD_PRELOAD"]).resolve()
    rank.check(library.path.resolve() == preloaded, f"nccl4py found {library}")
    a_host = rank.count // rank.hosts
    host, local = divmod(rank.index, a_host)
    with communicator(rank) as comm:
        found = vars(comm.properties) | {
            "world": comm.team_world,
            "lsa": comm.team_lsa,
            "rail": comm.team_rail,
            "first on this host": comm.team_rank_to_world(comm.team_lsa, 0),
        }
        expected = {
            "rank": rank.index,
            "n_ranks": rank.count,
            "cuda_dev": device().index,
            "device_api_support": True,
            "host_rma_support": True,
            "n_lsa_teams": rank.hosts,
            "world": nccl.NCCLTeam(rank.count, rank.index, 1),
            "lsa": nccl.NCCLTeam(a_host, local, 1),
            "rail": nccl.NCCLTeam(rank.hosts, host, a_host),
            "first on this host": host * a_host,
        }
        for name, value in expected.items():
            rank.check(found[name] == value, f"{name} is {found[name]}, not {value}")
        if rank.index == 0:
            ranks.report(f"{library}: {comm.properties}")
        total = mine(rank, MEDIUM)
        comm.allreduce(total, total, nccl.SUM)
        expect(rank, "all-reduce", total, stacked(range(rank.count), MEDIUM).sum(0))


def parameters(rank: Rank) -> None:
    values, level = dict(nccl.params), os.environ["NCCL_DEBUG"]
    rank.check(values.get("NCCL_DEBUG") == level, f"NCCL_DEBUG is not {level} in {values}")
    rank.check("NCCL_NO_SUCH_SETTING" not in nccl.params, "an unknown name has a value")
    if rank.index == 0:
        nccl.dump_params()


def puts(rank: Rank) -> None:
    """Every rank puts its input into its own row on every rank, on the NULL stream."""
    everyone = range(rank.count)
    with communicator(rank) as comm:
        source, _ = in_window(comm, blank(LARGE))
        target, window = in_window(comm, blank(rank.count * LARGE + 1))
        for salt, count in enumerate(COUNTS):
            source[:count] = mine(rank, count, salt=salt)
            settle(rank)
            with nccl.group():
                for peer in everyone:
                    comm.put_signal(source[:count], peer, window, rank.index * count)
            comm.wait_signal([nccl.WaitSignalDesc(peer) for peer in everyone])
            expected = torch.cat([stacked(everyone, count, salt=salt).flatten(), blank(1).cpu()])
            expect(rank, f"puts of {count}", target[: len(expected)], expected)


def puts_in_a_graph(rank: Rank) -> None:
    """Data goes round the ring, and a bare signal says that the next may come."""
    before, after = (rank.index - 1) % rank.count, (rank.index + 1) % rank.count
    with communicator(rank) as comm:
        source, _ = in_window(comm, blank(MEDIUM))
        target, window = in_window(comm, blank(MEDIUM))
        copy, graph = blank(MEDIUM), torch.cuda.CUDAGraph()

        def step() -> None:
            stream = torch.cuda.current_stream().cuda_stream
            comm.put_signal(source, after, window, stream=stream)
            comm.wait_signal(nccl.WaitSignalDesc(before), stream=stream)
            copy.copy_(target)
            comm.signal(before, stream=stream)
            comm.wait_signal(nccl.WaitSignalDesc(after), stream=stream)

        settle(rank)
        step()
        with torch.cuda.graph(graph):
            step()
        for salt in range(3):
            source.copy_(mine(rank, MEDIUM, salt=salt))
            graph.replay()
            expect(rank, f"replay {salt}", copy, sample(before, MEDIUM, salt=salt))
        graph.reset()


def device_communicator(rank: Rank) -> None:
    with communicator(rank) as comm:
        team = comm.team_lsa
        resources = nccl.LsaBarrierRequirement(team, 3), nccl.LLA2ARequirement(2, 64, 16)
        requirements = nccl.NCCLDevCommRequirements(lsa_barrier_count=8, resources=resources)
        made = comm.create_dev_comm(requirements)
        (barrier, slots), inner = made.resource_handles, made.dev_comm
        found = inner.rank, inner.n_ranks, inner.lsa_rank, inner.lsa_size
        found += barrier.n_barriers, slots.n_slots
        expected = rank.index, rank.count, team.rank, team.n_ranks, 3, 128
        rank.check(found == expected, f"ranks, sizes and counts are {found}, not {expected}")
        rank.check(barrier.buf_handle != slots.buf_handle, "two resources share a buffer")
        made.close()


SCENARIOS = (probes, parameters, puts, puts_in_a_graph, device_communicator)

if __name__ == "__main__":
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    ranks.main(ranks.Job(SCENARIOS, start, abort))
