"""Environments as people write them: adapted, or rejected with the cause."""

import functools
import os
import random
import sys
import textwrap
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from tiny import UNIT, Constant, Idle, Walk, make_single_rollout

import foresail
from foresail import RunError, UsageError
from foresail.cli import main
from foresail.core.spaces import Spec
from foresail.envs.factory import EnvFactory
from foresail.training.episodes import EpisodeStatistics

LEGAL = np.array([False, True, True])


class Scriptable(gymnasium.Env):
    """Five steps, whose observation and info are functions of the time."""

    def __init__(self, observe=None, info=None, observation_space=UNIT, action_space=UNIT):
        self.observe = observe or (lambda time: np.zeros(1, "f4"))
        self.get_info = info or (lambda time: {})
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(0), self.get_info(0)

    def step(self, action):
        self.time += 1
        return self.observe(self.time), 1.0, self.time == 5, False, self.get_info(self.time)


def train_idle(env, steps=100, **options):
    return foresail.train(Idle(), env, steps, **{"eval_every": 0} | options)


class MaskByMethod(Scriptable):
    def __init__(self):
        super().__init__(action_space=spaces.Discrete(3))

    def action_masks(self):
        return LEGAL


def make_env_with_info_mask(mask=lambda time: LEGAL):
    return Scriptable(info=lambda t: {"action_mask": mask(t)}, action_space=spaces.Discrete(3))


def make_env_with_observed_mask():
    space = spaces.Dict(observation=UNIT, action_mask=spaces.Box(0, 1, (3,), np.int8))
    observation = {"observation": np.zeros(1, "f4"), "action_mask": LEGAL.astype(np.int8)}
    return Scriptable(lambda time: observation, None, space, spaces.Discrete(3))


@pytest.mark.parametrize(
    "make_env", [MaskByMethod, make_env_with_info_mask, make_env_with_observed_mask]
)
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_every_mask_convention_reaches_the_time_step(make_env, mode):
    def make_wrapped_env():
        if mode is None:
            return wrappers.RecordEpisodeStatistics(make_env())
        return wrappers.vector.DictInfoToList(SyncVectorEnv([make_env] * 2, autoreset_mode=mode))

    with EnvFactory(make_wrapped_env) as factory:
        vector = factory.make_vector(2, 0)
        timesteps = [vector.reset(0), *(vector.step(np.ones((2, 1), "f4")) for _ in range(8))]
    assert all((x.action_mask[~x.last] == LEGAL).all() for x in timesteps)
    assert any(x.last.any() for x in timesteps)


def test_an_empty_mask_is_an_error_except_on_the_last_step():
    with pytest.raises(
        RunError, match=r"Environment 0 gave an action_mask with no legal .* step 3"
    ):
        train_idle(lambda: make_env_with_info_mask(lambda time: LEGAL & (time != 3)))
    run = train_idle(lambda: make_env_with_info_mask(lambda time: np.full(3, time != 5)))
    assert not run.policy.requires_mask


def test_a_jax_environment_gets_the_same_checks():
    class EmptyMask(Walk):
        def step(self, key, state, action, params):
            return state, state, 0.0, False, {"action_mask": np.zeros(3, bool)}

    with pytest.raises(RunError, match="action_mask with no legal action"):
        train_idle(EmptyMask(discrete=True))


def test_act_needs_the_mask_that_training_had():
    policy = train_idle(MaskByMethod).policy
    with pytest.raises(UsageError, match="needs action_mask"):
        policy.act(np.zeros(1))
    with pytest.raises(UsageError, match="action_mask allows no action"):
        policy.act(np.zeros(1), action_mask=[0, 0, 0])


def test_an_episode_without_the_success_key_did_not_succeed():
    """The first episode reports success before its end, in an earlier rollout."""
    spec, statistics = Spec.of(UNIT, UNIT), EpisodeStatistics(1)
    for first, terminated, success in [
        ([0], [], [np.nan, 1, np.nan]),
        ([2, 4], [1, 3, 5], [np.nan] * 6),
        ([1], [0, 3], [np.nan, np.nan, 1, 0]),
    ]:
        batch = make_single_rollout(spec, np.zeros(len(success)), first, terminated)
        timestep = batch.timestep._replace(success=np.float32(success)[:, None])
        statistics.add(batch._replace(timestep=timestep))
    assert statistics.take_metrics()["success_rate"] == 1 / 4


