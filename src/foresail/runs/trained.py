"""A trained critic and world model as plain JAX functions, in the environment's own units."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from foresail.agents.components.actor_critic import State
from foresail.agents.components.model_training import ModelState
from foresail.agents.components.settings import unwrap
from foresail.backend.runtime import take
from foresail.core.errors import UsageError
from foresail.core.spaces import Spec
from foresail.networks.normalizer import Inputs
from foresail.runs.observations import read_observation
from foresail.runs.run_config import RunConfig


def _normalize_actions(spec: Spec, action: object) -> jax.Array:
    return jnp.asarray(
        spec.actions.unscale(jax.tree.map(jnp.asarray, action, is_leaf=_is_list)), "f4"
    )


def _is_list(value: object) -> bool:
    return isinstance(value, list)


def make_critic_function(run_config: RunConfig, state: object) -> Callable[..., jax.Array]:
    def critic(observation: object, action: object = None) -> jax.Array:
        """V(observation) or Q(observation, action), for one observation or a batch.

        To a critic with memory, the batch is one episode from its start.
        """
        leaves, count = read_observation(observation, run_config.spec.observations, jnp)
        normalized = None if action is None else _normalize_actions(run_config.spec, action)
        values = run_config.agent.value(state, leaves, normalized)
        return values if count else values[0]

    return critic


class ModelRollout(NamedTuple):
    """[members, steps, ...]: what each member predicts after each action."""

    observations: jax.Array | dict[str, jax.Array]
    rewards: jax.Array
    terminations: jax.Array
    """The probability that the episode ends there."""


class TrainedModel:
    """The ensemble world model of a run."""

    def __init__(self, run_config: RunConfig, state: State) -> None:
        if not isinstance(getattr(state, "model", None), ModelState):
            raise UsageError("This run has no world model. Train with steve, or with an expansion.")
        self._spec, self._state, self._model = run_config.spec, state, unwrap(state.model)

    def rollout(self, observation: object, actions: object) -> ModelRollout:
        """Predict the result of a sequence of actions [steps, ...] from one observation.

        Observations come as an array, or as a dictionary by path. A category is a one-hot estimate.
        To a model with memory, `observation` is the first of an episode.
        """
        spec, normalizer, model = self._spec, self._state.policy.normalizer, self._model
        leaves, count = read_observation(observation, spec.observations, jnp)
        if count is not None:
            raise UsageError("rollout takes one observation. Use jax.vmap for a batch.")
        normalized = _normalize_actions(spec, actions)

        def roll_out_member(index: int) -> tuple:
            def predict_step(carry: tuple[Inputs, jax.Array], action: jax.Array) -> tuple:
                inputs, network = carry[0], model.network
                features, memory = network.step_memory(inputs, action[None], carry[1])
                prediction = network.predict(index, model.delta, inputs, action[None], features)
                outcome = (prediction.inputs, prediction.rewards.mean(0), prediction.termination)
                return (prediction.inputs, memory), take(outcome, 0)

            memory = jnp.zeros((1, model.network.memory_width), jnp.float32)
            return jax.lax.scan(predict_step, (normalizer(leaves), memory), normalized)[1]

        members = [roll_out_member(index) for index in range(len(model.network.dynamics))]
        inputs, rewards, terminations = jax.tree.map(lambda *parts: jnp.stack(parts), *members)
        for leaf in spec.observations:
            if leaf.kind == "continuous":
                inputs[leaf.name] = normalizer.restore(leaf, inputs[leaf.name])
        observations = inputs if spec.observations[0].path else inputs["observation"]
        return ModelRollout(observations, rewards * self._state.reward_scale.value, terminations)
