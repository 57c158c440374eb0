"""Running a policy for complete episodes."""

import itertools
import logging
from collections.abc import Callable

import jax
import numpy as np

from foresail.backend.compilation import Compiled
from foresail.backend.runtime import FlatPyTree, derive_seed, make_key_data, wrap_key_data
from foresail.core.timestep import Array, TimeStep, make_blank_timestep, make_policy_input
from foresail.envs.factory import EnvFactory
from foresail.envs.global_random import isolate_global_generators
from foresail.envs.validation import require_valid_timestep
from foresail.evaluation.controllers import Controllers
from foresail.evaluation.results import Evaluation
from foresail.evaluation.trace import EpisodeTrace
from foresail.models.network import get_deployed_policy
from foresail.runs.run_config import RunConfig

EPISODE_CAP = 10_000
"""If an environment states no time limit, evaluation ends an episode after this many steps."""

type Actor = Callable[[TimeStep, np.ndarray, int], np.ndarray]
"""Maps a time step, the active environments and the step's number to normalised actions."""

logger = logging.getLogger("foresail")


class Evaluator:
    """Runs rounds of one episode in each environment, so short episodes are not favoured."""

    def __init__(
        self,
        run_config: RunConfig,
        factory: EnvFactory,
        episodes: int,
        seed: int,
        max_env_count: int | None = None,
    ) -> None:
        self.agent, self.episodes, self.seed = run_config.agent, episodes, seed
        spec, limit = factory.spec, max_env_count or (256 if factory.spec.compiled else 8)
        count = factory.fixed_count or -(-episodes // -(-episodes // limit))
        with isolate_global_generators(seed):
            self.vector = factory.make_vector(count, derive_seed(seed))
        self._has_warned, self._curriculum = False, factory.curriculum
        agent, inputs = self.agent, self.agent.policy_inputs(run_config.spec)

        def evaluate_mode(
            policy: FlatPyTree, memory: jax.Array, timestep: TimeStep, key: jax.Array | None = None
        ) -> tuple[jax.Array, jax.Array]:
            visible = make_policy_input(inputs, spec.actions, *timestep[:2])
            return agent.act(get_deployed_policy(policy.tree), memory, visible, key)[:2]

        def evaluate_samples(
            policy: FlatPyTree, memory: jax.Array, timestep: TimeStep, key_data: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            return evaluate_mode(policy, memory, timestep, wrap_key_data(key_data))

        self._act = {False: Compiled(evaluate_mode), True: Compiled(evaluate_samples)}

    def prepare(self, policy: FlatPyTree, sample: bool = False) -> None:
        """Start compiling for a policy of these shapes."""
        timestep = make_blank_timestep(self.vector.spec, self.vector.count)
        key_data = make_key_data(0) if sample else None
        self._act[sample].prepare(policy, self._make_initial_memory(policy), timestep, key_data)

    def _make_initial_memory(self, policy: FlatPyTree) -> Array:
        width = self.agent.memory_width(policy.tree, exploring=False)
        return np.zeros((self.vector.count, width), np.float32)

    def __call__(
        self,
        policy: FlatPyTree | Controllers,
        on_timestep: Callable[[TimeStep], None] | None = None,
        *,
        sample: bool = False,
        episodes: int | None = None,
        seed: int | None = None,
        trace: EpisodeTrace | None = None,
    ) -> Evaluation:
        """`trace` receives the first episode."""
        episodes, seed = episodes or self.episodes, self.seed if seed is None else seed
        count, rounds, infos = self.vector.count, [], []
        self._curriculum.paused = True
        try:
            with isolate_global_generators(seed):
                for start in range(0, episodes, count):
                    episode_count = min(episodes - start, count)
                    act = self._make_actor(policy, derive_seed(seed, start), sample)
                    results, sums = self._run_round(
                        act,
                        episode_count,
                        derive_seed(seed, start),
                        on_timestep,
                        None if start else trace,
                    )
                    rounds.append(results[:, :episode_count])
                    infos += sums[:episode_count]
        finally:
            self._curriculum.paused = False
        returns, lengths, successes, capped, changes = np.concatenate(rounds, axis=1)
        if capped.any() and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The environment has no time limit, so evaluation stopped {int(capped.sum())} "
                f"episodes at a cap of {EPISODE_CAP:,} steps. Set max_episode_steps to change that."
            )
        action_change = float(changes.sum() / max((lengths - 1).sum(), 1))
        success_rate = None if np.isnan(successes).all() else float((successes > 0).mean())
        return Evaluation(
            tuple(returns.tolist()),
            tuple(map(int, lengths)),
            success_rate,
            int(capped.sum()),
            sample,
            action_change=action_change if self.vector.spec.actions.continuous else None,
            info={
                key: tuple(x.get(key, 0.0) for x in infos) for key in sorted(set().union(*infos))
            },
        )

    def _make_actor(self, policy: FlatPyTree | Controllers, seed: int, sample: bool) -> Actor:
        if isinstance(policy, Controllers):
            return lambda timestep, active, step: policy.act(timestep, active)
        memory = self._make_initial_memory(policy)

        def act(timestep: TimeStep, active: np.ndarray, step: int) -> np.ndarray:
            nonlocal memory
            key_data = make_key_data(seed, step) if sample else None
            action, memory = self._act[sample](policy, memory, timestep, key_data)
            return np.asarray(action)

        return act

    def _run_round(
        self,
        act: Actor,
        episode_count: int,
        seed: int,
        on_timestep: Callable[[TimeStep], None] | None,
        trace: EpisodeTrace | None,
    ) -> tuple[np.ndarray, list[dict[str, float]]]:
        """Return each return, length, success, cap flag and sum of action changes, and `info`."""
        vector, spec = self.vector, self.vector.spec
        active = np.arange(vector.count) < episode_count
        returns, lengths, successes, capped, changes = results = np.zeros((5, vector.count))
        successes[:], previous = np.nan, np.zeros(0)
        timestep, sums = vector.reset(seed), [dict[str, float]()] * vector.count
        require_valid_timestep(spec, timestep, 0, active)
        for step in itertools.count(1):
            if on_timestep is not None:
                on_timestep(timestep)
            if not active.any():
                break
            if vector.repeated is not None:
                timestep = vector.step(np.zeros(0))
            action = act(timestep, active, step)
            taken = spec.actions.clip(action)[:, : spec.actions.continuous]
            if previous.size:
                changes += active * abs(taken - previous).mean(axis=1)
            previous = taken
            if trace is not None and active[0]:
                trace.add(timestep, action)
            timestep = vector.step(action, active)
            require_valid_timestep(spec, timestep, step, active)
            returns[active] += timestep.reward[active]
            lengths += active
            is_reported = active & ~np.isnan(np.asarray(timestep.success))
            successes[is_reported] = timestep.success[is_reported]
            was_active, active = active, active & ~timestep.last
            if step >= (spec.episode_limit or EPISODE_CAP):
                capped[:], active = active & (spec.episode_limit is None), active & False
            for i in np.flatnonzero(was_active & ~active):
                sums[i] = {key: float(x[i]) for key, x in vector.info_totals.open_sums.items()}
        return results, sums
