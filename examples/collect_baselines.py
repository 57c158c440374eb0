"""Collect's scores without learning: random, greedy and shortest-path policies.

    python examples/collect_baselines.py [--episodes 1000] [--stochastic]

Both planners replan at every option, as if the goals were static.
"""

import argparse
import collections

import jax
import numpy as np

from foresail.core.spaces import Spec
from foresail.envs.jax_vector import JaxVector
from foresail.envs.tasks.collect import COLLECTED, TIME_LIMIT, Collect
from foresail.envs.tasks.maze import MOVES

STEPS = MOVES.tolist()


def search_paths(walls, start):
    """Return each cell's distance from `start` and the first move to it (breadth first)."""
    paths, queue = {start: (0, None)}, collections.deque([start])
    while queue:
        cell = queue.popleft()
        distance, first_move = paths[cell]
        for direction, step in enumerate(STEPS):
            if not walls[cell + step] and cell + step not in paths:
                paths[cell + step] = (distance + 1, direction if first_move is None else first_move)
                queue.append(cell + step)
    return paths


def act_randomly(walls, agent, goals, moves_left, generator):
    return generator.integers(4)


def act_greedily(walls, agent, goals, moves_left, generator):
    """Move towards the nearest goal."""
    paths = search_paths(walls, agent)
    return next(first_move for cell, (_, first_move) in paths.items() if cell in goals)


def follow_best_tour(walls, agent, goals, moves_left, generator):
    """Move towards the first goal of the shortest among the tours that collect the most."""
    paths = {cell: search_paths(walls, cell) for cell in [agent, *goals]}

    def find_best_tour(cell, left, budget):
        tours = [(0, 0, None)]
        for goal in left:
            if (distance := paths[cell][goal][0]) <= budget:
                count, saved, _ = find_best_tour(goal, left - {goal}, budget - distance)
                tours.append((count + 1, saved - distance, goal))
        return max(tours, key=lambda tour: tour[:2])

    goal = find_best_tour(agent, frozenset(goals), moves_left)[2]
    return (
        act_greedily(walls, agent, goals, moves_left, generator)
        if goal is None
        else paths[agent][goal][1]
    )


POLICIES = {"random": act_randomly, "greedy": act_greedily, "shortest": follow_best_tour}


def run_episodes(episodes, seed=0, **env_kwargs):
    """Return, for each policy, the return and the number of options of each episode."""
    env = Collect(**env_kwargs)
    vector = JaxVector(env, Spec.of(env.observation_space, env.action_space), episodes)
    generator, results = np.random.default_rng(seed), {}
    for name, policy in POLICIES.items():
        active, (returns, options) = np.ones(episodes, bool), np.zeros((2, episodes))
        vector.reset(seed)
        while active.any():
            state = jax.tree.map(lambda x: x.tolist(), vector.state.current.state)
            actions = np.zeros((episodes, 1), np.float32)
            for i in np.flatnonzero(active):
                goals = [goal for goal in state.goals[i] if goal != COLLECTED]
                moves_left = TIME_LIMIT - state.time[i]
                actions[i] = policy(state.walls[i], state.agent[i], goals, moves_left, generator)
            timestep = vector.step(actions)
            returns += timestep.reward * active
            options += active
            active &= ~timestep.last
        results[name] = returns, options
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--stochastic", action="store_true")
    scores = run_episodes(**vars(parser.parse_args()))
    for name, (returns, options) in scores.items():
        error = returns.std() / np.sqrt(len(returns))
        print(f"{name:<9} return {returns.mean():5.2f} ± {error:.2f}  options {options.mean():.2f}")
