"""Stochastic ensemble value expansion (Buckman et al. 2018, arXiv 1807.01675).

The paper's agent, `expansion="steve"`, is the update of `td3.py` with the critics' target replaced
by Σ_h w_h·μ_h. Here μ_h and v_h are the mean and variance, over ensembles of models and critics, of
the target after h model steps, and w_h ∝ 1/v_h. `ops/expansion.py` has the equations.

The default applies the same idea to the data: `sac.py`, or `dqn.py` for discrete actions, also
learns from the model's rollouts, as far as the ensemble agrees (`components/model_rollouts.py`).
The actor's gradient also passes through the model (`components/model_gradients.py`).
"""

import dataclasses
from typing import Any, ClassVar, final

from foresail.agents import defaults, sac
from foresail.agents.base import Agent
from foresail.agents.components import actor_critic, exploration
from foresail.agents.components.presets import EXPANSION_PAPER
from foresail.agents.components.rules import ResolvedDefault
from foresail.agents.components.settings import (
    ActorCriticSettings,
    Expansion,
    OptimizerChoice,
    Pessimism,
    Presets,
)
from foresail.agents.dqn import DQN
from foresail.core.errors import UsageError
from foresail.core.spaces import Spec


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class STEVE(ActorCriticSettings, Agent):
    """An ensemble world model that is trusted where it agrees: for when each step is costly."""

    name: ClassVar[str] = "steve"
    default_rules = defaults.STEVE
    presets: ClassVar[Presets] = {
        "paper": EXPANSION_PAPER
        | {"expansion": "steve", "optimizer": "adam", "critics": 4, "reward_models": 4}
    }

    expansion: Expansion | None = None  # type: ignore[assignment]
    """How the world model is used: its rollouts as training data, which is the default, or in the
    critic's targets, with one of five weightings of their horizons."""
    optimizer: OptimizerChoice = "soap"
    pessimism: Pessimism = "auto"
    stochastic: bool = True

    def resolve(self, spec: Spec) -> Any:
        return (
            self._as_q_learner(spec).resolve(spec)
            if self._has_no_actor(spec)
            else super().resolve(spec)
        )

    def explain_defaults(self, spec: Spec) -> list[ResolvedDefault]:
        if self._has_no_actor(spec):
            return self._as_q_learner(spec).explain_defaults(spec)
        return super().explain_defaults(spec)

    def _has_no_actor(self, spec: Spec) -> bool:
        return not spec.actions.continuous and self.expansion in (None, "none", "rollouts")

    def _as_q_learner(self, spec: Spec) -> DQN:
        """With discrete actions, the maximum over Q-values replaces the actor."""
        own_defaults = STEVE().values()
        given: dict[str, Any] = {"expansion": "rollouts"} | {
            k: x
            for k, x in self.values().items()
            if x is not own_defaults[k] and x != own_defaults[k]
        }
        for name in sorted(given.keys() - DQN.get_field_types().keys()):
            raise UsageError(f"With discrete actions steve has no actor, so {name} has no meaning.")
        if self.expansion == "none":  # The same updates, without the model.
            with_model = dataclasses.replace(DQN(**given), expansion="rollouts")
            given |= {x.name: x.value for x in with_model.explain_defaults(spec)}
        return DQN(**given)

    validate_spec = actor_critic.validate_spec
    replay_plan = actor_critic.plan_replay
    init = actor_critic.init_state
    observe = actor_critic.observe
    act = exploration.act
    act_with_noise = exploration.act_with_noise
    get_noise_size = exploration.get_noise_size
    memory_width = exploration.get_memory_width
    value = actor_critic.compute_value
    has_world_model = property(actor_critic.has_world_model)
    extend_block = actor_critic.extend_block
    update = actor_critic.update
    update_world_model = actor_critic.update_world_model
    update_actor_critic = sac.update_actor_critic
