"""A world model's predictions against an episode that it has not learnt from."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from foresail.agents.components.model_training import ModelState
from foresail.backend.runtime import take
from foresail.evaluation.trace import EpisodeTrace, name_series
from foresail.networks.normalizer import Inputs, Normalizer
from foresail.runs.migrations import Json

_MAX_HORIZON, _DRAWN_SEGMENTS = 20, 6


def check_model(state: Any, trace: EpisodeTrace) -> Json | None:
    """Return the error by horizon, and segments of real and predicted observations.

    An error is an RMS, in standard deviations of the observations. `constant_errors` are those of
    predicting no change.
    """
    model, (action, observation) = state.model, trace.get_arrays()
    normalizer, length = state.policy.normalizer, len(action)
    if length < 2 or any(leaf.name not in observation for leaf in normalizer.leaves):
        return None
    horizon = min(_MAX_HORIZON, length - 1)
    predict = jax.jit(_predict_from_each_step, static_argnums=4)
    real, predicted, restored = jax.device_get(
        predict(model, normalizer, observation, action, horizon)
    )
    # Step t, for t ≥ 1, is predicted from the latest earlier multiple of the horizon.
    steps = np.arange(1, min(_DRAWN_SEGMENTS * horizon + 1, length))
    index = ((steps - 1) % horizon, (steps - 1) // horizon * horizon)
    leaves = [leaf for leaf in normalizer.leaves if leaf.name in restored]
    traces = [
        {"step": steps.tolist()} | name_series((leaf, values[leaf.name]) for leaf in leaves)
        for values in (take(observation, steps), take(restored, index))
    ]

    def compute_errors(estimates: np.ndarray) -> list[float]:
        squares = ((estimates[h - 1, :-h] - real[h:]) ** 2 for h in range(1, horizon + 1))
        return [float(np.sqrt(x.mean())) for x in squares]

    constant_errors = compute_errors(np.broadcast_to(real, predicted.shape))
    return {
        "errors": compute_errors(predicted),
        "constant_errors": constant_errors,
        "traces": traces,
    }


def _predict_from_each_step(
    model: ModelState, normalizer: Normalizer, observation: Inputs, action: jax.Array, horizon: int
) -> tuple[jax.Array, jax.Array, Inputs]:
    """Return the states [T, width], their mean continuations [horizon, T, width], and raw ones."""
    network, inputs = model.network, normalizer(observation)
    memory = jnp.zeros((len(action), 0), jnp.float32)
    if network.trunk is not None:
        sequence = take((inputs, action, jnp.zeros(len(action), bool)), jnp.s_[:, None])
        memory = network.trunk.unroll(*sequence)[1][:, 0]

    def predict_step(carry: tuple[Inputs, jax.Array], offset: jax.Array) -> tuple[tuple, Inputs]:
        taken = jnp.roll(action, -offset, axis=0)
        features, memory = network.step_memory(carry[0], taken, carry[1])
        members = range(len(network.dynamics))
        estimates = (
            network.predict(i, model.delta, carry[0], taken, features).inputs for i in members
        )
        mean = jax.tree.map(lambda *parts: sum(parts) / len(parts), *estimates)
        return (mean, memory), mean

    _, predicted = jax.lax.scan(predict_step, (inputs, memory), jnp.arange(horizon))
    leaves = (leaf for leaf in normalizer.leaves if leaf.kind == "continuous" and not leaf.is_fixed)
    restored = {leaf.name: normalizer.restore(leaf, predicted[leaf.name]) for leaf in leaves}
    return network.get_state(inputs), network.get_state(predicted), restored
