"""Spaces, handled once: any nesting in, arrays inside, the environment's own types out.

Inside, an observation is a dictionary of arrays named by their paths.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from gymnasium import Space

from foresail.core.actions import Actions
from foresail.core.errors import UsageError
from foresail.core.leaves import (
    ACHIEVED_GOAL,
    GOAL,
    ImageLayout,
    Leaf,
    read_action_leaves,
    read_observation_leaves,
)
from foresail.core.settings import NonNegativeInt, PositiveInt, Size, validate_value

MASK_KEYS = ("action_mask", "action_masks")
"""The keys under which `info` or an observation holds the legal actions."""

Start = Literal["random", "data", "controller", "run"]


@dataclasses.dataclass(frozen=True)
class Spec:
    """All that an agent may know of an environment and of the run."""

    observations: tuple[Leaf, ...]
    actions: Actions
    episode_limit: int | None = None
    stacked_frames: bool = False
    """The observation is the last few frames along its first axis, zeros before the episode."""
    compiled: bool = False
    """The environment is written in JAX."""
    num_envs: int = 1
    steps: int = 0
    workers: int = 0
    mask_leaves: tuple[str, ...] = ()
    """The observation leaves that, concatenated, are the action mask."""
    privileged_keys: tuple[str, ...] = ()
    """The observation keys that the simulator gives to critics only."""
    single_instance: bool = False
    """Only one instance of the environment may exist at a time."""
    action_repeat: int = 1
    """The environment's steps for each action. `episode_limit` and `steps` count actions."""
    cost_limit: float | None = None
    """The bound on an episode's expected cost. With one, time steps carry `info["cost"]`."""
    start: Start = "random"
    """What the policy learns from before it acts: nothing, a dataset, a controller or a run."""
    dataset_size: int = 0
    """The time steps in the dataset."""

    @classmethod
    def of(
        cls,
        observation_space: Space,
        action_space: Space,
        *,
        ignore_keys: tuple[str, ...] = (),
        image_layout: ImageLayout = "auto",
        rounds_integers: bool = False,
        example: object = None,
        **fields: Any,
    ) -> Self:
        leaves = tuple(
            read_observation_leaves(observation_space, ignore_keys, image_layout, example)
        )
        actions = Actions(tuple(read_action_leaves(action_space, rounds_integers)))
        if not leaves or not actions.leaves:
            raise UsageError("The observation space and the action space must not be empty.")
        masks = [leaf for leaf in leaves if leaf.is_under(MASK_KEYS) and actions.mask_size]
        masks = masks if sum(leaf.size for leaf in masks) == actions.mask_size else []
        return cls(leaves, actions, mask_leaves=tuple(leaf.name for leaf in masks), **fields)

    @property
    def images(self) -> tuple[Leaf, ...]:
        return tuple(leaf for leaf in self.observations if leaf.kind == "image")

    @property
    def observation_bytes(self) -> int:
        return sum(leaf.size * np.dtype(leaf.stored_dtype).itemsize for leaf in self.observations)

    @property
    def stack(self) -> int:
        """The number of stacked frames, or 0."""
        return self.observations[0].shape[0] if self.stacked_frames else 0

    @property
    def goal_pairs(self) -> tuple[tuple[Leaf, Leaf], ...]:
        """The achieved and the desired leaf of each part of the goal, if all parts have both."""
        achieved, desired = (
            {x.name.removeprefix(key): x for x in self.observations if x.is_under((key,))}
            for key in (ACHIEVED_GOAL, GOAL)
        )
        if not all(k in achieved and achieved[k].shape == x.shape for k, x in desired.items()):
            return ()
        return tuple((achieved[suffix], leaf) for suffix, leaf in desired.items())

    @property
    def has_goals(self) -> bool:
        return bool(self.goal_pairs)

    def visible(self, critic_only: tuple[str, ...] = ()) -> tuple[Leaf, ...]:
        """The leaves that a policy may read."""
        hidden = critic_only + self.privileged_keys
        return tuple(x for x in self.observations if not (x.is_dynamics or x.is_under(hidden)))

    def interpret_as(self, run_spec: Spec) -> Spec:
        """Return this environment's spaces as an existing run reads them, or raise `UsageError`."""
        available, leaves = {leaf.name: leaf for leaf in self.observations}, []
        for leaf in run_spec.observations:
            # Randomisation moves a Tuple observation under the key `observation`.
            names = (leaf.name, leaf.name.removeprefix("observation/"), f"observation/{leaf.name}")
            actual = next((available[name] for name in names if name in available), None)
            has_bounds = leaf.kind != "continuous" and not leaf.is_standardized
            if not actual or _get_signature(actual, has_bounds) != _get_signature(leaf, has_bounds):
                description = actual.description if actual else f"only {', '.join(available)}"
                raise UsageError(
                    f"The policy reads {leaf.name!r} as {leaf.description}, "
                    f"but this environment has {description}."
                )
            leaves.append(dataclasses.replace(leaf, path=actual.path, in_tuple=actual.in_tuple))
        expected, given = (
            [(x.name, _get_signature(x, True), x.is_integer) for x in spec.actions.leaves]
            for spec in (run_spec, self)
        )
        if expected != given:
            texts = [
                "; ".join(leaf.description for leaf in x.actions.leaves) for x in (run_spec, self)
            ]
            raise UsageError(
                f"The policy's actions are {texts[0]}, but this environment's are {texts[1]}."
            )
        pairs = zip(self.actions.leaves, run_spec.actions.leaves, strict=True)
        actions = Actions(tuple(dataclasses.replace(x, kind=other.kind) for x, other in pairs))
        return dataclasses.replace(
            self,
            observations=tuple(leaves),
            actions=actions,
            mask_leaves=run_spec.mask_leaves,
            privileged_keys=run_spec.privileged_keys,
            cost_limit=run_spec.cost_limit,
        )

    def to_json(self) -> dict[str, object]:
        return vars(self) | {
            "observations": [leaf.to_json() for leaf in self.observations],
            "actions": [leaf.to_json() for leaf in self.actions.leaves],
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        field_types = {
            "num_envs": Size,
            "action_repeat": Size,
            "steps": NonNegativeInt,
            "workers": NonNegativeInt,
            "cost_limit": float | None,
            "start": Start,
            "dataset_size": NonNegativeInt,
            "episode_limit": PositiveInt | None,
            **dict.fromkeys(("mask_leaves", "privileged_keys"), tuple[str, ...]),
            **dict.fromkeys(("stacked_frames", "compiled", "single_instance"), bool),
        }
        return cls(
            tuple(map(Leaf.from_json, data["observations"])),
            Actions(tuple(map(Leaf.from_json, data["actions"]))),
            **{name: validate_value(name, data[name], kind) for name, kind in field_types.items()},
        )


def _get_signature(leaf: Leaf, has_bounds: bool) -> tuple[object, ...]:
    """Return what must be equal for a policy to fit."""
    return leaf.shape, has_bounds and np.float32(leaf.low + leaf.high).tolist()
