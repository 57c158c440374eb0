"""The algorithms. Each is a frozen dataclass of settings with pure `init`, `act` and `update`."""

from foresail.agents.base import Agent
from foresail.agents.ddpg import DDPG
from foresail.agents.dqn import DQN
from foresail.agents.mve import MVE
from foresail.agents.nstep_q import NStepQ
from foresail.agents.ppo import PPO
from foresail.agents.rdpg import RDPG
from foresail.agents.reinforce import Reinforce
from foresail.agents.sac import SAC
from foresail.agents.steve import STEVE
from foresail.agents.td3 import TD3
from foresail.agents.vpn import VPN
from foresail.core.errors import make_unknown_name_error

AGENTS: dict[str, type[Agent]] = {
    agent.name: agent
    for agent in (Reinforce, PPO, DDPG, TD3, SAC, MVE, STEVE, RDPG, NStepQ, DQN, VPN)
}


def get_agent_class(name: str) -> type[Agent]:
    """Return the built-in agent class whose command-line name is `name`."""
    if name not in AGENTS:
        raise make_unknown_name_error("agent", name, AGENTS)
    return AGENTS[name]
