"""The components of a run whose environments, evaluation and world model are in Ray actors."""

import contextlib
import threading
from collections.abc import Iterator

import jax
import numpy as np

from foresail.backend.runtime import FlatPyTree, derive_seed
from foresail.distributed.actor import Actor
from foresail.distributed.driver import RemoteDriver
from foresail.distributed.workers import (
    EvaluationWorker,
    RolloutWorker,
    WorldModelWorker,
    copy_leaves,
)
from foresail.envs.descriptor import EnvDescriptor
from foresail.envs.factory import EnvFactory
from foresail.runs.run_config import RunConfig
from foresail.training.components import (
    Seeds,
    TrainingComponents,
    make_goal_reward,
    make_probe_vector,
)
from foresail.training.learner import Learner
from foresail.training.packed_metrics import PackedMetrics
from foresail.training.periodic_evaluator import EvaluationFuture, PeriodicEvaluator, Scores
from foresail.training.update_steps import Update


@contextlib.contextmanager
def open_remote_components(
    run_config: RunConfig, factory: EnvFactory, eval_factory: EnvFactory | None, step: int
) -> Iterator[TrainingComponents]:
    """Ray must be connected. The actors are terminated when the context exits."""
    agent, spec, options = run_config.agent, run_config.spec, run_config.options
    seeds, descriptor = Seeds.of(run_config, step), EnvDescriptor.of(factory)
    vector = make_probe_vector(run_config, factory)
    goal_reward = make_goal_reward(run_config, factory, vector)
    reward_keys = getattr(vector, "reward_keys", {})
    with contextlib.ExitStack() as stack:

        def spawn_actor(name: str, worker_class: type, *arguments: object) -> Actor:
            actor = Actor(name, worker_class, run_config, *arguments)
            return stack.enter_context(contextlib.closing(actor))

        workers = []
        for index, shard in enumerate(np.array_split(range(spec.num_envs), options.workers)):
            arguments = (descriptor, len(shard), derive_seed(seeds.collection, index), reward_keys)
            workers.append(spawn_actor(f"worker {index}", RolloutWorker, *arguments))
        evaluator = PeriodicEvaluator(
            run_config, eval_factory or factory, None, step, seeds.evaluation
        )
        if options.eval_every and eval_factory is None:
            actor = spawn_actor("evaluator", EvaluationWorker, descriptor, seeds.evaluation)
            evaluator = RemotePeriodicEvaluator(run_config, factory, step, actor)
        model_updater = None
        if run_config.has_world_model:
            actor = spawn_actor("model learner", WorldModelWorker)
            model_updater = RemoteModelUpdater(actor, agent.update_actor_critic)
        learner = Learner(agent, spec, seeds.learning, goal_reward, model_updater)
        yield TrainingComponents(learner, RemoteDriver(run_config, learner, workers), evaluator)


class RemotePeriodicEvaluator(PeriodicEvaluator):
    """Evaluates in an `EvaluationWorker`, concurrently with training."""

    def __init__(self, run_config: RunConfig, factory: EnvFactory, step: int, actor: Actor) -> None:
        super().__init__(run_config, factory, None, step, 0)
        self._actor = actor

    def prepare(self, policy: FlatPyTree) -> None:
        pass

    def begin(self, policy: FlatPyTree, step: int, interrupt: threading.Event) -> EvaluationFuture:
        def get_result(wait: bool) -> Scores | None:
            if not (wait or self._actor.is_ready()):
                return None
            result = self._actor.receive(interrupt.is_set)
            return Scores(result.to_metrics() if result else {}, result)

        self._actor.send("evaluate_policy", copy_leaves(policy))
        return get_result


class RemoteModelUpdater:
    """The `ModelUpdater` that calls a `WorldModelWorker`."""

    def __init__(self, actor: Actor, local_update: Update) -> None:
        self._actor, self.local_update = actor, local_update

    def prepare(self, *arguments: object) -> None:
        self._actor.send("prepare", *arguments[1:])

    def submit(self, *arguments: object) -> None:
        state, *others = arguments
        self._actor.send("update_model", copy_leaves(state), *jax.tree.map(np.asarray, others))

    def receive(self) -> tuple[dict[int, jax.Array], PackedMetrics]:
        model, metrics = self._actor.receive()
        # Ray's arrays are read-only, and the state is donated.
        return jax.device_put(jax.tree.map(np.array, model)), metrics
