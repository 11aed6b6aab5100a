"""What the timed steps share: a clock, random weights, and the record of a measurement."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from ranks import Rank
from torch_world import device, settle

WARM_UPS, LOOPS = 2, 7
SAMPLES = 128


@dataclass
class Measurement:
    title: str
    # By what follows the title. The whole step has the empty name.
    ms: dict[str, float]
    # Values that depend on every transfer of the step, and how far they may be from those under
    # another library, which adds in another order.
    result: list[float]
    tolerance: float


def milliseconds(rank: Rank, step: Callable[[], object], steps_a_loop: int = 1) -> float:
    """Return the median time of a step, from the ranks' common start until the last has ended."""
    times = []
    for _ in range(WARM_UPS + LOOPS):
        settle(rank)
        began = time.perf_counter()
        for _ in range(steps_a_loop):
            step()
        settle(rank)
        times.append(time.perf_counter() - began)
    return statistics.median(times[WARM_UPS:]) * 1e3 / steps_a_loop


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, device=device())


def weights(inputs: int, outputs: int) -> torch.Tensor:
    """Return a matrix that keeps the scale of what it multiplies."""
    return normal(inputs, outputs).mul_(inputs**-0.5)


def samples(tensor: torch.Tensor) -> list[float]:
    values = tensor.detach().flatten()
    # An odd stride, so that they do not all lie in one column.
    return values[:: len(values) // SAMPLES | 1].float().tolist()
