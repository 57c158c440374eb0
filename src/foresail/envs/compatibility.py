"""Environments that depart from Gymnasium's interface: adapted, or rejected with the remedy."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper

from foresail.core.errors import UsageError

_RUNNING_STATISTICS = {"obs_rms": "observations", "return_rms": "rewards"}


def iterate_layers(env: object) -> Iterator[Any]:
    """Yield each wrapper, outermost first, and then the environment itself."""
    yield env
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield (env := env.env)


def copy_containers[T](value: T) -> T:
    """Copy nested dictionaries, lists, sets and tuples, and share the objects in them."""
    if isinstance(value, dict) and type(value) is dict:
        return cast(T, {key: copy_containers(item) for key, item in value.items()})
    if isinstance(value, list | set | tuple) and type(value) in (list, set, tuple):
        return cast(T, type(value)(map(copy_containers, value)))
    return value


def call_factory(factory: Callable[..., object], kwargs: Mapping[str, object]) -> object:
    """Pass `kwargs` as keywords or, as in RLlib, as the factory's one `config` argument."""
    kwargs = copy_containers(dict(kwargs))
    try:
        (signature := inspect.signature(factory)).bind(**kwargs)
    except ValueError:  # An extension type may have no signature.
        pass
    except TypeError:
        first_name = next(iter(signature.parameters), "")
        if first_name.endswith(("config", "cfg")) and first_name not in kwargs:
            return factory(kwargs)
    return factory(**kwargs)


def make_old_interface_error() -> UsageError:
    return UsageError(
        "The environment uses the old Gym interface. Upgrade it to Gymnasium's: import spaces from "
        "gymnasium, return (observation, info) from reset, and return the five values "
        "(observation, reward, terminated, truncated, info) from step."
    )


def require_gymnasium_interface(env: object) -> None:
    type_name = type(env).__name__
    if hasattr(env, "possible_agents"):
        raise UsageError(
            f"{type_name} is a multi-agent (PettingZoo) environment, and foresail trains one "
            "agent. Wrap it in a gymnasium.Env that controls one agent and steps the others."
        )
    if not all(hasattr(env, name) for name in ("action_space", "reset", "step")):
        raise UsageError(
            "Expected an environment with observation_space, action_space, reset and step; "
            f"got {type_name}."
        )
    spaces = getattr(env, "observation_space", None), getattr(env, "action_space", None)
    if any(type(part).__module__.partition(".")[0] == "gym" for part in spaces):
        raise UsageError(
            f"{type_name} is written for the gym package, and foresail needs Gymnasium. Replace "
            "'import gym' with 'import gymnasium as gym', or convert it with the shimmy package."
        )


def require_stateless_wrappers(env: Any) -> None:
    """Reject running statistics, which evaluation and the deployed policy would not have."""
    if isinstance(env, VectorEnv) and hasattr(env.unwrapped, "envs"):
        require_stateless_wrappers(vars(env.unwrapped)["envs"][0])
    for attribute, values in _RUNNING_STATISTICS.items():
        names = [
            type(layer).__name__
            for layer in iterate_layers(env)
            if attribute in getattr(layer, "__dict__", ())
            and getattr(layer, "update_running_mean", True)
        ]
        is_async = isinstance(getattr(env, "unwrapped", None), gymnasium.vector.AsyncVectorEnv)
        if is_async and any(env.unwrapped.call("has_wrapper_attr", attribute)):
            names.append("NormalizeObservation" if attribute == "obs_rms" else "NormalizeReward")
        if names:
            raise UsageError(
                f"The wrapper {names[0]} scales {values} by running statistics, which evaluation "
                f"and the deployed policy would not share. Remove it: foresail normalises {values} "
                "itself, and saves its statistics with the policy."
            )


@contextlib.contextmanager
def adapt_reset_signatures(env: object) -> Iterator[None]:
    """Let every layer's `reset` accept `seed` and `options`."""
    with contextlib.ExitStack() as stack:
        for layer in iterate_layers(env):
            parameters = inspect.signature(layer.reset).parameters
            has_keywords = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
            if not has_keywords and not {"seed", "options"} <= parameters.keys():
                layer.reset = _wrap_reset(layer, layer.reset, set(parameters))
                stack.callback(delattr, layer, "reset")
        yield


def _wrap_reset(
    layer: gymnasium.Env, reset: Callable[..., object], names: set[str]
) -> Callable[..., object]:
    def reset_with_seed(*, seed: int | None = None, options: object = None) -> object:
        if seed is not None and "seed" not in names:
            layer.np_random = gymnasium.utils.seeding.np_random(seed)[0]
        return reset(**{k: x for k, x in (("seed", seed), ("options", options)) if k in names})

    return reset_with_seed


@contextlib.contextmanager
def override_time_limits(env: object, limit: int) -> Iterator[None]:
    """Give each `TimeLimit` in `env` this limit, because the shortest would otherwise apply."""
    with contextlib.ExitStack() as stack:
        for layer in iterate_layers(env):
            if isinstance(layer, gymnasium.wrappers.TimeLimit):
                stack.callback(setattr, layer, "_max_episode_steps", layer._max_episode_steps)
                layer._max_episode_steps = limit
        yield


def get_episode_limit(env: object) -> int | None:
    layers = list(iterate_layers(env))
    limits = [x._max_episode_steps for x in layers if isinstance(x, gymnasium.wrappers.TimeLimit)]
    spec = getattr(layers[-1], "spec", None)
    return min(limits, default=getattr(spec, "max_episode_steps", None))
