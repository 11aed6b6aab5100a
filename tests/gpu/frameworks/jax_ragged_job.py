"""Check JAX's ragged all-to-all on symmetric memory, on the library that LD_PRELOAD names.

XLA has three ways to run it. With TF_CPP_VMODULE=ragged_all_to_all_thunk=3 it logs which it took.
"""

import jax
import numpy as np
import ranks
from jax import lax
from jax_job import AXIS, ROWS, mesh, sample, spread, start
from ranks import Rank

# Each rank sends each rank, itself included, two slices of fewer rows than this. Some are empty.
SLICES_A_PEER, MOST_ROWS, COLUMNS = 2, 40, 1024
UNWRITTEN = 96


def exchange(
    rows: jax.Array, offsets: jax.Array, sizes: jax.Array, targets: jax.Array
) -> jax.Array:
    # XLA puts without asking whether the peer has filled its output. The sizes wait for that.
    output, sizes = lax.optimization_barrier((rows + UNWRITTEN, sizes))
    arriving = lax.all_to_all(sizes, AXIS, 0, 0, tiled=True)
    return lax.ragged_all_to_all(rows, output, offsets, sizes, targets, arriving, axis_name=AXIS)


def problem(count: int, run: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Return every rank's inputs and result, with a rank's part after another's."""
    sizes = np.random.default_rng(run).integers(1, MOST_ROWS, (count, count, SLICES_A_PEER))
    sizes[0, 1, run % SLICES_A_PEER] = 0
    rows = sample((count, count * SLICES_A_PEER * MOST_ROWS, COLUMNS), np.float32) + run
    offsets, targets, expected = np.zeros_like(sizes), np.zeros_like(sizes), rows + UNWRITTEN
    sent, received = [0] * count, [0] * count
    for at, size in np.ndenumerate(sizes):
        source, target, _ = at
        offsets[at], targets[at] = sent[source], received[target]
        expected[target, targets[at] :][:size] = rows[source, offsets[at] :][:size]
        sent[source] += size
        received[target] += size
    tables = [table.ravel().astype(np.int32) for table in (offsets, sizes, targets)]
    return [np.concatenate(rows), *tables], np.concatenate(expected)


def check(rank: Rank, options: dict[str, object]) -> None:
    jitted = jax.jit(
        jax.shard_map(exchange, mesh=mesh(), in_specs=ROWS, out_specs=ROWS),
        compiler_options=options,
    )
    for run in range(3):
        inputs, expected = problem(rank.count, run)
        (shard,) = jitted(*(spread(each, ROWS) for each in inputs)).addressable_shards
        wrong = np.count_nonzero(np.asarray(shard.data) != expected[shard.index])
        rank.check(wrong == 0, f"run {run}: {wrong} wrong")


def stores_to_windows(rank: Rank) -> None:
    check(rank, {"xla_gpu_experimental_ragged_all_to_all_use_barrier_with_nccl": True})


def puts(rank: Rank) -> None:
    options = {
        "xla_gpu_ragged_all_to_all_mode": "COLLECTIVES_SYMMETRIC_MEMORY",
        "xla_gpu_experimental_ragged_all_to_all_use_barrier_with_nccl": False,
        "xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback": True,
    }
    check(rank, options)


def device_kernel(rank: Rank) -> None:
    options = {
        "xla_gpu_experimental_ragged_all_to_all_use_device_kernel": True,
        "xla_gpu_experimental_enable_nccl_symmetric_buffers": True,
    }
    check(rank, options)


if __name__ == "__main__":
    ranks.main(ranks.Job((puts, stores_to_windows, device_kernel), start))
