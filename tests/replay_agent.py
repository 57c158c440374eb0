"""Agents with replay that are quick to compile."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from tiny import Idle

import foresail


@dataclasses.dataclass(frozen=True, kw_only=True)
class IdleWithReplay(Idle):
    hindsight: str | None = None
    prioritization: float = 0.0
    focus: float = 0.0
    replay_size: int = 40
    updates_per_step: float = 1.0

    def resolve(self, spec):
        return self.with_defaults(rollout_length=8)

    def replay_plan(self, spec):
        return foresail.ReplayPlan(
            size=self.replay_size,
            updates_per_step=self.updates_per_step,
            batch_size=4,
            window=2,
            hindsight=self.hindsight,
            hindsight_focus=self.focus,
            prioritization=self.prioritization,
        )

    def update(self, state, batch, key):
        state, metrics = super().update(state, batch, key)
        return state, metrics | {"priority": abs(batch.timestep.reward[1])}


class ModelState(NamedTuple):
    policy: jax.Array
    model: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelAgent(IdleWithReplay):
    """Its actions, its batches and its two weights each depend on the others."""

    has_world_model = True

    def init(self, key, spec):
        return ModelState(jnp.zeros(1), jnp.zeros(2))

    def act(self, policy, memory, timestep, key):
        return jnp.sin(policy) * jax.random.uniform(key, (len(memory), 1)), memory, {}

    def update_world_model(self, state, batch, key):
        change = jnp.stack([1, batch.timestep.reward.mean()])
        return state._replace(model=state.model + change), {"model_loss": change[1]}

    def update_actor_critic(self, state, batch, key):
        return state._replace(policy=state.policy + state.model[1] + batch.action.mean()), {}
