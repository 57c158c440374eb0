"""Model-based value expansion (Feinberg et al. 2018), as the baseline of Buckman et al. 2018.

It is `steve.py` with all weight on the longest horizon. The paper preset adds TD-k.
"""

import dataclasses
from typing import ClassVar, final

from foresail.agents import defaults, sac
from foresail.agents.base import Agent
from foresail.agents.components import actor_critic, exploration
from foresail.agents.components.presets import EXPANSION_PAPER
from foresail.agents.components.settings import ActorCriticSettings, Expansion, Presets


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class MVE(ActorCriticSettings, Agent):
    """Model-based value expansion: STEVE's baseline, which always uses the longest horizon."""

    name: ClassVar[str] = "mve"
    default_rules = defaults.MVE
    presets: ClassVar[Presets] = {
        "paper": EXPANSION_PAPER | {"critics": 1, "reward_models": 1, "td_k": True}
    }

    expansion: Expansion = "mve"
    stochastic: bool = True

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
