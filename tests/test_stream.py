"""Every kind of environment gives the same stream of time steps."""

import dataclasses

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tiny import Counter, Idle, Walk

import foresail
from foresail import UsageError
from foresail.backend.runtime import FlatPyTree, take
from foresail.envs.factory import EnvFactory
from foresail.envs.gym_vector import GymVector
from foresail.envs.vector import EnvList
from foresail.training.host_driver import HostDriver
from foresail.training.jax_driver import JaxDriver

SPEC = foresail.Spec.of(Counter.observation_space, Counter.action_space)
LENGTHS = (1, 3, 4)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Clock(Idle):
    """Its memory counts the rows of the episode."""

    def act(self, policy, memory, timestep, key):
        return super().act(policy, memory + 1, timestep, key)


def streams(driver, rollouts=4):
    """For each member, its rows over several rollouts, with the memory that met each."""
    rows = {}
    for _ in range(rollouts):
        batch = jax.tree.map(
            np.asarray, driver.collect(FlatPyTree.of(np.ones(1)), 0, 999, lambda step: False)
        )
        assert batch.length.max() == driver.length
        for member, length in enumerate(batch.length):
            part = take((batch.timestep, batch.memory, batch.valid), np.s_[:length, member])
            rows.setdefault(member, []).append(part)
    return [jax.tree.map(lambda *x: np.concatenate(x), *parts) for parts in rows.values()]


def collect_host_timesteps(vector):
    return streams(HostDriver(Clock(rollout_length=5), vector, 1, 0))


def test_the_last_observation_is_a_time_step_of_its_own():
    rows, memory, valid = take(collect_host_timesteps(EnvList([Counter()], SPEC))[0], np.s_[:9])
    assert rows.observation["observation"][:, 1].tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0]
    assert rows.reward.tolist() == memory[:, 0].tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0]
    assert np.flatnonzero(rows.first).tolist() == [0, 4, 8]
    assert (np.flatnonzero(rows.terminated), np.flatnonzero(rows.truncated)) == ([3], [7])
    assert np.flatnonzero(~valid).tolist() == [3, 7]
    assert rows.duration.tolist() == [1, 1, 2, 1, 1, 1, 2, 1, 1]
    assert np.flatnonzero(~rows.action_mask[:, 1]).tolist() == [2, 6]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("lengths", [LENGTHS, (2, 2)])
def test_all_autoreset_modes_give_the_same_time_steps(mode, lengths):
    env = SyncVectorEnv([lambda n=n: Counter(n) for n in lengths], autoreset_mode=mode, copy=False)
    expected = collect_host_timesteps(EnvList([Counter(n) for n in lengths], SPEC))
    for ours, theirs in zip(collect_host_timesteps(GymVector(env, SPEC)), expected, strict=True):
        assert len(ours[1]) >= 10
        jax.tree.map(np.testing.assert_array_equal, ours, take(theirs, np.s_[: len(ours[1])]))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_steps_count_actions_and_not_resets(mode):
    env = SyncVectorEnv([lambda n=n: Counter(n) for n in LENGTHS], autoreset_mode=mode)
    run = foresail.train(Idle(), env, 200, eval_every=0)
    assert 200 <= run.metrics[-1]["step"] == sum(member.steps for member in env.envs) < 203
    assert not env.closed
    assert set(foresail.evaluate(run.policy, env, episodes=6).returns) == {1, 6, 10}


@pytest.mark.parametrize("costly_reset", [False, True])
def test_the_jax_driver_resets_truncates_and_clears_memory(costly_reset):
    env = Walk()
    env.costly_reset = costly_reset
    spec = dataclasses.replace(EnvFactory(env).spec, num_envs=3)
    members = streams(JaxDriver(Clock(rollout_length=5), env, spec, 1, 0))
    for rows, memory, valid in members:
        assert memory[:, 0].tolist() == [t % 8 for t in range(20)]
        assert np.flatnonzero(rows.truncated).tolist() == np.flatnonzero(~valid).tolist() == [7, 15]
    starts = [rows.observation["observation"][rows.first] for rows, _, _ in members]
    assert len(np.unique(starts)) == 9


