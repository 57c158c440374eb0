"""The interface by which the trainer collects rollouts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from foresail.agents import Agent
from foresail.backend.runtime import FlatPyTree
from foresail.core.spaces import Spec
from foresail.core.timestep import Batch, TimeStep, make_policy_input
from foresail.envs.info_totals import InfoSums
from foresail.envs.vector import EnvCall


class Driver(ABC):
    continuous = False
    """Whether `restore` also restores the environments' states."""

    @property
    def has_backlog(self) -> bool:
        """Whether another rollout is waiting for the learner."""
        return False

    def stop(self) -> None:  # noqa: B027
        """Stop stepping the environments."""

    def __init__(self, agent: Agent, spec: Spec) -> None:
        assert agent.rollout_length is not None
        self.agent, self.spec, self.length = agent, spec, agent.rollout_length
        self._policy_inputs = agent.policy_inputs(spec)

    @property
    @abstractmethod
    def timestep(self) -> TimeStep:
        """The environments' current time step."""

    @property
    def example(self) -> TimeStep:
        """A time step with the structure, shapes and types of every other."""
        return self.timestep

    def prepare(self, policy: FlatPyTree) -> Batch | None:
        """Start compiling for a policy of these shapes, and return a rollout's, if known."""
        return None

    @abstractmethod
    def collect(
        self, policy: FlatPyTree, step: int, budget: int, stop: Callable[[int], bool]
    ) -> Batch | None:
        """Collect a rollout from the run's `step`. It ends early after `budget` steps or `stop`."""

    @property
    @abstractmethod
    def saved(self) -> object:
        """The driver's part of a checkpoint."""

    @abstractmethod
    def restore(self, saved: Any) -> None:
        """Continue from a pytree like `saved`."""

    @abstractmethod
    def take_info_sums(self) -> InfoSums:
        """Return the sums of `info` over the episodes that ended since the last call."""

    @abstractmethod
    def call_envs(self, call: EnvCall) -> list[object]:
        """Return the result of `call` on each environment."""

    def take_metrics(self) -> dict[str, float]:
        return {}

    def _act(
        self,
        policy: FlatPyTree,
        memory: jax.Array,
        visible: tuple[dict[str, jax.Array], jax.Array | None],
        is_last: jax.Array,
        key: jax.Array,
    ) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
        """Act on the `visible` observation and mask, and clear the memory where an episode ends."""
        inputs = make_policy_input(self._policy_inputs, self.spec.actions, *visible)
        action, memory, extras = self.agent.act(policy.tree, memory, inputs, key)
        return action.astype(jnp.float32), jnp.where(is_last[:, None], 0, memory), extras
