"""From an environment's name to something that makes it."""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from foresail.core.errors import UsageError, make_unknown_name_error
from foresail.core.extras import import_extra, require_extra
from foresail.envs.compatibility import call_factory, copy_containers
from foresail.envs.envpool import get_pool_episode_limit
from foresail.envs.gymnax_env import GymnaxEnv
from foresail.envs.identity import EnvIdentity, identify_factory
from foresail.envs.imports import get_callable, import_module, import_source
from foresail.envs.mujoco_warnings import redirect_mujoco_warnings
from foresail.envs.no_simulator import NO_SIMULATOR, NoSimulator
from foresail.envs.playground import make_playground_env
from foresail.envs.tasks import TASKS, make_task

_SUITES = {  # Ids that exist only once a module is imported: the module, and its extra.
    r"ALE/.*|\w+NoFrameskip-v\d": ("ale_py", "atari"),
    r"(Fetch|Hand|Adroit|PointMaze|AntMaze|FrankaKitchen).*": ("gymnasium_robotics", "robotics"),
    r"popgym-.*": ("popgym", "popgym"),
}

type EnvKwargs = dict[str, Any]

ATARI_PREPROCESSING: dict[str, int] = {
    "frameskip": 4,
    "maxpool": True,
    "grayscale": True,
    "img_height": 84,
    "img_width": 84,
    "stack_num": 4,
    "noop_max": 30,
    "use_fire_reset": True,
    "episodic_life": False,
    "reward_clipping": False,
}


@dataclasses.dataclass(frozen=True)
class Maker:
    """Ways to make an environment: one at a time, or as a vector from a count and a seed."""

    single: Callable[[], Any] | None = None
    vector: Callable[[int, int], gymnasium.vector.VectorEnv] | None = None
    episode_limit: int | None = None
    preprocessing: dict[str, object] = dataclasses.field(default_factory=dict)
    is_simulator: bool = False
    """It comes from a library of simulators, so any number of instances can exist."""
    module: str | None = None
    """The package that defines a registered id, if foresail does not import it itself."""

    def make_one(self) -> Any:
        return self.single() if self.single else self.vector and self.vector(1, 0)


def names_code(name: str) -> bool:
    """Whether making this environment would import a file or module that the name gives."""
    return ":" in name


def make_name_absolute(name: str) -> str:
    source, _, identifier = name.rpartition(":")
    return f"{Path(source).resolve()}:{identifier}" if source.endswith(".py") else name


def identify_env(env: object) -> EnvIdentity:
    """Return the identity of a name, a factory or, by its class, an environment object."""
    if not isinstance(env, str):
        return identify_factory(env if callable(env) else type(getattr(env, "unwrapped", env)))
    source, _, identifier = make_name_absolute(env).rpartition(":")
    if source and identifier.isidentifier():
        if source.endswith(".py"):
            return EnvIdentity(identifier, source)
        return identify_factory(getattr(import_module(source), identifier, None))
    with contextlib.suppress(UsageError):
        identifier = _lookup(identifier).id
    return EnvIdentity(identifier, "")


def find_maker(env: object, kwargs: EnvKwargs, max_episode_steps: int | None) -> Maker:
    if callable(env):
        return Maker(lambda: call_factory(env, kwargs))
    if not isinstance(env, str):
        if kwargs:
            raise UsageError("env_kwargs cannot change an environment that is already made.")
        return Maker(lambda: env)
    source, _, identifier = env.rpartition(":")
    if source:
        module = import_source(source)
        if identifier not in gymnasium.registry:
            factory = get_callable(module, identifier, f"class, function or id in {source}:")
            return find_maker(factory, kwargs, max_episode_steps)
    elif env.endswith(".py"):
        raise UsageError(f"Name the class or function in that file too: {env}:MyEnv")
    suite, _, task = identifier.partition("/")
    if identifier == NO_SIMULATOR:
        return Maker(lambda: NoSimulator(**kwargs))
    if identifier in TASKS:
        return Maker(lambda: make_task(identifier, **kwargs), is_simulator=True)
    if suite == "gymnax":
        return Maker(lambda: _make_gymnax_env(task, kwargs), is_simulator=True)
    if suite == "playground":
        return Maker(lambda: make_playground_env(task, **kwargs), is_simulator=True)
    if suite == "envpool":
        return _find_envpool_maker(task, kwargs, max_episode_steps)
    return _find_registered_maker(_lookup(identifier), kwargs, max_episode_steps)


