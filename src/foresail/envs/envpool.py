"""EnvPool, whose seed and episode limit are part of a pool's configuration."""

from typing import Any

from gymnasium.vector import VectorEnv

from foresail.envs.compatibility import iterate_layers

_NO_LIMIT = 2**31 - 1


def is_envpool(env: VectorEnv) -> bool:
    return any(base.__module__.startswith("envpool.") for base in type(env.unwrapped).__mro__)


def is_bare_pool(env: VectorEnv) -> bool:
    """Return whether `env` is a pool without wrappers, which can step a subset of its members."""
    return is_envpool(env) and env is env.unwrapped


def get_pool_episode_limit(pool_spec: Any) -> int | None:
    limit = pool_spec.config.max_episode_steps
    return None if limit == _NO_LIMIT else limit


def reseed_pool(env: VectorEnv, seed: int) -> VectorEnv:
    """Return `env` with its pool replaced by one that has this seed."""
    *wrappers, pool = iterate_layers(env)
    config = pool.spec.config._replace(seed=seed, env_seed=[])
    seeded = type(pool)(type(pool.spec)(config))
    pool.close()
    if wrappers:
        wrappers[-1].env = seeded
    return env if wrappers else seeded
