"""The settings that are worth searching for each agent, and their ranges."""

from collections.abc import Sequence
from typing import NamedTuple

from foresail.agents import Agent
from foresail.agents.components.settings import NetworkSettings


class LogUniform(NamedTuple):
    low: float
    high: float


Ranges = dict[str, LogUniform | Sequence[object]]
"""For each setting, an interval or the values to choose from."""

_CHOICES: dict[str, Sequence[object]] = {
    "gamma": (0.9, 0.95, 0.98, 0.99, 0.995),
    "entropy_bonus": (0.0, 0.001, 0.003, 0.01, 0.03),
    "trace_decay": (0.5, 0.8, 0.9, 0.95),
    "epochs": (1, 2, 4, 10),
    "clip_range": (0.1, 0.2, 0.3),
    "n_step": (1, 3, 5),
    "tau": (0.005, 0.02, 0.05, 0.1),
    "entropy_target": (-2.0, -1.0, -0.5, 0.0),
    "exploration_noise": (0.1, 0.2, 0.4),
    "horizon": (1, 2, 3, 5),
    "final_epsilon": ((0.01,), (0.05,), (0.1,)),
}


def get_search_ranges(agent: Agent) -> Ranges:
    """Return ranges around a resolved agent, each of which includes the agent's own value."""
    if not isinstance(agent, NetworkSettings):
        return {}
    values = agent.values()
    choices = {name: options for name, options in _CHOICES.items() if name in values}
    choices.pop("exploration_noise" if values.get("stochastic") else "entropy_target", None)
    if not agent.has_world_model:
        choices.pop("horizon", None)
    choices["hidden"] = [tuple(max(int(x * f), 1) for x in values["hidden"]) for f in (0.5, 2)]
    if steps := values.get("exploration_steps"):
        choices["exploration_steps"] = [min(max(int(steps * f), 1), 10**9) for f in (0.3, 3)]
    if agent.uses_replay:
        choices["batch_size"] = [max(int(values["batch_size"] * f), 2) for f in (0.5, 2)]
        if steps := values.get("target_steps"):
            choices["target_steps"] = [max(steps // 4, 1), steps * 4]
    ranges: Ranges = {}
    if isinstance(agent.optimizer, str):
        rate = values["learning_rate"]
        ranges["learning_rate"] = LogUniform(rate / 5, rate * 5)
    return ranges | {name: list(dict.fromkeys([values[name], *x])) for name, x in choices.items()}
