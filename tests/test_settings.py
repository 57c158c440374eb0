import dataclasses

import pytest
from gymnasium import spaces

import foresail
from foresail import PPO, SAC, UsageError
from foresail.agents import AGENTS
from foresail.core.settings import parse_count
from foresail.runs.settings_file import read_config


@pytest.mark.parametrize(
    ("text", "count"),
    [("1e6", 10**6), ("1_000_000", 10**6), ("200k", 200_000), ("1.5M", 1_500_000)],
)
def test_counts(text, count):
    assert parse_count(text) == count


@pytest.mark.parametrize("text", ["", "1.5", "nan", "inf", "k", "ten", "1e999999"])
def test_bad_counts(text):
    with pytest.raises(UsageError, match="integer"):
        parse_count(text)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"gamma": 1.5}, "gamma must be a number, at least 0 and at most 1 or auto; got 1.5"),
        ({"gamma": float("nan")}, "gamma must be"),
        ({"learning_rate": 0}, "above 0"),
        ({"hidden": [64, 0]}, "hidden must be a list"),
        ({"memory": "rnn"}, "one of none, gru, lstm"),
        ({"hindsight": "yes"}, "true or false"),
        ({"batch_size": True}, "integer"),
        ({"preset": "papers"}, "Did you mean 'paper'"),
    ],
)
def test_bad_settings_name_their_cause(keywords, message):
    with pytest.raises(UsageError, match=message):
        SAC(**keywords)


def test_given_values_override_the_preset_even_when_equal_to_the_default():
    assert SAC(preset="paper").tau == 0.005
    assert SAC(preset="paper", tau=SAC().tau).tau == SAC().tau
    assert SAC(preset="paper", tau=0.5).hidden == (256, 256)


def test_agents_are_frozen_and_canonical():
    agent = PPO(hidden=[64, 32], epochs=3.0)
    assert agent == PPO(hidden=(64, 32), epochs=3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        agent.gamma = 0.5


@pytest.mark.parametrize("agent", AGENTS.values())
def test_every_agent_is_public_and_has_a_paper_preset(agent):
    assert getattr(foresail, agent.__name__)(preset="paper") != agent()


def test_a_file_as_windows_saves_it(tmp_path):
    path = tmp_path / "a.toml"
    path.write_bytes(b'\xef\xbb\xbflearning-rate = 1e-3\r\nsteps = "2k"\r\n')
    assert read_config(path, PPO) == ({"learning_rate": 1e-3}, {"steps": "2k"})


def test_a_misspelt_key_names_the_file(tmp_path):
    (tmp_path / "a.toml").write_text("epoch = 3")
    with pytest.raises(UsageError, match=r"a\.toml.*Did you mean 'epochs'"):
        read_config(tmp_path / "a.toml", PPO)


def test_defaults_follow_from_the_spaces_and_the_budget():
    box, choice = spaces.Box(-1, 1, (2,)), spaces.Discrete(4)

    def spec(observations, actions, steps):
        return foresail.Spec.of(observations, actions, steps=steps, episode_limit=1000)

    runs = [spec(box, box, 200_000), spec(box, box, 400_000), spec(box, choice, 200_000)]
    assert [foresail.PPO().default_num_envs(run) for run in runs] == [4, 16, 16]
    agents = [foresail.SAC(), foresail.SAC(preset="paper"), foresail.SAC(expansion="mve")]
    resolved = [agent.resolve(runs[0]) for agent in agents]
    assert [(x.policy_delay, x.recency) for x in resolved] == [(3, 2), (1, 0), (1, 0)]
    assert foresail.TD3(preset="paper").resolve(runs[0]).policy_delay == 2
