"""PuckPush: a planar version of the pushing task of Peng et al. 2018 (arXiv 1710.06537).

A round pusher has to bring a puck to a goal on a table. The action is the pusher's velocity, and
the reward is -1 unless the puck lies at the goal. Only positions are observed. The puck's mass, the
table's friction and the action's latency change the effect of a push, and all are hidden.
"""

from typing import Annotated, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from foresail.core.settings import NonNegativeFloat, PositiveFloat, Range, validate_value
from foresail.core.stored_names import stored_as
from foresail.envs.jax_env import JaxEnv

STEP_SECONDS, SUBSTEPS = 0.1, 10
PUSHER_RADIUS, PUCK_RADIUS, TOLERANCE, HALF_TABLE = 0.05, 0.05, 0.05, 0.5
MAX_SPEED, PUSHER_MASS, SERVO_RATE, GRAVITY = 0.5, 1.0, 25.0, 9.81
MAX_LATENCY = 3


class Physics(NamedTuple):
    mass: float
    """The puck's, in kilograms."""
    friction: float
    """The coefficient between puck and table."""
    latency: float
    """The delay of each action in steps, up to 3. It may be a fraction."""


@stored_as("pusher pusher_velocity puck puck_velocity goal commands")
class State(NamedTuple):
    """Points and velocities in the plane, in metres and seconds."""

    pusher: jax.Array
    pusher_velocity: jax.Array
    puck: jax.Array
    puck_velocity: jax.Array
    goal: jax.Array
    commands: jax.Array
    """The latest actions, newest first."""


def _compute_norm(vector: jax.Array) -> jax.Array:
    return jnp.sqrt(vector[0] ** 2 + vector[1] ** 2 + 1e-12)


class PuckPush(JaxEnv[State, jax.Array, Physics]):
    episode_limit = 40

    def __init__(self, mass: float = 0.3, friction: float = 0.4, latency: float = 0.0) -> None:
        self.params = Physics(
            validate_value("mass", mass, PositiveFloat),
            validate_value("friction", friction, NonNegativeFloat),
            validate_value("latency", latency, Annotated[float, Range(0, MAX_LATENCY)]),
        )
        sizes = {"observation": 6, "achieved_goal": 2, "desired_goal": 2}
        self.observation_space = gymnasium.spaces.Dict(
            {name: gymnasium.spaces.Box(-1, 1, (size,)) for name, size in sizes.items()}
        )
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, key: jax.Array, params: Physics) -> tuple[State, object, dict[str, object]]:
        uniform = jax.random.uniform(key, (5,), jnp.float32)
        puck, angles = 0.2 * uniform[:2] - 0.1, 2 * np.pi * uniform[2:4]
        to_pusher, to_goal = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
        goal, zero_velocity = puck + (0.08 + 0.12 * uniform[4]) * to_goal, jnp.zeros(2, jnp.float32)
        commands = jnp.zeros((MAX_LATENCY + 1, 2), jnp.float32)
        state = State(puck + 0.12 * to_pusher, zero_velocity, puck, zero_velocity, goal, commands)
        return state, self._observe(state), {}

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: Physics
    ) -> tuple[State, object, jax.Array, jax.Array, dict[str, object]]:
        commands = jnp.concatenate([action[None], state.commands[:-1]])
        seconds = STEP_SECONDS / SUBSTEPS
        mass_fraction = params.mass / (params.mass + PUSHER_MASS)

        def run_substep(i: jax.Array, body: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            pusher, pusher_velocity, puck, puck_velocity = body
            age = jnp.clip(jnp.ceil(params.latency - (i + 0.5) / SUBSTEPS), 0, MAX_LATENCY)
            target_velocity = MAX_SPEED * commands[age.astype(jnp.int32)]
            pusher_velocity += SERVO_RATE * seconds * (target_velocity - pusher_velocity)
            braking = params.friction * GRAVITY * seconds
            puck_velocity *= jnp.maximum(1 - braking / _compute_norm(puck_velocity), 0)
            # An inelastic contact: one impulse removes the closing speed and part of any overlap.
            distance = _compute_norm(puck - pusher)
            normal, gap = (puck - pusher) / distance, distance - PUSHER_RADIUS - PUCK_RADIUS
            closing = ((pusher_velocity - puck_velocity) * normal).sum()
            speed_change = jnp.maximum(closing - jnp.maximum(gap, 0.2 * gap) / seconds, 0)
            velocity_change = speed_change * normal
            pusher_velocity -= mass_fraction * velocity_change
            puck_velocity += (1 - mass_fraction) * velocity_change
            pusher = jnp.clip(pusher + seconds * pusher_velocity, -HALF_TABLE, HALF_TABLE)
            puck = jnp.clip(puck + seconds * puck_velocity, -HALF_TABLE, HALF_TABLE)
            return pusher, pusher_velocity, puck, puck_velocity

        body = jax.lax.fori_loop(0, SUBSTEPS, run_substep, tuple(state[:4]))
        state = State(*body[:4], goal=state.goal, commands=commands)  # type: ignore[misc]
        reward = self.compute_reward(state.puck, state.goal, {})
        return state, self._observe(state), reward, jnp.bool_(False), {"is_success": reward == 0}

    def compute_reward(
        self, achieved_goal: jax.Array, desired_goal: jax.Array, info: object
    ) -> jax.Array:
        return -(_compute_norm(achieved_goal - desired_goal) > TOLERANCE).astype(jnp.float32)

    def _observe(self, state: State) -> dict[str, jax.Array]:
        positions = jnp.concatenate([state.pusher, state.puck, state.puck - state.pusher])
        return {"observation": positions, "achieved_goal": state.puck, "desired_goal": state.goal}

    def render(self, state: State) -> np.ndarray:
        side = np.linspace(-HALF_TABLE, HALF_TABLE, 320)
        image = np.full((len(side), len(side), 3), 245, np.uint8)
        for (x, y), radius, colour in [
            (np.asarray(state.goal), TOLERANCE, (170, 220, 180)),
            (np.asarray(state.puck), PUCK_RADIUS, (240, 170, 30)),
            (np.asarray(state.pusher), PUSHER_RADIUS, (30, 110, 220)),
        ]:
            image[np.hypot(side - x, side[::-1, None] - y) < radius] = colour
        return image
