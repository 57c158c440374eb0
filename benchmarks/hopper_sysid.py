"""Hopper's parameters from a log, by `mujoco.sysid`'s least squares. It needs mujoco[sysid].

Each logged observation is set as the simulator's state, and the residual is the error of the next
one. That works because Hopper observes its whole state, apart from its horizontal position.
"""

import gymnasium
import numpy as np
import polars
from mujoco import sysid

import foresail

_MAX_TRANSITIONS, _VELOCITY_LIMIT = 500, 10  # Hopper clips its observed velocities.


def fit_hopper(log_path, config):
    """Return each parameter's 95% interval."""
    table = polars.read_csv(log_path)
    observations, actions = (
        table.select(f"^{x}_.*$").to_numpy() for x in ("observation", "action")
    )
    is_usable = (np.diff(table["episode"]) == 0) & (abs(observations[:-1]).max(1) < _VELOCITY_LIMIT)
    rows = np.flatnonzero(is_usable)[:_MAX_TRANSITIONS]
    scale = np.diff(observations, axis=0)[rows].std(axis=0)

    def compute_residuals(values, parameters):
        constants = config
        for parameter, value in zip(config.parameters, values, strict=True):
            constants = constants.with_constant(parameter, value)
        env, errors = foresail.Randomize(gymnasium.make("Hopper-v5").unwrapped, constants), []
        env.reset(seed=0)
        for row in rows:
            env.unwrapped.set_state(np.r_[0, observations[row, :5]], observations[row, 5:])
            errors.append(env.step(actions[row])[0]["observation"] - observations[row + 1])
        return [(np.array(errors) / scale).ravel()], None, None

    initial = sysid.ParameterDict(
        {x.name: sysid.Parameter(x.name, 1.0, x.low, x.high) for x in config.parameters}
    )
    options = {"verbose": False, "diff_step": 1e-4, "max_iters": 30}
    _, result = sysid.optimize(initial, compute_residuals, "scipy", **options)
    _, radii = sysid.calculate_intervals([result.fun], result.jac)
    return {
        x.name: (centre - radius, centre + radius)
        for x, centre, radius in zip(config.parameters, result.x, radii, strict=True)
    }
