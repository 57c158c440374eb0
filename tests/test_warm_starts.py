"""Runs that start from a dataset, a controller or an earlier run."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from tiny import Cue, Tank, Walk, have_same_weights, pump_four

import foresail
from foresail import DQN, PPO, SAC, TD3, UsageError
from foresail.agents.components import penalties
from foresail.cli import main
from foresail.core.spaces import Spec
from foresail.core.timestep import make_blank_timestep
from foresail.evaluation.controllers import Controllers, make_controller_factory
from foresail.training.controller_handover import ControllerHandover
from foresail.training.warm_start import transfer_state

SMALL = {"hidden": (16,), "batch_size": 32, "optimizer": "adam", "learning_rate": 5e-3}


class UntouchableTank(Tank):
    def reset(self, **keywords):
        raise AssertionError("An offline run must not use the environment.")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "tank.parquet"
    return foresail.record_dataset(Tank, 1000, path, controller=pump_four, action_noise=0.1)


def get_pump(policy):
    return policy.act(np.float32([1, 0.5]))[0][0]


def test_the_continuous_penalty_balances_the_critic_at_a_known_distance():
    """The data is ±0.3 and Q = 7·a, so with w = 1.25 the action is 0.3 / √(w² − 1) = 0.4."""
    data, gradient = jnp.array([[-0.3], [0.3]]), jnp.full((2, 1), 7.0)

    def compute_loss(action, weight, value_at_risk):
        actions = jnp.full((2, 1), action)
        arguments = (actions, actions, data, gradient, value_at_risk, jnp.ones(2))
        return weight * penalties.compute_continuous_penalty(*arguments) - 7 * action

    assert jax.grad(compute_loss)(0.4, 1.25, 0) == pytest.approx(0, abs=1e-5)
    # A value at risk of 700 doubles the slope, so half of the weight has the same effect.
    assert jax.grad(compute_loss)(0.4, 0.625, 700) == pytest.approx(0, abs=1e-5)


def test_offline_learning_improves_within_the_data_and_goes_on_online(log, tmp_path):
    """The data has 4 ± 0.5 and the best action is 6, so offline it is 4 + 0.5 / √3."""
    options = {"data": log, "offline_updates": 1500, "out": tmp_path}
    run = foresail.train(SAC(**SMALL), UntouchableTank, 0, **options)
    assert get_pump(run.policy) == pytest.approx(4.29, abs=0.15)
    assert {row["step"] for row in run.metrics} == {0} and run.metrics[-1]["updates"] == 1500
    assert "updates" in foresail.report(run, tmp_path / "report.svg").read_text()
    run = foresail.resume(tmp_path, 2000, env=Tank)
    assert run.metrics[-1]["updates"] == 3500
    assert get_pump(run.policy) > 5.5


def test_an_interrupted_offline_run_ends_as_an_unbroken_one(log, tmp_path):
    agent, options = TD3(**SMALL), {"data": [log, log], "offline_updates": 128}
    unbroken = foresail.train(agent, Tank, 0, **options)
    stopped = foresail.train(agent, Tank, 0, callback=lambda row: True, **options)
    assert stopped.metrics[-1]["updates"] == 32 and stopped.stop_reason == "callback"
    resumed = foresail.resume(stopped.save(tmp_path), env=Tank)
    assert have_same_weights(resumed.state, unbroken.state)
    assert [row["updates"] for row in resumed.metrics] == [32, 64, 96, 128]


def test_dqn_with_memory_learns_a_cue_from_random_logs_with_no_simulator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    foresail.record_dataset(Cue(1), 600, "a.csv", controller=lambda x: 0, action_noise=1)
    columns = {"observation": ["observation_0", "observation_1"], "action": ["action_0"]}
    columns |= {"reward": "reward", "episode": "episode", "terminated": "terminated"}
    agent = DQN(memory="gru", memory_size=8, window=2, burn_in=0, **SMALL)
    with pytest.raises(UsageError, match="needs action_bounds"):
        foresail.train(agent, "none", 0, data="a.csv", columns=columns)
    columns["action_bounds"] = [[0, 1]]
    run = foresail.train(agent, "none", 0, data="a.csv", columns=columns, offline_updates=400)
    assert foresail.evaluate(run, Cue(1), episodes=20).mean_return == 1
    with pytest.raises(UsageError, match="no simulator"):
        foresail.evaluate(run)


def test_a_controller_sets_the_level_and_a_directory_never_runs_it(tmp_path, capsys):
    (file := tmp_path / "pump.py").write_text("def control(observation):\n    return 8.0\n")
    agent, out = SAC(warmup_steps=192, rollout_length=16, **SMALL), tmp_path / "run"
    options = {"controller": f"{file}:control", "offline_updates": 600, "out": out}
    foresail.train(agent, Tank, 300, callback=lambda row: row["step"] > 50, **options)
    assert main(["resume", str(out), "--env", f"{tiny.__file__}:Tank"]) == 2
    assert f"--controller {file}:control" in capsys.readouterr().err
    run = foresail.resume(out, env=Tank, controller=f"{file}:control")
    returns = [row["episode_return"] for row in run.metrics if "episode_return" in row]
    assert np.mean(returns[:6]) == pytest.approx(-8, abs=0.5)
    assert min(returns) > -10.5  # Random actions have a mean of −10.4, and often fall below −14.
    assert 5 < get_pump(run.policy) < 7.8


def test_a_resumed_run_keeps_the_fallback(tmp_path):
    """Once the target moves to 20, every reward is below those of the warm-up."""
    agent = TD3(warmup_steps=32, rollout_length=16, **SMALL)
    options = {"controller": pump_four, "offline_updates": 16, "eval_every": 0}
    foresail.train(agent, Tank, 96, out=tmp_path, **options)
    env = Tank()
    env.target = 20
    with pytest.raises(UsageError, match="Pass it again as controller"):
        foresail.resume(tmp_path, 128, env=env)
    run = foresail.resume(tmp_path, 128, env=env, controller=pump_four)
    counts = {row["step"]: row["fallback_steps"] for row in run.metrics}
    assert counts[128] > counts[96]
    assert "fallback_steps" not in foresail.resume(run, 160, controller=None).metrics[-1]


def test_a_reward_below_the_warm_up_gives_the_rest_of_the_episode_to_the_controller():
    spec = Spec.of(tiny.UNIT, tiny.UNIT)
    controllers = Controllers(make_controller_factory(lambda observation: 1.0), spec)
    handover, blank = ControllerHandover(controllers, 10, 1), make_blank_timestep(spec, 1)
    rows = [(0, "first", 0), (1, "", -2), (10, "", -2), (11, "", -3), (12, "", 0)]
    rows += [(13, "truncated", -9), (13, "first", 0)]
    actions = []
    for step, flag, reward in rows:
        flags = {name: np.array([name == flag]) for name in ("first", "truncated")}
        timestep = blank._replace(reward=np.float32([reward]), **flags)
        action = handover.choose_actions(step, timestep, np.float32([[-1]]), np.array([True]))
        actions.append(action.item())
    assert (actions, handover.fallback_steps) == ([1, 1, -1, 1, 1, -1, -1], 2)


def test_ppo_imitates_a_controller_and_then_improves_on_it():
    agent = PPO(hidden=(16,), optimizer="adam", learning_rate=0.01, warmup_steps=1024)
    run = foresail.train(agent, Tank, 3000, controller=lambda observation: 8.0, eval_every=0)
    returns = [row["episode_return"] for row in run.metrics]
    assert min(returns) > -9.5  # The controller has −8.
    assert returns[3] == pytest.approx(-8, abs=0.5) and returns[-1] > -5
    with pytest.raises(UsageError, match="only for a controller"):
        foresail.train(agent, Tank, 3000)


@pytest.mark.parametrize("agent_class", [SAC, PPO])
@pytest.mark.extended(always=["SAC"])
def test_init_from_takes_the_weights_the_statistics_and_the_architecture(agent_class, tmp_path):
    first = foresail.train(agent_class(**SMALL), Tank, 100, out=tmp_path / "a", eval_every=0)
    seen = []

    class Probe(foresail.Callback):
        def on_start(self, context):
            seen.append(get_pump(context.policy))
            context.stop_training()

    agent = agent_class(optimizer="adam")
    second = foresail.train(
        agent, Tank, 100, init_from=first.path, callback=Probe(), eval_every=0, seed=1
    )
    assert seen == [get_pump(first.policy)]
    assert second.agent.hidden == (16,) and not getattr(second.agent, "random_start", False)
    assert have_same_weights(second.state.critic, first.state.critic)
    assert json.dumps(second.run_config.to_json()["options"]["init_from"]).endswith('a"')
    with pytest.raises(UsageError, match=r"init_from has hidden=\(16,\)"):
        foresail.train(agent_class(hidden=(8,)), Tank, 100, init_from=first)
    with pytest.raises(UsageError, match="same spaces"):
        foresail.train(agent, Walk(), 100, init_from=first)


@pytest.mark.parametrize(
    ("agent", "env", "options", "message"),
    [
        ("sac", Tank, {"steps": 0}, "needs data"),
        ("ppo", Tank, {"data": "a.csv"}, "Use sac"),
        ("sac", Tank, {"data": "missing.csv"}, "no file"),
        ("sac", "none", {"data": "a.csv"}, "steps=0"),
        ("sac", Tank, {"data": "a.csv", "steps": 0, "eval_every": 5}, "needs eval_env"),
        ("sac", Tank, {"controller": "thermostat"}, "FILE.py:NAME"),
        ("sac", Walk(), {"controller": pump_four}, "compiled"),
    ],
)
def test_a_wrong_start_is_rejected_before_anything_is_written(
    agent, env, options, message, tmp_path
):
    with pytest.raises(UsageError, match=message):
        foresail.train(agent, env, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("memory", ["none", "gru"])
@pytest.mark.extended(always=["none"])
def test_a_randomised_critic_transfers_as_its_value_at_the_mean_dynamics(memory):
    randomize = {"attribute": {"target": {"value": [5, 7]}}}
    first = foresail.train(
        TD3(memory=memory, hidden=(4,)), Tank, 20, randomize=randomize, eval_every=0
    )
    spec = foresail.Spec.of(Tank.observation_space, Tank.action_space, steps=20)
    state = transfer_state(first.agent.init(jax.random.key(1), spec), spec, first)
    observation, action = {"observation": jnp.array([[1.0, 0.5]])}, jnp.array([[0.2]])
    dynamics = {"dynamics": first.policy.parameters.normalizer.moments["dynamics"].mean[None]}
    expected = first.agent.value(first.state, observation | dynamics, action)
    assert first.agent.value(state, observation, action) == pytest.approx(
        np.asarray(expected), rel=1e-4
    )
