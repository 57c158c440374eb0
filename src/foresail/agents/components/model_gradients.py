"""An action's value by a short, differentiable rollout of the world model (Heess et al. 2015).

A critic's gradient in the action is a by-product of its fit. A model's is supervised by every
dimension of the next observation, so it is accurate after fewer steps.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from foresail.agents.components.model_rollouts import compute_trust
from foresail.agents.components.model_training import ModelState
from foresail.agents.components.settings import unwrap
from foresail.models.network import Network
from foresail.networks.normalizer import Inputs

_HORIZON = 3


def compute_lookahead_value(
    model: ModelState,
    member: jax.Array,
    actor: Network,
    compute_q_value: Callable[[Inputs, jax.Array], jax.Array],
    gamma: float | jax.Array,
    inputs: Inputs,
    action: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Return Σ γʲ·r_j + γᴴ·Q(s_H, π(s_H)) after `action`, and the weight that it deserves.

    The rollout follows one member's mean, so noise lowers the weight as error does.
    """
    network, calibration = model.network.select_member(member), unwrap(model.calibration)

    def run_step(carry: tuple, _: None) -> tuple[tuple, tuple]:
        inputs, action, discount = carry
        step = network.predict(0, model.delta, inputs, action)
        action = jnp.tanh(actor.head(actor.trunk(step.inputs))[:, : action.shape[-1]])
        carry = (step.inputs, action, discount * gamma**step.duration * (1 - step.termination))
        return carry, (discount * step.rewards[0], step.variance)

    carry = (inputs, action, jnp.ones(len(action), jnp.float32))
    (inputs, action, discount), (rewards, variances) = jax.lax.scan(
        run_step, carry, length=_HORIZON
    )
    error = (variances + jnp.maximum(calibration.error, 0)).sum(axis=0)
    weight = jax.lax.stop_gradient(compute_trust(calibration, error))
    return rewards.sum(axis=0) + discount * compute_q_value(inputs, action), weight