IMAGE = spaces.Box(0, 255, (8, 8, 1), np.uint8)
WIDE = spaces.Box(-np.inf, np.inf, (1,), np.float64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda t: np.full((8, 8, 1), 0.5), None, IMAGE), "'observation' has the value 0.5"),
        ((lambda t: np.full((8, 8, 1), 300), None, IMAGE), "'observation' has the value 300"),
        ((lambda t: t, None, spaces.Discrete(4)), "observation 'observation' that is not categ"),
        ((lambda t: 0.5, None, spaces.Discrete(4)), "'observation' has the value 0.5"),
        ((lambda t: [5.2e6 + 0.1 * t], None, WIDE), "Element 0 of the observation 'observation'"),
        ((lambda t: None if t == 2 else [0.0],), "None as a non-terminal observation"),
        ((None, lambda t: {"duration": 60.0 * t}), r'info\["duration"\] only grows'),
        ((None, lambda t: {"duration": 0.02}), r'info\["duration"\] is 0.02'),
        ((None, lambda t: {"duration": "long"}), r"info\['duration'\] is 'long'"),
    ],
)
def test_values_that_would_be_misread_are_errors_that_name_the_field(arguments, message):
    with pytest.raises((UsageError, RunError), match=message):
        train_idle(lambda: Scriptable(*arguments))


class ResetWithoutSeed(Scriptable):
    def reset(self):
        self.time = 0
        return self.np_random.random(1), {}


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: Scriptable(lambda t: None if t == 5 else [0.0]),
        lambda: Scriptable(lambda t: [1e5 + t], None, WIDE),
        lambda: Scriptable(lambda t: [1 + 1e-9 * t], None, WIDE),
        lambda: Scriptable(info=lambda t: {"duration": 5 if t == 5 else 1}),
        lambda: wrappers.TimeLimit(ResetWithoutSeed(), 9),
    ],
)
def test_unusual_but_valid_environments_train(make_env):
    assert train_idle(make_env, 150).metrics[-1]["episode_length"] == 5


def test_a_reset_without_a_seed_parameter_is_seeded():
    with EnvFactory(ResetWithoutSeed) as factory:
        vector = factory.make_vector(1, 0)
        one, again, other = (vector.reset(x).observation["observation"] for x in (1, 1, 2))
    assert one == again != other


class MultiAgent(Scriptable):
    possible_agents = ("left", "right")


class OldGymBox:
    __module__ = "gym.spaces.box"


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: wrappers.NormalizeObservation(Constant()), "NormalizeObservation .* normalises"),
        (lambda: wrappers.NormalizeReward(Constant()), "NormalizeReward"),
        (lambda: SyncVectorEnv([lambda: wrappers.NormalizeObservation(Constant())]), "Normalize"),
        (lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([Constant])), "Normalize"),
        (MultiAgent, "PettingZoo"),
        (lambda: Scriptable(observation_space=OldGymBox()), "import gymnasium as gym"),
        (lambda: wrappers.TransformReward(Constant(), lambda r: np.ones(2)), "one number"),
    ],
)
def test_an_unsupported_environment_gets_the_remedy(make_env, message):
    with pytest.raises(UsageError, match=message):
        train_idle(make_env)


def test_spaces_are_read_after_the_first_reset():
    class Reconfigured(Scriptable):
        def reset(self, **keywords):
            self.action_space = spaces.Box(0, 10, (1,))
            return super().reset(**keywords)

    policy = train_idle(Reconfigured).policy
    assert policy.act(0.3)[0] == 5
    assert foresail.evaluate(policy, Reconfigured, episodes=1).mean_return == 5


def test_each_instance_gets_its_own_containers():
    signs, kwargs = [], {"config": {"sign": -1}}

    def make_env(config):
        signs.append(config.pop("sign", 1))
        return Constant()

    run = train_idle(make_env, env_kwargs=kwargs, num_envs=3)
    assert signs == [-1] * 3
    assert run.run_config.options.env_kwargs == kwargs == {"config": {"sign": -1}}


def test_a_config_constructor_gets_the_keywords_as_one_dictionary():
    def make_env(env_config):
        return Constant(limit=env_config.get("limit", 4))

    for kwargs, expected in [(None, 4), ({"limit": 2}, 2), ({"env_config": {"limit": 3}}, 3)]:
        assert train_idle(make_env, env_kwargs=kwargs).metrics[-1]["episode_length"] == expected


@pytest.mark.parametrize("reseeds", [False, True])
def test_global_generators_follow_the_seed_and_evaluation_leaves_them_alone(reseeds):
    def collect_training_values(**options):
        instances = []

        class GlobalRandom(Constant):
            def __init__(self):
                super().__init__()
                self.values = []
                instances.append(self)

            def reset(self, *, seed=None, options=None):
                if reseeds and seed is not None:
                    np.random.seed(seed)
                return super().reset(seed=seed)

            def step(self, action):
                self.values += [np.random.random(), random.random()]
                return super().step(action)

        train_idle(GlobalRandom, **options)
        return instances[0].values

    state = random.getstate()
    values = collect_training_values(seed=1)
    assert values == collect_training_values(seed=1, eval_every=32)
    assert set(values).isdisjoint(collect_training_values(seed=2))
    assert random.getstate() == state


def test_max_episode_steps_overrides_an_normalised_time_limit():
    env = gymnasium.make("Pendulum-v1")
    run = train_idle(env, 500, max_episode_steps=500)
    assert run.metrics[-1]["episode_length"] == 500
    assert env.get_wrapper_attr("_max_episode_steps") == 200


