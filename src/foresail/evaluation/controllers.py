"""A user's controller, or a trained policy, acting on time steps."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from foresail.core.actions import nest_leaves
from foresail.core.errors import RunError, UsageError
from foresail.core.spaces import Spec
from foresail.core.timestep import TimeStep
from foresail.envs.imports import get_callable, import_source
from foresail.runs.policy import Policy

type EpisodeController = Callable[[object, np.ndarray], object]
"""Maps an observation and its action mask to an action, during one episode."""
type ControllerFactory = Callable[[], EpisodeController]


def make_controller_factory(controller: Any) -> ControllerFactory:
    """`controller` is a `Policy`, a class, a function, or the `FILE.py:NAME` of one."""
    if isinstance(controller, Policy):
        return lambda: _PolicyController(controller)
    if isinstance(controller, str):
        source, _, name = controller.rpartition(":")
        if not source:
            raise UsageError(f"A controller is named as FILE.py:NAME; got {controller!r}.")
        controller = get_callable(import_source(source), name, f"controller in {source}:")
    if not callable(controller):
        raise UsageError(f"A controller is a class or a function; got {controller!r}.")

    def start_episode() -> EpisodeController:
        function = controller() if inspect.isclass(controller) else controller
        if not callable(function):
            raise UsageError(f"The controller {controller.__name__} needs __call__(observation).")
        return lambda observation, mask: function(observation)

    return start_episode


class _PolicyController:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._memory = policy, policy.initial_memory()

    def __call__(self, observation: object, mask: np.ndarray) -> object:
        action, self._memory = self._policy.act(observation, self._memory, action_mask=mask)
        return action


class Controllers:
    """One controller for each environment, made anew for each episode."""

    def __init__(
        self, factory: ControllerFactory, spec: Spec, action_noise: float = 0.0, seed: int = 0
    ) -> None:
        """`action_noise` is in half-ranges, or for a choice the probability of a random one."""
        self._factory, self._actions, self._noise = factory, spec.actions, action_noise
        self._generator = np.random.default_rng(seed)
        self._instances: dict[int, EpisodeController] = {}
        self._leaves = spec.visible()
        # Randomisation moves an observation that is no dictionary under the key `observation`.
        self._depth = int(
            self._leaves != spec.observations
            and all(leaf.path[:1] == ("observation",) for leaf in self._leaves)
        )

    def act(self, timestep: TimeStep, active: np.ndarray | None = None) -> np.ndarray:
        """Return normalised actions, which are zero where an episode has ended."""
        action = np.zeros((len(timestep.first), self._actions.size), np.float32)
        for i in np.flatnonzero(
            ~timestep.last if active is None else active & ~timestep.last
        ).tolist():
            if timestep.first[i]:
                self._instances[i] = self._factory()
            parts = [
                (x, np.array(timestep.observation[x.name][i], x.dtype)[()]) for x in self._leaves
            ]
            mask = np.asarray(timestep.action_mask[i])
            action[i] = self._normalize(self._instances[i](nest_leaves(parts, self._depth), mask))
            if self._noise:
                self._add_noise(action[i], mask)
        return self._actions.clip(action)

    def _normalize(self, action: object) -> np.ndarray:
        actions = self._actions
        try:
            parts = [np.array(x.pick(action), float).reshape(1, x.size) for x in actions.leaves]
            (normalized,) = actions.unscale(actions.nest(parts))
            choices = normalized[actions.continuous :]
            is_valid = (choices % 1 == 0) & (choices >= 0) & (choices < actions.choices)
            if np.isfinite(normalized).all() and is_valid.all():
                return normalized
        except LookupError, TypeError, ValueError:
            pass
        expected = "; ".join(leaf.description for leaf in actions.leaves)
        raise RunError(f"The controller returned {action!r}, but an action is {expected}.")

    def _add_noise(self, action: np.ndarray, mask: np.ndarray) -> None:
        count, choices = self._actions.continuous, self._actions.choices
        action[:count] += self._generator.normal(0, self._noise, count)
        if choices and self._generator.random() < self._noise:
            masks = np.split(mask, np.cumsum(choices[:-1], dtype=int))
            action[count:] = [self._generator.choice(np.flatnonzero(x)) for x in masks]
