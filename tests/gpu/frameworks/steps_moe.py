"""A forward step through layers of experts, with tokens dispatched and combined by all-to-all."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from ranks import Rank
from steps_timing import Measurement, milliseconds, normal, samples, weights
from torch.nn import functional

LAYERS, HIDDEN, INTERMEDIATE = 8, 4096, 1024
TOKENS_A_RANK, EXPERTS_A_TOKEN = 2048, 2


def exchange(rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
    output = rows.new_empty(sum(received), HIDDEN)
    dist.all_to_all_single(output, rows, received, sent)
    return output


class Layer:
    """Each rank has one expert."""

    def __init__(self, rank: Rank) -> None:
        self.router = weights(HIDDEN, rank.count)
        self.up, self.down = weights(HIDDEN, INTERMEDIATE), weights(INTERMEDIATE, HIDDEN)

    def __call__(self, state: torch.Tensor) -> torch.Tensor:
        tokens = functional.rms_norm(state, (HIDDEN,))
        scores, experts = (tokens @ self.router).softmax(-1).topk(EXPERTS_A_TOKEN)
        order = experts.flatten().argsort(stable=True)
        counts = functional.one_hot(experts.flatten(), self.router.shape[1]).sum(0)
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts)
        sent, received = torch.stack([counts, arriving]).tolist()

        mine = exchange(tokens[order // EXPERTS_A_TOKEN], sent, received)
        answers = exchange(functional.silu(mine @ self.up) @ self.down, received, sent)
        by_token = answers[order.argsort()].view(-1, EXPERTS_A_TOKEN, HIDDEN)
        return state + (by_token * scores[..., None]).sum(1)


def moe(rank: Rank) -> Iterator[Measurement]:
    torch.manual_seed(1 + rank.index)
    layers, tokens = [Layer(rank) for _ in range(LAYERS)], normal(TOKENS_A_RANK, HIDDEN)

    def forward() -> torch.Tensor:
        state = tokens
        for layer in layers:
            state = layer(state)
        return state

    # No library adds anything here, so the results must be equal.
    yield Measurement("MoE", {"": milliseconds(rank, forward, 2)}, samples(forward()), 0)
