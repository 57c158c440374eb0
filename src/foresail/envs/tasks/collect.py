"""Collect (Oh, Singh and Lee 2017, arXiv 1707.03497): gather goals in a new maze within 20 moves.

An action is an option that runs along a corridor. Its reward is the plain sum over its moves, and
`info["duration"]` is their number.
"""

import copy
from typing import Annotated, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from foresail.core.settings import Range, validate_value
from foresail.core.stored_names import stored_as
from foresail.envs.jax_env import JaxEnv
from foresail.envs.tasks.maze import MOVES, SIDE, choose_index, make_maze

TIME_LIMIT = 20
MOVE_REWARD, BUMP_REWARD, GOAL_REWARD = -0.2, -0.5, 2.0
COLLECTED = -1
_CELLS = np.arange(SIDE * SIDE)
_VIEW_RADIUS = SIDE - 3  # From any cell, the whole interior lies within this distance.


class Probabilities(NamedTuple):
    slip: float
    """The probability that an option continues past a junction."""
    goal_move: float
    """The probability that a goal moves after each of the agent's moves."""


@stored_as("walls agent goals time")
class State(NamedTuple):
    walls: jax.Array
    agent: jax.Array
    goals: jax.Array
    """Each goal's cell, or `COLLECTED`."""
    time: jax.Array

    @property
    def is_terminal(self) -> jax.Array:
        return (self.time >= TIME_LIMIT) | (self.goals == COLLECTED).all()


class Collect(JaxEnv[State, jax.Array, Probabilities | None]):
    """The paper's view: a 10×10 image of walls, agent and goals, and the fraction of time left."""

    costly_reset = True
    episode_limit = TIME_LIMIT
    _held_out = False

    def __init__(self, stochastic: bool = False, goals: int = 8, holes: int = 5) -> None:
        self.stochastic = validate_value("stochastic", stochastic, bool)
        self.goals = validate_value("goals", goals, Annotated[int, Range(1, 24)])
        self.holes = validate_value("holes", holes, Annotated[int, Range(0, 64)])
        self.params = Probabilities(0.3, 0.3) if stochastic else None
        self.action_space = gymnasium.spaces.Discrete(4)
        cell = np.array(SIDE + 1, np.int32)
        state = State._make([cell > _CELLS, cell, cell[None], cell])
        example = jax.eval_shape(self.observe, state)
        self.observation_space = gymnasium.spaces.Dict(
            {name: gymnasium.spaces.Box(0, 1, x.shape, x.dtype.type) for name, x in example.items()}
        )

    def held_out(self) -> Collect:
        env = copy.copy(self)
        env._held_out = True
        return env

    def reset(self, key: jax.Array, params: object) -> tuple[State, object, dict[str, object]]:
        maze_key, placement_key = jax.random.split(key)
        walls = make_maze(maze_key, self.holes, self._held_out)

        def choose_cell(free: jax.Array, sample: jax.Array) -> tuple[jax.Array, jax.Array]:
            cell = choose_index(free, sample)
            return free & (cell != _CELLS), cell

        samples = jax.random.uniform(placement_key, (1 + self.goals,))
        _, cells = jax.lax.scan(choose_cell, ~walls, samples)
        state = State(walls, cells[0], cells[1:], jnp.int32(0))
        return state, self.observe(state), {}

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: Probabilities | None
    ) -> tuple[State, object, jax.Array, jax.Array, dict[str, object]]:
        move, walls, start = jnp.asarray(MOVES)[action], state.walls, state.time
        samples = jax.random.uniform(key, (SIDE - 2, 1 + self.goals))

        def move_once(carry: tuple) -> tuple:
            agent, goals, time, reward, _ = carry
            bumped, sample = walls[agent + move], samples[time - start]
            agent = jnp.where(bumped, agent, agent + move)
            collected = (goals == agent).any()
            reward += jnp.where(bumped, BUMP_REWARD, jnp.where(collected, GOAL_REWARD, MOVE_REWARD))
            next_state = State(walls, agent, jnp.where(goals == agent, COLLECTED, goals), time + 1)
            stops = (~walls[agent + MOVES]).sum() >= 3
            if params is not None:
                stops &= sample[0] >= params.slip
                goals = _move_goals(next_state, sample[1:] / params.goal_move)
                next_state = next_state._replace(goals=goals)
            stops |= next_state.is_terminal | collected | walls[agent + move]
            return *next_state[1:], reward, stops

        *moved, reward, _ = jax.lax.while_loop(
            lambda carry: ~carry[-1], move_once, (*state[1:], jnp.float32(0), jnp.bool_(False))
        )
        state = State(walls, *moved)
        info: dict[str, object] = {"duration": state.time - start}
        return state, self.observe(state), reward, state.is_terminal, info

    def make_planes(self, state: State) -> jax.Array:
        """[10, 10, 3]: walls, agent and goals."""
        goals = (state.goals[:, None] == _CELLS).any(axis=0)
        return jnp.stack([state.walls, state.agent == _CELLS, goals], -1).reshape(SIDE, SIDE, 3)

    def observe(self, state: State) -> dict[str, jax.Array]:
        time_left = (TIME_LIMIT - state.time).astype(jnp.float32) / TIME_LIMIT
        return {"image": self.make_planes(state).astype(jnp.uint8), "time_left": time_left[None]}

    def render(self, state: State) -> np.ndarray:
        colours = np.array([[60, 64, 72], [30, 110, 220], [240, 170, 30]])
        planes = np.asarray(self.make_planes(state))
        image = np.where(planes.any(-1, keepdims=True), planes @ colours, 245).astype(np.uint8)
        image = image.repeat(32, axis=0).repeat(32, axis=1)
        image[:8, : 16 * (TIME_LIMIT - int(state.time))] = (90, 190, 110)
        return image


class CollectCentered(Collect):
    """The task centred on the agent: 15×15 walls and goals, and a flag for each move left."""

    def observe(self, state: State) -> dict[str, jax.Array]:
        planes = self.make_planes(state)[..., ::2].astype(jnp.uint8)
        margin = [(_VIEW_RADIUS - 1, _VIEW_RADIUS - 1)] * 2 + [(0, 0)]
        corner = (state.agent // SIDE - 1, state.agent % SIDE - 1, jnp.int32(0))
        side = 2 * _VIEW_RADIUS + 1
        view = jax.lax.dynamic_slice(jnp.pad(planes, margin), corner, (side, side, 2))
        time_left = jnp.arange(TIME_LIMIT) < TIME_LIMIT - state.time
        return {"image": view, "time_left": time_left.astype(jnp.float32)}


def _move_goals(state: State, samples: jax.Array) -> jax.Array:
    """Move each goal in turn to a free neighbour, if its sample is below 1."""
    goals = state.goals
    targets = goals[:, None] + MOVES
    open_cells = ~state.walls[targets] & (targets != state.agent)
    moving = (samples < 1) & (goals != COLLECTED) & ~state.is_terminal

    def move_goal(i: jax.Array, goals: jax.Array) -> jax.Array:
        free = open_cells[i] & (targets[i][:, None] != goals).all(axis=1)
        moves = (np.arange(len(goals)) == i) & moving[i] & free.any()
        return jnp.where(moves, targets[i][choose_index(free, samples[i])], goals)

    return jax.lax.fori_loop(0, len(goals), move_goal, goals)
