"""Time steps, and the batches that agents learn from."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from foresail.core.actions import Actions
from foresail.core.leaves import Leaf
from foresail.core.spaces import Spec
from foresail.core.stored_names import stored_as

if TYPE_CHECKING:  # Subprocesses that step environments do not import JAX.
    import jax

type Array = jax.Array | np.ndarray

COST = "cost"
"""The key of `info` whose sum over an episode `cost_limit` bounds."""

type Metrics = dict[str, jax.Array]
"""Scalars by name. NaN means that the figure was not measured in this update."""


@stored_as("observation action_mask reward duration first terminated truncated success info")
class TimeStep(NamedTuple):
    """What an environment returns on arrival in a state. The leading axes are [N] or [T, N].

    An episode's last observation is a time step of its own: its reward counts, but no transition
    leaves it. Termination stops bootstrapping; truncation does not; both stop traces.

    The fields have the types that an agent sees. Outside compiled code they may be NumPy arrays.
    """

    observation: dict[str, jax.Array]
    action_mask: jax.Array
    reward: jax.Array
    duration: jax.Array
    first: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    success: jax.Array
    """1 or 0 where the environment reports it, otherwise NaN."""
    info: dict[str, jax.Array]
    """The entries of `info` that the environment's `compute_reward` reads; with a limit, `cost`."""

    @property
    def last(self) -> jax.Array:
        return self.terminated | self.truncated


def apply_observed_mask(spec: Spec, timestep: TimeStep) -> TimeStep:
    """Restrict the action mask [N] to that in the observation, if there is one."""
    if not spec.mask_leaves:
        return timestep
    parts = [timestep.observation[name] for name in spec.mask_leaves]
    flags = [part.reshape(len(part), -1) != 0 for part in parts]
    mask = flags[0].__array_namespace__().concat(flags, axis=1)
    return timestep._replace(action_mask=mask & timestep.action_mask)


def make_policy_input(
    leaves: tuple[Leaf, ...],
    actions: Actions,
    observation: Mapping[str, Array],
    action_mask: Array | None,
) -> TimeStep:
    """Return the time step for `Agent.act`: the same in training as in deployment.

    A deployed policy gets only its `leaves` and the action mask, so the other fields are blank.
    """
    visible = {leaf.name: observation[leaf.name] for leaf in leaves}
    blank = make_blank_timestep(Spec((), actions), len(visible[leaves[0].name]))
    mask = blank.action_mask if action_mask is None else action_mask
    return TimeStep._make((visible, mask, *blank[2:]))


def make_blank_timestep(spec: Spec, count: int) -> TimeStep:
    """Return a time step for `count` environments: zeros, every action legal, duration 1."""
    observation = {x.name: np.zeros((count, *x.shape), x.stored_dtype) for x in spec.observations}
    mask = np.ones((count, spec.actions.mask_size), bool)
    reward, duration, success = (np.full(count, value, np.float32) for value in (0, 1, np.nan))
    flags = (np.zeros(count, bool) for _ in ("first", "terminated", "truncated"))
    info = {} if spec.cost_limit is None else {COST: np.zeros(count, np.float32)}
    return TimeStep._make((observation, mask, reward, duration, *flags, success, info))


class Batch(NamedTuple):
    """T + 1 time steps of B sequences, time-major: a rollout, or windows sampled from replay.

    Transition t leads from time step t to t + 1, so its reward is `timestep.reward[t + 1]`. A
    rollout's final time step is the first of the next rollout.
    """

    timestep: TimeStep
    """[T + 1, B, ...]"""
    action: jax.Array
    """[T, B, size]: the normalised action taken at each time step."""
    valid: jax.Array
    """[T, B]: whether the transition exists. It does not after an episode's end, or in padding."""
    weight: jax.Array
    """[T, B]: each transition's weight in a loss; zero where it is not valid or only burns in."""
    length: jax.Array
    """[B]: the index of each sequence's final time step. Later ones are padding."""
    memory: jax.Array
    """[T, B, width]: the policy's memory from before each observation. Rollouts only."""
    extras: dict[str, jax.Array]
    """[T, B, ...]: whatever else `act` returned. Rollouts only."""
    step: jax.Array
    """The number of steps that the run has taken."""
    progress: jax.Array
    """That number as a fraction of the run."""
    cost_weight: jax.Array | None = None
    """With a cost limit, the weight of the cost that the learner subtracts from each reward."""

    def at_step(self, step: int, progress: float, cost_weight: np.float32 | None = None) -> Batch:
        return Batch._make((*self[:-3], np.int32(step), np.float32(progress), cost_weight))

    def subtract_costs(self, cost_weight: jax.Array | None) -> Batch:
        if cost_weight is None:
            return self
        reward = self.timestep.reward - cost_weight * self.timestep.info[COST]
        return self._replace(timestep=self.timestep._replace(reward=reward))

    def discounts(self, gamma: float | jax.Array) -> jax.Array:
        """[T, B]: γ^duration, or zero into a terminal state."""
        arrival = self.timestep
        return gamma ** arrival.duration[1:] * ~arrival.terminated[1:]


def make_empty_rollout(example: TimeStep, length: int, spec: Spec, memory_width: int) -> Batch:
    """Return a rollout that has the usual shapes, and no transitions."""

    def make_zeros(x: Any) -> object:
        if isinstance(x, dict):
            return {key: make_zeros(values) for key, values in x.items()}
        return np.zeros((length + 1, *x.shape), x.dtype)

    action, memory = (
        np.zeros((length, spec.num_envs, x), "f4") for x in (spec.actions.size, memory_width)
    )
    timestep = TimeStep._make(map(make_zeros, example))
    return make_rollout(timestep, action, memory, {}, np.zeros(spec.num_envs, np.int32))


def make_rollout(
    timestep: TimeStep, action: Array, memory: Array, extras: dict, length: Array
) -> Batch:
    """Assemble a driver's time steps. The trainer fills in the step and the progress."""
    valid = ~timestep.last[:-1] & (np.arange(len(action))[:, None] < length)
    zero = np.float32(0)
    weight = valid.astype(np.float32)
    return Batch._make((timestep, action, valid, weight, length, memory, extras, zero, zero, None))
