"""The table of defaults, and the structure of the agent classes."""

import dataclasses
import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from tiny import UNIT

from foresail import DQN, PPO, SAC, STEVE, Agent, Spec
from foresail.agents import AGENTS
from foresail.agents.components.minibatches import split_into_chunks


def test_resolved_settings_equal_the_baseline():
    """After a deliberate change, run: python benchmarks/regression.py --record settings"""
    regression = runpy.run_path(Path(__file__).parents[1] / "benchmarks/regression.py")
    assert regression["resolve_settings"]() == regression["read_baseline"]("settings")


@pytest.mark.parametrize("agent_class", AGENTS.values(), ids=AGENTS)
def test_every_resolved_default_is_explained_and_resolving_again_changes_nothing(agent_class):
    actions = UNIT if agent_class.requires_continuous_actions else spaces.Discrete(2)
    agent, spec = agent_class(learning_rate=0.5), Spec.of(UNIT, actions, num_envs=999, steps=10**5)
    resolved = agent.resolve(spec)
    changed = {k: v for k, v in resolved.values().items() if v != getattr(agent, k)}
    assert {x.name: x.value for x in agent.explain_defaults(spec) if x.reason} == changed
    assert resolved.resolve(dataclasses.replace(spec, steps=10**7)) == resolved


@pytest.mark.parametrize("agent_class", [SAC, STEVE, DQN])
def test_default_updates_for_each_vector_step_are_limited(agent_class):
    spec = Spec.of(UNIT, spaces.Discrete(2) if agent_class is DQN else UNIT, num_envs=4096)
    assert agent_class().resolve(spec).updates_per_step * 4096 == 64
    assert agent_class(updates_per_step=1).resolve(spec).updates_per_step == 1


def test_a_prime_rollout_length_gets_long_padded_chunks():
    agent = PPO(memory="gru", rollout_length=101).resolve(Spec.of(UNIT, UNIT))
    chunks = split_into_chunks(agent, np.arange(1, 102)[:, None])
    assert agent.chunk_length == 26
    assert chunks.T.ravel().tolist() == [*range(1, 102), 0, 0, 0]


@pytest.mark.parametrize("agent_class", AGENTS.values(), ids=AGENTS)
def test_an_agent_inherits_no_behaviour_but_agents(agent_class):
    for base in set(agent_class.__mro__[1:]) - set(Agent.__mro__):
        members = [x for name, x in vars(base).items() if not name.startswith("_")]
        assert not any(inspect.isfunction(x) or isinstance(x, property) for x in members), base