def test_vector_environments_are_seeded_and_capped():
    envpool = pytest.importorskip("envpool")

    def make_vector_with_config():
        env = gymnasium.make_vec("Pendulum-v1", 2, "sync")
        env.config = {}
        return env

    def reset_with(make_env, seed):
        with EnvFactory(make_env) as factory:
            return factory.make_vector(2, seed).reset(seed).observation["observation"].tolist()

    for make_env in (
        make_vector_with_config,
        lambda: envpool.make_gymnasium("Pendulum-v1", num_envs=2),
    ):
        assert reset_with(make_env, 1) == reset_with(make_env, 1) != reset_with(make_env, 2)
    with EnvFactory("envpool/CliffWalking-v1") as factory:
        assert factory.spec.episode_limit is None


class Exits(Constant):
    def __init__(self, exits):
        super().__init__()
        self.exits = exits

    def step(self, action):
        if self.exits:
            os._exit(3)
        return super().step(action)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("index", [0, 1])
def test_the_death_of_an_async_worker_is_reported(index):
    makers = [functools.partial(Exits, i == index) for i in range(2)]
    with (
        pytest.raises(RunError, match=rf"environment {index} \(exit status 3\) died"),
        EnvFactory(lambda: AsyncVectorEnv(makers, context="fork")) as factory,
    ):
        vector = factory.make_vector(2, 0)
        vector.reset(0)
        vector.step(np.zeros((2, 1), "f4"))


class Device(Constant):
    """Holds an exclusive port, and logs its calls."""

    is_open, calls = False, None

    def __init__(self):
        if Device.is_open:
            raise OSError("the port is busy")
        super().__init__()
        Device.is_open, Device.calls = True, []

    def reset(self, **keywords):
        self.calls.append("reset")
        return super().reset(**keywords)

    def step(self, action):
        self.calls.append("step")
        return super().step(action)

    def close(self):
        Device.is_open = False


def test_steps_bounds_the_use_of_a_single_instance():
    with pytest.raises(UsageError, match=r"port is busy.*--num-envs 1"):
        foresail.train(Idle(), Device, 100)
    policy = foresail.train(Idle(), Device, 100, num_envs=1).policy
    assert Device.calls.count("step") == 100
    assert foresail.evaluate(policy, Device).episodes == 10
    with Device() as device:
        foresail.train(Idle(), device, 100)
        assert Device.calls.count("step") == 100
    run = foresail.train(Idle(), Device, 100, num_envs=1, eval_episodes=2)
    eval_steps = sum(row.get("eval_steps", 0) for row in [*run.metrics, run.delivery])
    assert Device.calls.count("step") == 100 + eval_steps > 100


def test_a_single_instance_starts_its_episode_after_compilation(monkeypatch):
    monkeypatch.setattr(
        "foresail.training.trainer.wait_for_compilation", lambda: Device.calls.append("compiled")
    )
    foresail.train(Idle(), Device, 8, num_envs=1)
    assert Device.calls[:4] == ["reset", "compiled", "reset", "step"]


def test_an_environment_may_change_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "simulator").mkdir()

    def make_env():
        os.chdir("simulator")
        return Constant()

    train_idle(make_env, out="run", num_envs=2)
    assert (tmp_path / "run/policy.safetensors").exists()
    assert not list((tmp_path / "simulator").iterdir()) and tmp_path.samefile(".")


@pytest.mark.parametrize("has_init", [False, True])
def test_a_file_loads_as_with_python_m(has_init, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["foresail", "train", "--steps", "1"])
    package = tmp_path / f"plant_{time.monotonic_ns()}"
    (package / "envs").mkdir(parents=True)
    for directory in (package, package / "envs") if has_init else ():
        (directory / "__init__.py").touch()
    (package / "constants.py").write_text("LIMIT = 7")
    code = f"""
        import argparse, tiny, {package.name}.constants
        from ..constants import LIMIT
        argparse.ArgumentParser().parse_args()
        def make():
            return tiny.Constant(limit=LIMIT)
    """
    (package / "envs/tank.py").write_text(textwrap.dedent(code))
    with EnvFactory(f"{package.name}/envs/tank.py:make") as factory:
        assert factory.first.limit == 7


def make_env_with_text():
    space = spaces.Dict(position=UNIT, mission=spaces.Text(9))
    return Scriptable(lambda time: {"position": [0.0], "mission": "centre"}, None, space)


def test_text_is_omitted_by_the_call_that_the_error_prints(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "ppo", "test_boundary:make_env_with_text"]) == 2
    expected = "foresail train ppo test_boundary:make_env_with_text --ignore-keys mission"
    assert expected in capsys.readouterr().err and not list(tmp_path.iterdir())
    policy = train_idle(make_env_with_text, ignore_keys=["mission"]).policy
    assert foresail.evaluate(policy, make_env_with_text, episodes=1).mean_return == 5
