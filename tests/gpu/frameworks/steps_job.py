"""Time whole steps under PyTorch, on the library that LD_PRELOAD names, for ../step_time.py."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict

import ranks
import torch
import torch._dynamo  # Optimizers need it. Its seconds are best spent before forking.
from steps_decode import decode
from steps_moe import moe
from steps_timing import Measurement
from steps_training import ddp, fsdp2, pipeline
from torch_world import abort, start, world

STEPS = (decode, moe, ddp, fsdp2, pipeline)
BUDGETS = (None, 8, 16, 32)


def scenario(
    step: Callable[[ranks.Rank], Iterator[Measurement]], blocks: int | None
) -> ranks.Scenario:
    name = f"{step.__name__}_{blocks}_blocks" if blocks else step.__name__

    def run(rank: ranks.Rank) -> None:
        with world(rank, blocks=blocks):
            for found in step(rank):
                finite = torch.tensor(found.result).isfinite().all().item()
                rank.check(finite, f"{found.title}: the result is not finite")
                if rank.index == 0:
                    ranks.report(f"measured {name} {json.dumps(asdict(found))}")
        torch.cuda.empty_cache()

    run.__name__ = name
    return run


if __name__ == "__main__":
    scenarios = [scenario(step, blocks) for step in STEPS for blocks in BUDGETS]
    ranks.main(ranks.Job(scenarios, start, abort, start_method="fork"))
