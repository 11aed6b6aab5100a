"""A tensor-parallel decode step of a model of Llama 3 8B's shape, replayed from a graph."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from ranks import Rank
from steps_timing import Measurement, milliseconds, normal, samples, weights
from torch.nn import functional

LAYERS, HIDDEN, INTERMEDIATE = 32, 4096, 14336
BATCHES = (1, 64, 256)
REPLAYS_A_LOOP = 5
# Rounding the 64 sums of bf16 in another order moves the result by about 2%.
TOLERANCE = 0.05

Block = tuple[torch.Tensor, torch.Tensor]


def shards(rank: Rank) -> list[Block]:
    """Return a block for each layer's attention, which here has no cache, and one for its MLP."""
    widths = [HIDDEN // rank.count, INTERMEDIATE // rank.count] * LAYERS
    return [(weights(HIDDEN, 2 * width), weights(width, HIDDEN)) for width in widths]


def forward(
    blocks: list[Block], state: torch.Tensor, reduce: Callable[[torch.Tensor], object]
) -> torch.Tensor:
    for first, second in blocks:
        gate, values = (functional.rms_norm(state, (HIDDEN,)) @ first).chunk(2, -1)
        part = (gate.sigmoid() * values) @ second
        reduce(part)
        state = state + part
    return state


def replayed(rank: Rank, step: Callable[..., torch.Tensor], *inputs: object) -> tuple[float, list]:
    step(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step(*inputs)
    time = milliseconds(rank, graph.replay, REPLAYS_A_LOOP)
    result = samples(output)
    # NCCL would wait for ever to destroy a communicator that a graph still uses.
    graph.reset()
    return time, result


def decode(rank: Rank) -> Iterator[Measurement]:
    torch.manual_seed(1 + rank.index)
    blocks = shards(rank)
    for batch in BATCHES:
        torch.manual_seed(0)
        state = normal(batch, HIDDEN)
        whole, result = replayed(rank, forward, blocks, state, dist.all_reduce)
        compute, _ = replayed(rank, forward, blocks, state, lambda _: None)
        first = rank.share(str(result).encode).decode()
        rank.check(first == str(result), f"batch {batch}: the result is not rank 0's")
        times = {"": whole, ", in collectives": whole - compute}
        yield Measurement(f"Decode, batch {batch}", times, result, TOLERANCE)