class LooselyTyped(gymnasium.Env):
    observation_space = spaces.Dict(
        {"same": spaces.Box(0, 9, (2,)), "list": spaces.Box(0, 9, (2,))}
    )
    action_space = spaces.Discrete(2)
    shared = np.zeros(2)

    def reset(self, *, seed=None, options=None):
        self.shared[:] = 0
        return {"same": self.shared, "list": [0, 0]}, {}

    def step(self, action):
        self.shared += 1
        return (
            {"same": self.shared, "list": [1, 2]},
            np.array([0.5]),
            np.array(False),
            np.int8(0),
            {},
        )


def test_loose_types_are_accepted_and_arrays_are_copied():
    with EnvFactory(LooselyTyped) as source:
        rows, _, _ = collect_host_timesteps(source.make_vector(1, 0))[0]
    assert rows.observation["same"][:4, 0].tolist() == [0, 1, 2, 3]
    assert (rows.observation["list"][1].tolist(), rows.reward[1]) == ([1, 2], 0.5)


class OldStep(Counter):
    def step(self, action):
        return np.zeros(2), 0.0, False, {}


class OldReset(OldStep):
    def reset(self):
        return np.zeros(2)


@pytest.mark.parametrize(
    "env", [OldStep, OldReset, lambda: gymnasium.wrappers.TimeLimit(OldStep(), 5)]
)
def test_the_old_interface_gets_one_message_and_no_directory(env, tmp_path):
    with pytest.raises(UsageError, match="old Gym interface"):
        foresail.train(Idle(), env, 50, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_single_instance_is_evaluated_only_between_episodes():
    class ResetRecorder(Counter):
        time = 7

        def reset(self, **keywords):
            self.cut_short = [*getattr(self, "cut_short", []), self.time != 7]
            return super().reset(**keywords)

    env = ResetRecorder(7)
    run = foresail.train(Idle(), env, 200, eval_every=50, eval_episodes=2)
    assert [row["eval_return"] for row in run.metrics if "eval_return" in row] == [28] * 4
    assert sum(env.cut_short) == 2  # After the reset that reads the spaces, and at the end.
    assert env.steps == 200 + 4 * 2 * 7 + run.delivery["eval_steps"]
    assert not env.closed
    with pytest.raises(UsageError, match="factory"):
        foresail.train(Idle(), env, 200, num_envs=2)


def test_environments_that_were_made_are_closed():
    made = []
    foresail.train(
        Idle(), lambda: made.append(Counter()) or made[-1], 20, num_envs=2, eval_episodes=1
    )
    assert [env.closed for env in made] == [True] * 3


def test_an_endless_episode_trains_and_evaluation_says_where_it_stopped(caplog):
    run = foresail.train(Idle(), lambda: Counter(-1), 100, eval_every=100, eval_episodes=1)
    assert run.metrics[-1]["eval_length"] == 10_000
    assert "cap of 10,000" in caplog.text


@pytest.mark.parametrize("name", ["envpool/CartPole-v1", "CartPole-v1", "gymnasium:CartPole-v1"])
def test_named_vectors_honour_the_episode_limit(name):
    run = foresail.train(Idle(), name, 400, num_envs=8, max_episode_steps=5, eval_every=400)
    assert run.metrics[-1]["episode_length"] == run.metrics[-1]["eval_length"] == 5


def test_making_a_mujoco_task_prints_nothing_and_writes_no_file(
    tmp_path, monkeypatch, capfd, caplog
):
    monkeypatch.chdir(tmp_path)
    with EnvFactory("HalfCheetah-v5") as source:
        source.make_vector(2, 0).reset(0)
    assert capfd.readouterr() == ("", "") and not caplog.records
    assert not list(tmp_path.iterdir())


def test_atari_stacks_are_what_replay_rebuilds():
    with EnvFactory("ALE/Pong-v5", max_episode_steps=30) as source:
        rows, _, _ = streams(HostDriver(Clock(rollout_length=10), source.make_vector(1, 0), 1, 0))[
            0
        ]
    frames, later = rows.observation["observation"], ~rows.first[1:]
    assert source.spec.stacked_frames and source.preprocessing["reward_clipping"] is False
    assert rows.first.sum() == 2 and not frames[rows.first][:, :-1].any()
    np.testing.assert_array_equal(frames[1:][later][:, :-1], frames[:-1][later][:, 1:])
