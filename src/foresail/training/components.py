"""Assembling a run's learner, driver and periodic evaluator."""

from typing import NamedTuple

from foresail.agents import Agent
from foresail.backend.resources import count_usable_cores
from foresail.backend.runtime import derive_seed
from foresail.core.spaces import Spec
from foresail.core.timestep import make_blank_timestep
from foresail.data.hindsight import GoalReward
from foresail.envs.factory import EnvFactory
from foresail.envs.goals import HostGoalReward, JaxGoalReward
from foresail.envs.vector import Vector
from foresail.runs.run_config import RunConfig
from foresail.training.driver import Driver
from foresail.training.host_driver import HostDriver
from foresail.training.jax_driver import JaxDriver
from foresail.training.learner import Learner
from foresail.training.periodic_evaluator import PeriodicEvaluator
from foresail.training.real_time_driver import RealTimeDriver

_SLOW_UPDATE_SECONDS = 4e-3


class TrainingComponents(NamedTuple):
    learner: Learner
    driver: Driver
    periodic_evaluator: PeriodicEvaluator


class Seeds(NamedTuple):
    learning: int
    collection: int
    evaluation: int

    @classmethod
    def of(cls, run_config: RunConfig, step: int) -> Seeds:
        """A run that resumes at `step` must not repeat its first episodes."""
        seed = run_config.options.seed
        return cls(derive_seed(seed, 0), derive_seed(seed, 1, step), derive_seed(seed, 2))


def make_local_components(
    run_config: RunConfig,
    factory: EnvFactory,
    eval_factory: EnvFactory | None,
    step: int,
    keeps_envs_local: bool = False,
) -> TrainingComponents:
    agent, spec, seeds = run_config.agent, run_config.spec, Seeds.of(run_config, step)
    cores, min_step_seconds = run_config.options.env_processes, 0.0
    if cores is None:
        cores = 1 if keeps_envs_local else count_usable_cores()
        # With replay, the other cores run updates during collection, unless steps take far longer.
        plan = agent.replay_plan(spec)
        min_step_seconds = _SLOW_UPDATE_SECONDS * plan.updates_per_step if plan else 0.0
    if getattr(agent, "hindsight", False):
        cores = 1  # Relabelling reads the environments' `info` in this process.
    vector = (
        None
        if spec.compiled
        else factory.make_vector(
            spec.num_envs, seeds.collection, cores, spec.steps - step, min_step_seconds
        )
    )
    shared = None if eval_factory else vector
    evaluator = PeriodicEvaluator(
        run_config, eval_factory or factory, shared, step, seeds.evaluation
    )
    goal_reward = make_goal_reward(run_config, factory, vector)
    controller_updates = 0 if spec.dataset_size else run_config.options.offline_updates or 0
    learner = Learner(agent, spec, seeds.learning, goal_reward, None, controller_updates)
    driver = make_driver(agent, spec, factory, vector, learner.memory_width, seeds.collection)
    if (period := run_config.options.control_period) is not None:
        driver = RealTimeDriver(
            period, agent, vector, learner.memory_width, seeds.collection, factory.curriculum
        )
    return TrainingComponents(learner, driver, evaluator)


def make_driver(
    agent: Agent,
    spec: Spec,
    factory: EnvFactory,
    vector: Vector | None,
    memory_width: int,
    seed: int,
) -> Driver:
    """`vector` holds the environments, unless they are written in JAX."""
    if vector is None:
        return JaxDriver(agent, factory.first, spec, memory_width, seed)
    return HostDriver(agent, vector, memory_width, seed, factory.curriculum)


def validate_run(run_config: RunConfig, factory: EnvFactory) -> None:
    """Make the checks with which a run would start, without compiling anything."""
    spec, vector = run_config.spec, make_probe_vector(run_config, factory)
    learner = Learner(run_config.agent, spec, 0, make_goal_reward(run_config, factory, vector))
    if learner.replay is not None:
        learner.replay.get_storage_shapes(make_blank_timestep(spec, spec.num_envs))


def make_probe_vector(run_config: RunConfig, factory: EnvFactory) -> Vector | None:
    """Return one reset host environment, for a run whose own are in other processes."""
    if run_config.spec.compiled or not run_config.spec.steps:
        return None
    vector = factory.make_vector(1, 0)
    vector.reset(0)
    return vector


def make_goal_reward(
    run_config: RunConfig, factory: EnvFactory, vector: Vector | None
) -> GoalReward | None:
    plan = run_config.agent.replay_plan(run_config.spec)
    if plan is None or not plan.hindsight:
        return None
    return JaxGoalReward(factory.first) if vector is None else HostGoalReward(factory, vector)
