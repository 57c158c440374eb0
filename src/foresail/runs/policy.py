"""A trained policy that takes and returns values in the environment's own spaces."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from foresail.backend.runtime import derive_seed, make_key_data, split_key
from foresail.core.errors import UsageError
from foresail.core.sb3_names import HintsSb3Names
from foresail.core.settings import validate_value
from foresail.core.timestep import Array, TimeStep, apply_observed_mask, make_policy_input
from foresail.envs.validation import find_invalid_categories, is_all_finite
from foresail.envs.vector import flatten_mask
from foresail.models.network import get_deployed_policy
from foresail.runs.observations import read_observation
from foresail.runs.options import Seed
from foresail.runs.run_config import RunConfig


class PolicyNotes(NamedTuple):
    """What training found out about a policy. It is saved with the weights."""

    uses_mask: bool = False
    """The environment masked an action."""
    reports_success: bool = False
    """The environment reported `is_success`, so an episode without that key has failed."""
    samples: bool = False
    """The policy samples its actions by default, and does not take their mode."""


class Policy(HintsSb3Names):
    """Normalisation, network, memory and action scaling. Its statistics are frozen."""

    def __init__(
        self, run_config: RunConfig, parameters: Any, notes: PolicyNotes | None = None
    ) -> None:
        self.run_config, self.agent, self.spec = run_config, run_config.agent, run_config.spec
        self.parameters, self.notes = parameters, notes or PolicyNotes()
        self.action_repeat = self.spec.action_repeat
        """The steps of the environment for which the caller of `act` takes each action."""
        self.inputs = self.agent.policy_inputs(self.spec)
        self.memory_width = self.agent.memory_width(parameters, exploring=False)
        mask_leaves, names = set(self.spec.mask_leaves), {leaf.name for leaf in self.inputs}
        self.observes_mask = bool(mask_leaves) and mask_leaves <= names
        self.requires_mask = self.notes.uses_mask and not self.observes_mask
        self._key_data: Array = make_key_data(0)

    def __getstate__(self) -> dict[str, object]:
        """Compiled functions cannot be pickled, and are made again on demand."""
        return {name: x for name, x in vars(self).items() if not name.startswith("_compiled")}

    def initial_memory(self, batch_size: int | None = None) -> np.ndarray:
        """The memory with which each episode starts: zeros. It also fits a batch."""
        batch = () if batch_size is None else (batch_size,)
        return np.zeros((*batch, self.memory_width), np.float32)

    def with_depth(self, depth: int) -> Policy:
        """Return the same `vpn` policy, planning `depth` options ahead."""
        agent = self.agent.with_depth(depth, self.spec)
        return Policy(
            dataclasses.replace(self.run_config, agent=agent), self.parameters, self.notes
        )

    def with_sampling(self, sample: bool | None) -> Policy:
        """Return the same policy, sampling by default or not. `None` keeps the run's choice."""
        if sample is None:
            return self
        return Policy(self.run_config, self.parameters, self.notes._replace(samples=bool(sample)))

    def make_input(self, observation: Mapping[str, Array], mask: Array | None) -> TimeStep:
        timestep = make_policy_input(self.inputs, self.spec.actions, observation, mask)
        return apply_observed_mask(self.spec, timestep) if self.observes_mask else timestep

    def compute_actions(
        self,
        observation: Mapping[str, Array],
        memory: Array | None,
        mask: Array | None,
        key: jax.Array | None = None,
        noise: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Return a batch's normalised actions and next memory, as a JAX function.

        With `key` or uniform `noise`, the actions are sampled.
        """
        memory, timestep = self._make_arguments(observation, memory, mask)
        parameters = get_deployed_policy(self.parameters)
        if noise is not None:
            return self.agent.act_with_noise(parameters, memory, timestep, noise)
        return self.agent.act(parameters, memory, timestep, key)[:2]

    def compute_probabilities(
        self, observation: Mapping[str, Array], memory: Array | None, mask: Array | None
    ) -> jax.Array:
        """`get_action_probabilities` for a batch of leaves, as a JAX function."""
        if not self.spec.actions.choices:
            raise UsageError(
                "Action probabilities need discrete actions, and these are continuous."
            )
        arguments = self._make_arguments(observation, memory, mask)
        return self.agent.compute_probabilities(self.parameters, *arguments)

    def _make_arguments(
        self, observation: Mapping[str, Array], memory: Array | None, mask: Array | None
    ) -> tuple[jax.Array, TimeStep]:
        timestep = self.make_input(observation, mask)
        empty = jnp.zeros((len(timestep.first), 0), "f4")
        return empty if memory is None else jnp.array(memory), timestep

    @cached_property
    def _compiled_probabilities(self) -> Callable[..., jax.Array]:
        return jax.jit(self.compute_probabilities)

    @cached_property
    def _compiled_mode(self) -> Callable[..., jax.Array]:
        # One result is faster to fetch than two.
        return jax.jit(lambda *inputs: jnp.concatenate(self.compute_actions(*inputs), axis=-1))

    @cached_property
    def _compiled_sample(self) -> Callable[..., tuple[jax.Array, jax.Array]]:
        def sample_actions(key_data: Array, *inputs: Any) -> tuple[jax.Array, jax.Array]:
            key_data, key = split_key(key_data)
            return jnp.concatenate(self.compute_actions(*inputs, key), axis=-1), key_data  # type: ignore[call-arg]

        return jax.jit(sample_actions)

    def act(
        self,
        observation: object,
        memory: np.ndarray | None = None,
        *,
        action_mask: object = None,
        deterministic: bool | None = None,
        seed: int | None = None,
    ) -> tuple[Any, np.ndarray]:
        """Return the action for one observation or for a batch, and the memory for the next call.

        By default it is deterministic, unless the run found that sampling scores better. `seed`
        restarts the random numbers of this and later samples.
        """
        inputs, count = self._read_inputs(observation, memory, action_mask)
        if seed is not None:
            self._key_data = make_key_data(derive_seed(validate_value("seed", seed, Seed)))
        if self.notes.samples if deterministic is None else not deterministic:
            output, self._key_data = self._compiled_sample(self._key_data, *inputs)
        else:
            output = self._compiled_mode(*inputs)
        result, actions = np.asarray(output), self.spec.actions
        arrays, memory = actions.arrays(result), result[:, actions.size :].copy()
        if count is None:
            return actions.nest([array[0] for array in arrays]), memory[0]
        return actions.nest(arrays), memory

    def get_action_probabilities(
        self, observation: object, memory: np.ndarray | None = None, *, action_mask: object = None
    ) -> np.ndarray:
        """Return the probability with which `act` samples each discrete action.

        With several choices, their options follow one another, as in an action mask.
        """
        inputs, count = self._read_inputs(observation, memory, action_mask)
        probabilities = np.array(self._compiled_probabilities(*inputs))
        return probabilities[0] if count is None else probabilities

    def _read_inputs(
        self, observation: object, memory: np.ndarray | None, action_mask: object
    ) -> tuple[tuple, int | None]:
        """Return the arguments of `compute_actions`, and the batch size if there is a batch."""
        leaves, count = read_observation(observation, self.inputs)
        for leaf in self.inputs:
            if not is_all_finite(leaves[leaf.name]):
                raise UsageError(f"The observation {leaf.name!r} is not finite.")
            if (
                leaf.kind == "categorical"
                and find_invalid_categories(leaf, leaves[leaf.name]).any()
            ):
                raise UsageError(f"The observation {leaf.name!r} must be {leaf.description}.")
        actions, mask = self.spec.actions, self._read_mask(action_mask, count)
        # In a batch, an empty mask may belong to an episode that has just ended.
        if count is None and (mask is not None or self.observes_mask):
            legal = self.make_input(leaves, mask).action_mask
            if actions.find_empty_masks(legal).any():
                raise UsageError("action_mask allows no action.")
        return (leaves, self._read_memory(memory, count or 1), mask), count

    def _read_memory(self, memory: np.ndarray | None, count: int) -> np.ndarray | None:
        if not self.memory_width:
            return None
        if memory is None or np.shape(memory)[-1:] != (self.memory_width,):
            raise UsageError(
                f"This policy has a memory of {self.memory_width} values. Pass initial_memory() "
                "at the start of an episode, and then what act returned."
            )
        rows = np.asarray(memory, np.float32).reshape(-1, self.memory_width)
        if len(rows) not in (1, count):
            raise UsageError(f"There are {count} observations but {len(rows)} memories.")
        return rows if len(rows) == count else rows.repeat(count, axis=0)

    def _read_mask(self, mask: Any, count: int | None) -> np.ndarray | None:
        size = self.spec.actions.mask_size
        if mask is None and self.requires_mask:
            raise UsageError(
                "This policy was trained with action masks, so act needs action_mask: one flag for "
                f"each of its {size} options."
            )
        if mask is None or not size:
            return None
        if count is None or (isinstance(mask, np.ndarray) and mask.shape == (size,)):
            mask = [mask] * (count or 1)
        if len(mask) != (count or 1):
            raise UsageError(f"There are {count} observations but {len(mask)} action masks.")
        return np.array([flatten_mask(row, size) for row in mask], bool)
