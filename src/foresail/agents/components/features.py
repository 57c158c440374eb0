"""From settings and observations to a trunk's features, for every built-in agent."""

import dataclasses

import jax
import jax.numpy as jnp

from foresail.agents.components.settings import NetworkSettings
from foresail.backend.runtime import take
from foresail.core.errors import UsageError, make_unknown_name_error
from foresail.core.spaces import Spec
from foresail.models.network import Trunk
from foresail.networks.encoder import Architecture
from foresail.networks.normalizer import Inputs, Normalizer

ARRAY_SETTINGS = (
    *(field.name for field in dataclasses.fields(Architecture)),
    *(
        "normalize_observations",
        "normalize_rewards",
        "critic_only",
        "critics",
        "dueling",
        "stochastic",
    ),
    *(
        "models",
        "model_hidden",
        "model_activation",
        "reward_models",
        "outcome_hidden",
        "latent",
        "latent_size",
    ),
)
"""The settings that decide the shapes of trained weights, or their meaning."""


def make_architecture(settings: NetworkSettings) -> Architecture:
    names = (field.name for field in dataclasses.fields(Architecture))
    return Architecture(**{name: getattr(settings, name) for name in names})


def make_normalizer(settings: NetworkSettings, spec: Spec) -> Normalizer:
    return Normalizer.start(spec.observations, settings.normalize_observations)


def validate_policy_inputs(spec: Spec, critic_only: tuple[str, ...] = ()) -> None:
    for key in critic_only:
        if not any(leaf.is_under((key,)) for leaf in spec.observations):
            names = (leaf.name for leaf in spec.observations)
            raise make_unknown_name_error("critic_only key", key, names)
    if not spec.visible(critic_only):
        raise UsageError(f"critic_only={list(critic_only)} leaves nothing for the actor to see.")


def compute_query_features(trunk: Trunk, inputs: Inputs, action: jax.Array | None) -> jax.Array:
    """Return the features of a user's batch, which a memory reads as one episode from its start."""
    if not trunk.layers:
        return trunk(inputs)
    if action is None:
        raise UsageError("A critic with memory needs the episode's actions too.")
    inputs, action = take((inputs, action), jnp.s_[:, None])
    return trunk.unroll(inputs, action, jnp.zeros(action.shape[:2], bool))[0][:, 0]
