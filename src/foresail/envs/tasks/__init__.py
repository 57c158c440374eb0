"""The built-in tasks. Importing `foresail` registers them for `gymnasium.make`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from foresail.envs.jax_env import JaxEnv

TASKS = {
    "foresail/Collect-v0": "collect:Collect",
    "foresail/CollectCentered-v0": "collect:CollectCentered",
    "foresail/PuckPush-v0": "puck_push:PuckPush",
}


def make_task(name: str, **kwargs: object) -> JaxEnv:
    module, _, class_name = TASKS[name].partition(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), class_name)(**kwargs)


def register_tasks() -> None:
    import gymnasium

    for name in TASKS.keys() - gymnasium.registry.keys():
        gymnasium.register(name, "foresail.envs.jax_as_gym:make_gym_task", kwargs={"task": name})
