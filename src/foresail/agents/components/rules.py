"""Rules for defaults, and their evaluation. `agents/defaults.py` is the table of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from foresail.core.settings import Settings
from foresail.core.spaces import Spec


class Task:
    """The input of a rule: the spec, and as attributes the settings as resolved so far."""

    def __init__(self, agent: Settings, spec: Spec) -> None:
        self.spec, self.settings = spec, agent.values()
        self.defaults: dict[str, ResolvedDefault] = {}
        self.width = sum(leaf.width for leaf in spec.observations)
        self.has_images, self.is_paper = bool(spec.images), self.preset == "paper"
        self.is_recurrent = self.settings.get("memory", "none") != "none"

    def __getattr__(self, name: str) -> Any:
        return self.settings[name]


class Rule:
    """Defaults, each a constant or a function of the task, that apply where `condition` holds."""

    def __init__(
        self,
        reason: str,
        condition: Callable[[Task], object] = lambda task: True,
        *,
        overrides: bool = False,
        **values: Callable[[Task], object] | float | str | tuple[int, ...],
    ) -> None:
        """With `overrides`, the values replace earlier ones, which cannot work on the task."""
        self.reason, self.condition = reason, condition
        self.overrides, self.values = overrides, values


class ResolvedDefault(NamedTuple):
    name: str
    value: Any
    reason: str


def evaluate_rules(
    agent: Settings, rules: Sequence[Rule], spec: Spec
) -> dict[str, ResolvedDefault]:
    task = Task(agent, spec)
    for rule in rules:
        for name, value in rule.values.items() if rule.condition(task) else ():
            if rule.overrides or task.settings.get(name) is None:
                task.settings[name] = value(task) if callable(value) else value
                task.defaults[name] = ResolvedDefault(name, task.settings[name], rule.reason)
    return task.defaults
