"""Training steps of an MLP of 537 million parameters: under DDP, FSDP2 and a pipeline."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from ranks import Rank
from steps_timing import Measurement, milliseconds, normal, samples
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
from torch.nn.parallel import DistributedDataParallel
from torch_world import device

# With so few samples, the step mostly communicates.
LAYERS, WIDTH, SAMPLES_A_RANK = 8, 8192, 16
TOLERANCE = 1e-3

STAGES_A_RANK, LAYERS_A_STAGE, STAGE_WIDTH = 2, 4, 4096
MICROBATCHES, SAMPLES_A_MICROBATCH = 8, 2048


def make_model(layers: int, width: int, seed: int = 0) -> nn.Sequential:
    torch.manual_seed(seed)
    linears = [nn.Linear(width, width, device=device()) for _ in range(layers)]
    for linear in linears:
        # With the default weights the signal fades, and the loss would hardly depend on gradients.
        nn.init.xavier_uniform_(linear.weight)
    return nn.Sequential(*(nn.Sequential(linear, nn.Tanh()) for linear in linears))


def train(rank: Rank, title: str, model: nn.Module) -> Measurement:
    torch.manual_seed(1 + rank.index)
    batch = normal(SAMPLES_A_RANK, WIDTH).float()
    target = batch.flip(-1).tanh()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, foreach=False)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        output = model(batch)
        nn.functional.mse_loss(output, target).backward()
        optimizer.step()
        return output

    return Measurement(title, {"": milliseconds(rank, step)}, samples(step()), TOLERANCE)


def ddp(rank: Rank) -> Iterator[Measurement]:
    model = DistributedDataParallel(make_model(LAYERS, WIDTH), gradient_as_bucket_view=True)
    yield train(rank, "DDP", model)


def fsdp2(rank: Rank) -> Iterator[Measurement]:
    model = make_model(LAYERS, WIDTH)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device().type, mesh_dim_names=("shards",))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    yield train(rank, "FSDP2", model)


def pipeline(rank: Rank) -> Iterator[Measurement]:
    count = STAGES_A_RANK * rank.count
    stages = [
        PipelineStage(make_model(LAYERS_A_STAGE, STAGE_WIDTH, at).bfloat16(), at, count, device())
        for at in range(rank.index, count, rank.count)
    ]
    schedule = ScheduleInterleaved1F1B(stages, MICROBATCHES, loss_fn=nn.functional.mse_loss)
    torch.manual_seed(0)
    batch = normal(MICROBATCHES * SAMPLES_A_MICROBATCH, STAGE_WIDTH)
    inputs = [batch] if rank.index == 0 else []
    target = batch.flip(-1).tanh() if rank.index == rank.count - 1 else None

    def step() -> None:
        for stage in stages:
            stage.submod.zero_grad()
        schedule.step(*inputs, target=target)

    time = milliseconds(rank, step)
    # The first stage's gradient has crossed every link, both ways, and no library has added to it.
    gradient = next(stages[0].submod.parameters()).grad
    yield Measurement("Interleaved 1F1B", {"": time}, samples(gradient), 0)
