"""A learnt likelihood p(s′ | recent observations and actions, θ), and the θ that maximises it.

It is conditional on each transition's own past, so the simulator's state never has to be set, and
simulations need not visit states as often as the real system did. θ is scaled to −1 to 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from foresail.backend.runtime import compute_weighted_mean, take
from foresail.core.timestep import Array
from foresail.networks.layers import MLP
from foresail.ops.soap import make_soap
from foresail.sysid.simulation import Stream

_UPDATE_COUNT, _BATCH_SIZE, _HIDDEN = 3000, 256, (128, 128)
_CANDIDATE_COUNT, _ASCENT_STEPS = 16, 80
_INITIAL_BLUR = 0.5
_DEGREES_OF_FREEDOM = 4.0  # Of Student's t. Contacts make errors heavy-tailed.


class Transitions(NamedTuple):
    inputs: np.ndarray
    change: np.ndarray
    """s′ − s"""
    values: np.ndarray

    @classmethod
    def of(cls, stream: Stream, action_lags: int, observation_lags: int) -> Transitions:
        rows = np.flatnonzero(~stream.is_first[1:])
        start = np.maximum.accumulate(stream.is_first * np.arange(len(stream.is_first)))[rows]
        current, parts = stream.observation[rows], []
        for lag in range(action_lags + 1):
            is_known = (rows - lag >= start)[:, None]
            parts += [stream.action[np.maximum(rows - lag, 0)] * is_known, is_known]
        for lag in range(1, observation_lags + 1):
            parts.append(current - stream.observation[np.maximum(rows - lag, start)])
        inputs = np.concatenate([current, *parts], axis=1, dtype=np.float32)
        return cls(inputs, stream.observation[rows + 1] - current, stream.values[rows])

    def standardize(self, reference: Transitions) -> Transitions:
        def scale(values: np.ndarray, known: np.ndarray) -> np.ndarray:
            deviation = known.std(axis=0)
            return (
                (values - known.mean(axis=0)) / np.where(deviation > 0, deviation, np.inf)
            ).astype("f4")

        return Transitions(
            scale(self.inputs, reference.inputs), scale(self.change, reference.change), self.values
        )


def compute_loss(
    network: MLP, inputs: Array, change: Array, theta: Array, blur: ArrayLike = 0.0
) -> jax.Array:
    """Return each transition's negative log-likelihood, as a mean over the observation's values.

    `blur` is added to the scales of the errors, which smooths the loss as a function of θ.
    """
    theta = jnp.broadcast_to(theta, (len(inputs), theta.shape[-1]))
    mean, scale = jnp.split(network(jnp.concatenate([inputs, 2 * theta], axis=-1)), 2, axis=-1)
    log_scale = jnp.log(jnp.exp(8 * jax.nn.sigmoid(scale + 1) - 6.5) + blur)
    squares = ((change - mean) * jnp.exp(-log_scale)) ** 2 / _DEGREES_OF_FREEDOM
    return (log_scale + (_DEGREES_OF_FREEDOM + 1) / 2 * jnp.log1p(squares)).mean(axis=-1)


@jax.jit
def train_network(data: Transitions, count: jax.Array, key: jax.Array) -> MLP:
    """Learn from the first `count` transitions."""
    sizes = (data.inputs.shape[1] + data.values.shape[1], _HIDDEN, 2 * data.change.shape[1])
    network, optimizer = MLP(*sizes, key, activation="silu", output_gain=0.1), make_soap(4e-3)

    def update(index: jax.Array, carry: tuple) -> tuple:
        batch = take(
            data, jax.random.randint(jax.random.fold_in(key, index), (_BATCH_SIZE,), 0, count)
        )
        gradients = jax.grad(lambda x: compute_loss(x, *batch).mean())(carry[0])
        updates, state = optimizer.update(gradients, carry[1])
        return optax.tree.add_scale(carry[0], 1 - index / _UPDATE_COUNT, updates), state

    return jax.lax.fori_loop(0, _UPDATE_COUNT, update, (network, optimizer.init(network)))[0]


@jax.jit
def estimate_parameters(
    network: MLP, data: Transitions, weight: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the most likely θ for transitions of one system, and their mean loss with it."""

    def compute_mean_loss(theta: jax.Array, blur: ArrayLike = _INITIAL_BLUR) -> jax.Array:
        losses = compute_loss(network, data.inputs, data.change, theta, blur)
        return compute_weighted_mean(losses, weight)

    shape = (_CANDIDATE_COUNT, data.values.shape[1])
    candidates = jax.random.uniform(key, shape, jnp.float32, -1, 1)
    theta = candidates[jax.lax.map(compute_mean_loss, candidates).argmin()]
    optimizer = optax.adam(optax.exponential_decay(0.15, _ASCENT_STEPS, 0.02), b1=0.7, b2=0.9)

    def update(index: jax.Array, carry: tuple) -> tuple:
        blur = _INITIAL_BLUR * 1e-3 ** (index / _ASCENT_STEPS)
        gradient = jax.grad(compute_mean_loss)(carry[0], blur)
        updates, state = optimizer.update(gradient / (jnp.linalg.norm(gradient) + 1e-12), carry[1])
        return jnp.clip(carry[0] + updates, -1, 1), state

    theta = jax.lax.fori_loop(0, _ASCENT_STEPS, update, (theta, optimizer.init(theta)))[0]
    return theta, compute_mean_loss(theta, 0.0)
