"""Simulated logs, each part with its own known parameters."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from foresail.backend.runtime import take
from foresail.core.spaces import Spec
from foresail.core.timestep import Array, TimeStep
from foresail.data.replay import Storage
from foresail.envs.validation import require_valid_timestep
from foresail.envs.vector import Vector
from foresail.evaluation.controllers import ControllerFactory, Controllers


class Stream(NamedTuple):
    """Consecutive time steps. The action of an episode's last one has no meaning."""

    observation: np.ndarray
    """[rows, size]"""
    action: np.ndarray
    is_first: np.ndarray
    values: np.ndarray
    """[rows, parameters]: the sampled parameters, which a real log does not have."""

    @classmethod
    def of(cls, spec: Spec, timestep: TimeStep, action: Array) -> Stream:
        parts: list[list[np.ndarray]] = [[], [np.zeros((len(action), 0), np.float32)]]
        for leaf in spec.observations:
            values = np.asarray(timestep.observation[leaf.name], np.float32)
            parts[leaf.is_dynamics].append(values.reshape(len(action), -1))
        observation, samples = (np.concatenate(x, axis=1) for x in parts)
        return cls(observation, np.asarray(action), np.asarray(timestep.first), samples)

    def list_episodes(self) -> list[slice]:
        bounds = [*np.flatnonzero(self.is_first).tolist(), len(self.is_first)]
        return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def estimate_action_noise(factory: ControllerFactory, spec: Spec, log: Storage) -> float:
    """Return the `action_noise` that explains how a log differs from its controller."""
    controllers, rows = Controllers(factory, spec), log.rows
    expected = np.concatenate(
        [controllers.act(take(rows.timestep, i)) for i in range(len(rows.action))]
    )
    differences = (np.asarray(rows.action[:, 0]) - expected)[~np.asarray(rows.timestep.last[:, 0])]
    if spec.actions.choices:
        return float((differences != 0).any(axis=1).mean())
    return float(np.sqrt((differences**2).mean()))


class ActionReplay:
    """Open loop: each simulated episode takes the actions of a random real one, in a cycle."""

    def __init__(self, real: Stream, seed: int) -> None:
        episodes = (real.action[episode][:-1] for episode in real.list_episodes())
        self._episodes, self._generator = (
            [x for x in episodes if len(x)],
            np.random.default_rng(seed),
        )
        self._actions: Iterator[np.ndarray] = iter(())

    def act(self, timestep: TimeStep) -> np.ndarray:
        if timestep.first[0]:
            self._actions = itertools.cycle(
                self._episodes[self._generator.integers(len(self._episodes))]
            )
        return next(self._actions)[None]


def simulate(
    vector: Vector, policy: Controllers | ActionReplay, row_count: int, seed: int
) -> Stream:
    """`vector` has one environment."""
    timestep, rows = vector.reset(seed), []
    for step in range(row_count):
        require_valid_timestep(vector.spec, timestep, step)
        rows.append(Stream.of(vector.spec, timestep, action := policy.act(timestep)))
        timestep = vector.step(action)
    return Stream(*map(np.concatenate, zip(*rows, strict=True)))
