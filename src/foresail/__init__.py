"""Deep reinforcement learning for costly samples, hidden state and wrong simulators."""

import importlib
from typing import TYPE_CHECKING, Any

from foresail.core.sb3_names import make_attribute_error
from foresail.envs.tasks import register_tasks

if TYPE_CHECKING:
    from foresail.agents import (
        DDPG,
        DQN,
        MVE,
        PPO,
        RDPG,
        SAC,
        STEVE,
        TD3,
        VPN,
        Agent,
        NStepQ,
        Reinforce,
    )
    from foresail.api.resume import resume
    from foresail.api.seeds import resume_seeds, train_seeds
    from foresail.api.train import train
    from foresail.core.errors import RunError, UsageError
    from foresail.core.spaces import Spec
    from foresail.core.timestep import Batch, TimeStep
    from foresail.data.replay_plan import ReplayPlan
    from foresail.envs.jax_env import JaxEnv
    from foresail.envs.playground import PlaygroundEnv
    from foresail.envs.randomization.wrapper import Randomize
    from foresail.evaluation.evaluate import evaluate
    from foresail.evaluation.recording import record_dataset
    from foresail.evaluation.results import Evaluation
    from foresail.evaluation.sweep import Sweep, sweep
    from foresail.exporting.export import export
    from foresail.networks.custom_encoder import Frozen
    from foresail.reporting.report import report
    from foresail.reporting.video import video
    from foresail.runs.options import RunOptions
    from foresail.runs.policy import Policy
    from foresail.runs.run import Run, load, open_run
    from foresail.sysid.fit import Fit, fit_dynamics
    from foresail.training.callbacks import Callback, Context
    from foresail.tuning.tune import Tuned, tune

# Names are imported on first use, so that `foresail --help` does not wait for JAX.
_MODULES = {
    "agents": "Agent DDPG DQN MVE NStepQ PPO RDPG Reinforce SAC STEVE TD3 VPN",
    "envs.jax_env": "JaxEnv",
    "envs.playground": "PlaygroundEnv",
    "envs.randomization.wrapper": "Randomize",
    "core.errors": "RunError UsageError",
    "exporting.export": "export",
    "reporting.report": "report",
    "reporting.video": "video",
    "data.replay_plan": "ReplayPlan",
    "runs.options": "RunOptions",
    "runs.policy": "Policy",
    "runs.run": "Run load open_run",
    "core.spaces": "Spec",
    "core.timestep": "Batch TimeStep",
    "evaluation.evaluate": "evaluate",
    "evaluation.results": "Evaluation",
    "evaluation.recording": "record_dataset",
    "networks.custom_encoder": "Frozen",
    "training.callbacks": "Callback Context",
    "api.seeds": "resume_seeds train_seeds",
    "evaluation.sweep": "Sweep sweep",
    "api.train": "train",
    "api.resume": "resume",
    "sysid.fit": "Fit fit_dynamics",
    "tuning.tune": "Tuned tune",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_HOMES)

register_tasks()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise make_attribute_error("module 'foresail'", name)
    return getattr(importlib.import_module(f"foresail.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
