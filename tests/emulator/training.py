"""What the TensorFlow and JAX jobs share: a two-layer regression, and the judge of its training.

The layers multiply by broadcasting and summing, since the emulator has no BLAS. The activation
is a square, for which TensorFlow needs no compiler.
"""

import numpy as np

GPUS, STEPS, RATE = 2, 4, 0.01
SAMPLES, INPUTS, HIDDEN = 8, 16, 32


def problem() -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Return the first weights, the inputs and the targets."""
    generator = np.random.default_rng(1)

    def normal(*shape: int) -> np.ndarray:
        return generator.standard_normal(shape, np.float32)

    weights = [normal(INPUTS, HIDDEN) / 4, normal(HIDDEN) / 4]
    return weights, normal(SAMPLES, INPUTS), normal(SAMPLES)


def judge(losses: list[float], alone: list[np.ndarray], replicas: list[list[np.ndarray]]) -> None:
    """Compare each GPU's last weights with those of one GPU that had the whole batch."""
    assert len(losses) == STEPS and losses[-1] < losses[0] / 2, f"no training: {losses}"
    assert len(replicas) == GPUS
    for replica in replicas:
        for ours, first, expected in zip(replica, replicas[0], alone, strict=True):
            np.testing.assert_array_equal(ours, first)
            np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-5, equal_nan=False)
    print(f"weights match on {GPUS} GPUs; the loss fell from {losses[0]:.4f} to {losses[-1]:.4f}")
