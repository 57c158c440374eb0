"""A driver whose environments are in workers, which collect a rollout while the learner updates.

Each worker has one pending rollout, so the policy lags by one round, and timing never changes the
result.
"""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import ray

from foresail.backend.runtime import FlatPyTree, take
from foresail.core.timestep import Batch, TimeStep, make_rollout
from foresail.distributed.actor import Actor
from foresail.distributed.workers import RolloutResult, copy_leaves
from foresail.envs.info_totals import InfoSums
from foresail.envs.vector import EnvCall
from foresail.runs.run_config import RunConfig
from foresail.training.driver import Driver
from foresail.training.learner import Learner


class RemoteDriver(Driver):
    def __init__(self, run_config: RunConfig, learner: Learner, workers: list[Actor]) -> None:
        super().__init__(run_config.agent, run_config.spec)
        self._learner, self._workers, self._total_steps = learner, workers, run_config.spec.steps
        self.continuous = run_config.spec.compiled
        for worker in workers:
            worker.send("start")
        results = [worker.receive() for worker in workers]
        self._timesteps, self._driver_states = map(list, zip(*results, strict=True))
        self._replacement_counts = [worker.replacement_count for worker in workers]
        self._policy: list[np.ndarray] | None = None
        self._updates_at_request: int | None = None
        self._lags: list[int] = []
        self._info_sums: InfoSums = collections.Counter()

    def take_info_sums(self) -> InfoSums:
        sums, self._info_sums = self._info_sums, collections.Counter()
        return sums

    def call_envs(self, call: EnvCall) -> list[object]:
        """Each worker makes the call after its pending rollout."""
        return [
            x for worker in self._workers for x in worker.configure(call.name, "call_envs", call)
        ]

    @property
    def timestep(self) -> TimeStep:
        return jax.tree.map(lambda *shards: np.concatenate(shards), *self._timesteps)

    @property
    def saved(self) -> dict[str, object]:
        """The inputs of the pending rollouts, from which a resumed run collects them again."""
        leaves = self._policy or copy_leaves(self._learner.policy)
        return {
            "policy": self._learner.layout.make_policy(jax.device_put(leaves)).tree,
            "workers": self._driver_states,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self._policy, self._driver_states = jax.tree.leaves(saved["policy"]), saved["workers"]

    def take_metrics(self) -> dict[str, float]:
        lags, self._lags = self._lags, []
        metrics = {"workers_replaced": sum(worker.replacement_count for worker in self._workers)}
        return metrics | ({"policy_lag": float(np.mean(lags))} if lags else {})

    def collect(
        self, policy: FlatPyTree, step: int, budget: int, stop: Callable[[int], bool]
    ) -> Batch | None:
        if self._updates_at_request is None:
            self._request_rollouts(self._policy or copy_leaves(policy), step)
        assert self._updates_at_request is not None
        results: list[RolloutResult] = [x.receive(lambda: stop(step)) for x in self._workers]
        if any(result is None for result in results):
            return None
        shards = [result.rollout for result in results]
        counts = [worker.replacement_count for worker in self._workers]
        if not self.continuous and counts != self._replacement_counts:
            # The next call receives the same results again.
            is_replaced = np.not_equal(counts, self._replacement_counts)
            self._replacement_counts = counts
            truncations = map(_make_truncation, self._timesteps, shards, is_replaced, strict=True)
            return _concatenate_rollouts(list(truncations))
        self._lags.append(self._learner.updates - self._updates_at_request)
        for result in results:
            self._info_sums.update(result.info_sums)
        self._driver_states = [result.driver_state for result in results]
        self._timesteps = [take(x.timestep, (x.length, np.arange(len(x.length)))) for x in shards]
        batch = _concatenate_rollouts(shards)
        self._request_rollouts(copy_leaves(policy), step + int(batch.valid.sum()))
        return batch

    def _request_rollouts(self, policy: list[np.ndarray], step: int) -> None:
        self._policy, self._updates_at_request = policy, self._learner.updates
        if step < self._total_steps:
            ends = np.cumsum([0, *(len(timestep.first) for timestep in self._timesteps)])
            budgets = np.maximum(np.diff(ends * (self._total_steps - step) // ends[-1]), 1).tolist()
            policy_ref, states = ray.put(policy), self._driver_states
            for worker, state, budget in zip(self._workers, states, budgets, strict=True):
                worker.send("collect_rollout", policy_ref, state, step, budget)


def _concatenate_rollouts(shards: list[Batch]) -> Batch:
    fields = [(shard.timestep, shard.action, shard.memory, shard.extras) for shard in shards]
    timestep, action, memory, extras = jax.tree.map(lambda *x: np.concatenate(x, axis=1), *fields)
    return make_rollout(
        timestep, action, memory, extras, np.concatenate([x.length for x in shards])
    )


def _make_truncation(previous: TimeStep, following: Batch, is_replaced: bool) -> Batch:
    """Return a rollout without transitions, which truncates the episodes of a replaced worker."""
    rows = take(following.timestep, np.zeros(len(following.action) + 1, int))
    if is_replaced:
        previous = previous._replace(truncated=~previous.terminated)
        rows = jax.tree.map(lambda x, rest: np.concatenate([x[None], rest[1:]]), previous, rows)
    return following._replace(timestep=rows, length=0 * following.length + is_replaced)
