"""Recurrent deterministic policy gradient with hindsight (Peng et al. 2018, arXiv 1710.06537).

Actor and critic each have a feed-forward branch and a recurrent one, and the critic also reads the
true dynamics parameters. The paper preset makes the update of `td3.py` with one critic. The
defaults make that of `sac.py`: without its twin critics and entropy, the actor drifts away from
the object before it finds a reward.
"""

import dataclasses
from typing import ClassVar, Literal, final

from foresail.agents import defaults, sac
from foresail.agents.base import Agent
from foresail.agents.components import actor_critic, exploration
from foresail.agents.components.presets import ACTOR_CRITIC_PAPER
from foresail.agents.components.settings import ActorCriticSettings, Presets
from foresail.core.settings import Size


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class RDPG(ActorCriticSettings, Agent):
    """Recurrent DPG with hindsight: for randomised, hidden dynamics."""

    name: ClassVar[str] = "rdpg"
    default_steps: ClassVar[int] = 500_000
    default_rules = defaults.RDPG
    presets: ClassVar[Presets] = {
        "paper": ACTOR_CRITIC_PAPER
        | {
            "memory": "lstm",
            "memory_size": 128,
            "memory_shortcut": False,
            "stochastic": False,
            "target_actor": True,
            "random_actions": 0.1,
            "hidden": (128, 128),
            "critics": 1,
            "batch_size": 128,
            "learning_rate": 5e-4,
            "tau": 0.005,
            "gamma": 0.99,
            "updates_per_step": 0.01,
            "burn_in": 0,
            "hindsight_goals": "final",
        }
    }

    memory: Literal["none", "gru", "lstm"] = "gru"
    memory_wiring: Literal["beside", "through", "branches"] = "branches"
    memory_size: Size = 32
    hindsight: bool = True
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
