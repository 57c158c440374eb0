"""The objects that run in Ray actors. Each wraps the component that a local run uses.

Pytrees cross between processes as lists of arrays, since a tree structure belongs to one process.
"""

import contextlib
import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from foresail.agents.components.settings import unwrap
from foresail.backend.compilation import Compiled
from foresail.backend.runtime import FlatPyTree, derive_seed
from foresail.core.timestep import Batch, TimeStep
from foresail.envs.descriptor import EnvDescriptor
from foresail.envs.factory import EnvFactory
from foresail.envs.info_totals import InfoSums
from foresail.envs.vector import EnvCall, EnvList
from foresail.evaluation.evaluator import Evaluator
from foresail.evaluation.results import Evaluation
from foresail.evaluation.run_env import open_run_env
from foresail.runs.run_config import RunConfig
from foresail.training.components import make_driver
from foresail.training.driver import Driver
from foresail.training.packed_metrics import PackedMetrics
from foresail.training.state_layout import StateLayout
from foresail.training.update_steps import ReplaySteps


def copy_leaves(tree: object) -> list[np.ndarray]:
    return [np.array(leaf) for leaf in jax.tree.leaves(tree)]


def _open_env_factory(
    stack: contextlib.ExitStack, run_config: RunConfig, descriptor: EnvDescriptor
) -> EnvFactory:
    env = stack.enter_context(descriptor.unpack())
    return stack.enter_context(open_run_env(run_config, env, descriptor.kwargs, for_training=True))


class RolloutResult(NamedTuple):
    rollout: Batch
    driver_state: object
    """`Driver.saved` after the rollout."""
    info_sums: InfoSums


class RolloutWorker(contextlib.ExitStack):
    """Steps `env_count` of the run's environments."""

    def __init__(
        self,
        run_config: RunConfig,
        descriptor: EnvDescriptor,
        env_count: int,
        seed: int,
        reward_keys: dict[str, tuple[int, ...]],
    ) -> None:
        super().__init__()
        self._factory = _open_env_factory(self, run_config, descriptor)
        self._agent, self._seed = run_config.agent, seed
        self._layout = StateLayout(run_config.agent, run_config.spec)
        self._spec = dataclasses.replace(run_config.spec, num_envs=env_count)
        self._vector = None if self._spec.compiled else self._factory.make_vector(env_count, seed)
        if isinstance(self._vector, EnvList):
            self._vector.reward_keys = reward_keys
        self._driver: Driver | None = None

    def start(self, step: int = 0) -> tuple[TimeStep, object]:
        """Reset the environments, with a seed that no earlier worker has used."""
        width, seed = self._layout.memory_width, derive_seed(self._seed, step)
        driver = make_driver(self._agent, self._spec, self._factory, self._vector, width, seed)
        self._driver = driver
        return jax.tree.map(np.asarray, (driver.timestep, driver.saved))

    def collect_rollout(
        self, leaves: list[np.ndarray], driver_state: object, step: int, budget: int
    ) -> RolloutResult:
        if self._driver is None:
            self.start(step)
        assert self._driver is not None
        self._driver.restore(driver_state)
        policy = self._layout.make_policy(jax.device_put(leaves))
        rollout = self._driver.collect(policy, step, budget, lambda step: False)
        assert rollout is not None
        arrays = jax.tree.map(np.asarray, (rollout, self._driver.saved))
        return RolloutResult(arrays[0], arrays[1], self._driver.take_info_sums())

    def call_envs(self, call: EnvCall) -> list[object]:
        if self._vector is not None:  # A replacement gets its calls before it starts.
            return self._vector.call_envs(call)
        return unwrap(self._driver).call_envs(call)


class EvaluationWorker(contextlib.ExitStack):
    def __init__(self, run_config: RunConfig, descriptor: EnvDescriptor, seed: int) -> None:
        super().__init__()
        factory = _open_env_factory(self, run_config, descriptor)
        self._layout = StateLayout(run_config.agent, run_config.spec)
        episode_count = run_config.options.eval_episodes
        self._evaluator = Evaluator(run_config, factory, episode_count or 1, seed)

    def evaluate_policy(self, leaves: list[np.ndarray]) -> Evaluation:
        return self._evaluator(self._layout.make_policy(jax.device_put(leaves)))


class WorldModelWorker:
    """Runs `agent.update_world_model` on blocks of batches. It keeps no state between blocks."""

    def __init__(self, run_config: RunConfig) -> None:
        agent, spec = run_config.agent, run_config.spec
        self._layout = layout = StateLayout(agent, spec)
        steps = ReplaySteps(agent, spec, layout, agent.update_world_model, extends_blocks=False)
        self._update_on_block = Compiled(steps.update_on_block, donate_argnums=0)

    def close(self) -> None:
        pass

    def prepare(self, *arguments: object) -> None:
        self._update_on_block.prepare(self._layout.shapes, *arguments)

    def update_model(
        self, leaves: list[np.ndarray], *arguments: object
    ) -> tuple[dict[int, np.ndarray], PackedMetrics]:
        """Return the model's new leaves, by their index in `leaves`, and the metrics."""
        # Ray's arrays are read-only, and the state is donated.
        state = FlatPyTree(copy_leaves(leaves), self._layout.shapes.structure)
        state, _, _, metrics = self._update_on_block(state, *arguments)
        model = {i: state.leaves[i] for i in jax.tree.leaves(self._layout.indices.model)}
        return jax.tree.map(np.asarray, (model, metrics))