def import_suite(identifier: str) -> None:
    """Register the known suite that an id belongs to, if there is one."""
    for pattern, (module, extra) in _SUITES.items():
        if identifier not in gymnasium.registry and re.fullmatch(pattern, identifier):
            import_extra(module, extra)


def _lookup(identifier: str) -> EnvSpec:
    import_suite(identifier)
    versions = [s for key, s in gymnasium.registry.items() if key.rpartition("-v")[0] == identifier]
    if identifier not in gymnasium.registry and not versions:
        error = make_unknown_name_error("environment", identifier, gymnasium.registry)
        raise UsageError(f"{error} If a package registers it, write MODULE:{identifier}.")
    return gymnasium.registry.get(identifier) or max(versions, key=lambda s: s.version or 0)


def _find_registered_maker(
    spec: EnvSpec, kwargs: EnvKwargs, max_episode_steps: int | None
) -> Maker:
    entry_point = str(spec.entry_point)
    if is_mujoco := entry_point.startswith("gymnasium.envs.mujoco"):
        require_extra("mujoco", "mujoco")
    if entry_point.startswith("ale_py") and kwargs.get("obs_type") != "ram":
        return _find_atari_maker(spec, kwargs, max_episode_steps)
    limit = max_episode_steps or spec.max_episode_steps

    def make_single() -> gymnasium.Env:
        with redirect_mujoco_warnings() if is_mujoco else contextlib.nullcontext():
            return gymnasium.make(spec, limit, disable_env_checker=True, **copy_containers(kwargs))

    def make_vector(count: int, seed: int) -> gymnasium.vector.VectorEnv:
        limited = dataclasses.replace(spec, max_episode_steps=limit)
        return gymnasium.make_vec(limited, count, "vector_entry_point", **kwargs)

    # Gymnasium's own vectorised tasks are known to match their single versions.
    vectorised = str(spec.vector_entry_point).startswith("gymnasium.envs.classic_control")
    package = getattr(spec.entry_point, "__module__", entry_point).split(":")[0].split(".")[0]
    is_simulator = package in {"gymnasium", *(module for module, _ in _SUITES.values())}
    return Maker(
        make_single,
        make_vector if vectorised else None,
        limit,
        is_simulator=is_simulator,
        module=None if is_simulator or package.startswith("_") else package,
    )


def _find_atari_maker(spec: EnvSpec, kwargs: EnvKwargs, max_episode_steps: int | None) -> Maker:
    from ale_py.vector_env import AtariVectorEnv

    kept = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")
    options: EnvKwargs = {key: spec.kwargs[key] for key in kept} | ATARI_PREPROCESSING | kwargs
    if max_episode_steps:
        options["max_num_frames_per_episode"] = max_episode_steps * options["frameskip"]
    return Maker(
        vector=lambda count, seed: AtariVectorEnv(num_envs=count, **options),
        episode_limit=options["max_num_frames_per_episode"] // options["frameskip"],
        preprocessing=options,
        is_simulator=True,
    )


def _make_gymnax_env(task: str, kwargs: EnvKwargs) -> GymnaxEnv:
    """Keywords set the environment's parameters or, failing that, its constructor's arguments."""
    gymnax = import_extra("gymnax", "gymnax")
    if task not in gymnax.registered_envs:
        raise make_unknown_name_error("gymnax environment", task, gymnax.registered_envs)
    fields = {field.name for field in dataclasses.fields(gymnax.make(task)[1])}
    env, params = gymnax.make(task, **{k: v for k, v in kwargs.items() if k not in fields})
    return GymnaxEnv(env, params.replace(**{k: v for k, v in kwargs.items() if k in fields}))


def _find_envpool_maker(task: str, kwargs: EnvKwargs, max_episode_steps: int | None) -> Maker:
    envpool = import_extra("envpool", "envpool")
    if task not in envpool.list_all_envs():
        raise make_unknown_name_error("EnvPool environment", task, envpool.list_all_envs())
    options = kwargs | ({"max_episode_steps": max_episode_steps} if max_episode_steps else {})
    return Maker(
        vector=lambda count, seed: envpool.make_gymnasium(
            task, num_envs=count, seed=seed, **options
        ),
        episode_limit=get_pool_episode_limit(envpool.make_spec(task, **options)),
        is_simulator=True,
    )
