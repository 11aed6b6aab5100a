"""Trains with unmodified JAX for ROCm on one GPU, then on two, and compares the weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from training import GPUS, RATE, STEPS, judge, problem

Weights = list[jax.Array]


def loss(weights: Weights, inputs: jax.Array, targets: jax.Array) -> jax.Array:
    hidden = (inputs[:, :, None] * weights[0]).sum(1)
    return jnp.mean(((hidden * hidden * weights[1]).sum(1) - targets) ** 2)


def step(
    weights: Weights, inputs: jax.Array, targets: jax.Array, axis: str | None = None
) -> tuple[jax.Array, Weights]:
    value, gradients = jax.value_and_grad(loss)(weights, inputs, targets)
    if axis:
        value, gradients = jax.lax.pmean((value, gradients), axis)
    return value, [old - RATE * slope for old, slope in zip(weights, gradients, strict=True)]


def main() -> None:
    gpus = jax.devices("rocm")
    assert len(gpus) == GPUS, gpus
    first, inputs, targets = problem()
    alone, step_alone = jax.device_put(first, gpus[0]), jax.jit(step)
    together = [np.stack([layer] * GPUS) for layer in first]
    step_together = jax.pmap(functools.partial(step, axis="gpus"), "gpus", devices=gpus)
    shares = [np.stack(np.split(whole, GPUS)) for whole in (inputs, targets)]
    losses = []
    for _ in range(STEPS):
        _, alone = step_alone(alone, inputs, targets)
        value, together = step_together(together, *shares)
        losses.append(float(np.asarray(value)[0]))
    replicas = [[np.asarray(layer)[gpu] for layer in together] for gpu in range(GPUS)]
    judge(losses, [np.asarray(layer) for layer in alone], replicas)


if __name__ == "__main__":
    main()
