"""Deep deterministic policy gradient (Lillicrap et al. 2016, arXiv 1509.02971).

It is the update of `td3.py` with one critic, no target noise and no policy delay.
"""

import dataclasses
from typing import ClassVar, final

from foresail.agents import defaults, td3
from foresail.agents.base import Agent
from foresail.agents.components import actor_critic, exploration
from foresail.agents.components.presets import ACTOR_CRITIC_PAPER
from foresail.agents.components.settings import ActorCriticSettings, Presets
from foresail.core.settings import NonNegativeFloat, SmallPositiveInt


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class DDPG(ActorCriticSettings, Agent):
    """Deep deterministic policy gradient: continuous actions, one critic."""

    name: ClassVar[str] = "ddpg"
    default_rules = defaults.ACTOR_CRITIC
    # Departures: the critic has the actor's learning rate and no L2 penalty, since one setting
    # serves both networks, and the action enters at its first layer, as in every critic here.
    presets: ClassVar[Presets] = {
        "paper": ACTOR_CRITIC_PAPER
        | {
            "hidden": (400, 300),
            "batch_size": 64,
            "learning_rate": 1e-4,
            "tau": 0.001,
            "exploration": "ou",
            "action_penalty": 0.0,
        }
    }

    critics: SmallPositiveInt = 1
    target_actor: bool = True
    action_penalty: NonNegativeFloat = 1e-3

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
    update_actor_critic = td3.update_actor_critic
