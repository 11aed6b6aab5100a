"""Trains with unmodified TensorFlow for ROCm on one GPU, then on two, and compares the weights."""

import ctypes

# Loaded after TensorFlow, the LLVM that conda-forge's HIP shares would bind to TensorFlow's own.
ctypes.CDLL("libamdhip64.so.6")

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from training import GPUS, RATE, SAMPLES, STEPS, judge, problem  # noqa: E402


def train(strategy: tf.distribute.Strategy) -> tuple[list[float], list[list[np.ndarray]]]:
    """Return the loss at each step, and each replica's last weights."""
    first, inputs, targets = problem()
    with strategy.scope():
        weights = [tf.Variable(layer) for layer in first]
        optimizer = tf.keras.optimizers.legacy.SGD(RATE)

    def share(context: tf.distribute.experimental.ValueContext) -> list[tf.Tensor]:
        count, index = context.num_replicas_in_sync, context.replica_id_in_sync_group
        return [tf.constant(np.split(whole, count)[index]) for whole in (inputs, targets)]

    def replica_step(inputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            hidden = tf.reduce_sum(inputs[:, :, None] * weights[0], 1)
            errors = tf.reduce_sum(hidden * hidden * weights[1], 1) - targets
            loss = tf.reduce_sum(errors * errors) * (1 / SAMPLES)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    batch = strategy.experimental_distribute_values_from_function(share)
    step = tf.function(lambda: strategy.reduce("SUM", strategy.run(replica_step, batch), None))
    losses = [float(step()) for _ in range(STEPS)]
    copies = zip(*map(strategy.experimental_local_results, weights), strict=True)
    return losses, [[layer.numpy() for layer in replica] for replica in copies]


def main() -> None:
    # It would turn products into Square, which this wheel compiles at run time, with ROCm's tools.
    tf.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
    gpus = [gpu.name for gpu in tf.config.list_logical_devices("GPU")]
    assert len(gpus) == GPUS, gpus
    _, [alone] = train(tf.distribute.OneDeviceStrategy(gpus[0]))
    losses, replicas = train(tf.distribute.MirroredStrategy(gpus))
    judge(losses, alone, replicas)


if __name__ == "__main__":
    main()
