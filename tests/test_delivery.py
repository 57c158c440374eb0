import dataclasses

import jax.numpy as jnp
import pytest
from tiny import Constant, Idle

import foresail


@dataclasses.dataclass(frozen=True, kw_only=True)
class Drifting(Idle):
    """Its action is a tenth of one more than its number of updates."""

    rollout_length: int = 5

    def act(self, policy, memory, timestep, key):
        return jnp.broadcast_to(policy / 10, (len(memory), 1)), memory, {}


class Target(Constant):
    """The reward is highest for the action `optimum`. `seeds` records each seeded reset."""

    def __init__(self, optimum, seeds):
        super().__init__(limit=100)
        self.optimum, self.seeds = optimum, seeds

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, -abs(action[0] - self.get_optimum()), *rest

    def get_optimum(self):
        return self.optimum


def get_action(policy):
    return round(float(policy.act([0])[0][0]), 3)


def train(make_env, path=None, **options):
    options = {"eval_every": 5, "eval_episodes": 2} | options
    return foresail.train(Drifting(), make_env, 25, out=path, **options)


@pytest.mark.parametrize(("optimum", "name", "step"), [(0.3, "best", 10), (0.6, "last", 25)])
def test_a_run_delivers_its_best_policy_and_scores_it_on_new_seeds(optimum, name, step, tmp_path):
    seeds = []
    run = train(lambda: Target(optimum, seeds), tmp_path)
    assert (run.delivery["policy"], run.delivery["step"]) == (name, step)
    assert run.delivery["eval_return"] == pytest.approx(0, abs=1e-4)
    assert set(seeds[-2:]).isdisjoint(seeds[:-2])
    assert get_action(run.policy) == get_action(foresail.load(tmp_path, agent=Drifting)) == optimum
    assert get_action(foresail.load(tmp_path, agent=Drifting, last=True)) == 0.6


def test_a_policy_that_was_best_only_on_the_periodic_seeds_is_not_delivered():
    class SeedDependent(Target):
        def reset(self, *, seed=None, options=None):
            self.seed = seed
            return super().reset(seed=seed)

        def get_optimum(self):
            return 0.3 if self.seed in periodic_seeds else 0.6

    seeds = []
    train(lambda: Target(0.6, seeds))
    periodic_seeds = {seed for seed in seeds if seeds.count(seed) > 1}
    run = train(lambda: SeedDependent(0, []))
    assert (get_action(run.best_policy), get_action(run.policy)) == (0.3, 0.6)


def test_a_run_without_evaluations_delivers_its_last_policy():
    run = train(lambda: Target(0.3, []), eval_every=0)
    assert (run.delivery, get_action(run.policy)) == (None, 0.6)
