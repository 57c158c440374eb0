"""Learning from a fresh rollout: chunks with stored memory, minibatches and epochs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from foresail.agents.components.settings import MinibatchSettings, RolloutSettings, unwrap
from foresail.backend.runtime import select, take
from foresail.backend.sharding import shard_arrays
from foresail.core.timestep import Batch, Metrics
from foresail.networks.normalizer import Normalizer


def split_into_chunks[Tree](settings: RolloutSettings, steps: Tree) -> Tree:
    """Reshape arrays [T, N, ...] to [L, ⌈T / L⌉ · N, ...]. Padding has weight zero."""
    length = 1 if settings.memory == "none" else unwrap(settings.chunk_length)

    def split_array(array: jax.Array) -> jax.Array:
        if padding := -len(array) % length:
            array = jnp.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1))
        chunks = array.reshape(len(array) // length, length, *array.shape[1:])
        return chunks.swapaxes(0, 1).reshape(length, len(chunks) * array.shape[1], *array.shape[2:])

    return jax.tree.map(split_array, steps)


def run_minibatch_epochs[Carry, Tree](
    settings: MinibatchSettings,
    step: Callable[[Carry, Tree], tuple[Carry, Metrics]],
    carry: Carry,
    samples: Tree,
    key: jax.Array,
) -> tuple[Carry, Metrics]:
    """Run `step` on each minibatch of chunks of `samples`, in each epoch; average its metrics."""
    chunks = split_into_chunks(settings, samples)
    length, count = jax.tree.leaves(chunks)[0].shape[:2]
    minibatch_count = min(max(round(count * length / unwrap(settings.batch_size)), 1), count)
    size = count // minibatch_count
    # The data is new each time, so fixed permutations at a random offset mix as well as a shuffle.
    generator = np.random.default_rng(0)
    epochs = range(unwrap(settings.epochs))
    permutations = [generator.permutation(count)[: minibatch_count * size] for _ in epochs]
    offset = (jax.random.uniform(key, dtype=jnp.float32) * count).astype(jnp.int32)

    def run_minibatch(carry: Carry, indices: jax.Array) -> tuple[Carry, Metrics]:
        minibatch = take(chunks, jnp.s_[:, (indices + offset) % count])
        return step(carry, shard_arrays(minibatch, axis=1))

    indices = jnp.asarray(np.reshape(permutations, (-1, size)).astype(np.int32))
    carry, metrics = jax.lax.scan(run_minibatch, carry, indices)
    return carry, jax.tree.map(jnp.nanmean, metrics)


def get_rollout_normalizer(normalizer: Normalizer, rollout: Batch) -> Normalizer:
    """Return the statistics with which a rollout was collected, or its own if there were none.

    An untrained policy hardly depends on its input, so that exception keeps learning on-policy.
    """
    totals = [moments.total for moments in normalizer.moments.values()]
    if not totals:
        return normalizer
    return select(totals[0] == 0, normalizer.update_statistics(rollout), normalizer)
