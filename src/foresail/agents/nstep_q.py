"""n-step Q-learning on fresh rollouts (Mnih et al. 2016), with options as in Oh et al. 2017.

The loss is the Huber loss of Q(s_t, o_t) − R_t, where R_t = r_t + γ^τ·((1 − λ)·max Q̄(s_{t+1}, ·)
+ λ·R_{t+1}). Synchronous environments replace the asynchronous workers. The defaults follow PQN
(Gallici et al. 2024): λ below 1, normalised layers and no target network.
"""

import dataclasses
from typing import ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
import optax

from foresail.agents import defaults
from foresail.agents.base import Agent
from foresail.agents.components import q_learning
from foresail.agents.components.minibatches import get_rollout_normalizer
from foresail.agents.components.options import Options, select_option
from foresail.agents.components.presets import Q_ROLLOUT_PAPER
from foresail.agents.components.settings import OptimizerChoice, Presets, QRolloutSettings
from foresail.backend.runtime import compute_weighted_mean, take
from foresail.core.settings import Fraction
from foresail.core.spaces import Spec
from foresail.core.timestep import Batch, Metrics
from foresail.models.network import Network

type State = q_learning.State[Network]


class Samples(NamedTuple):
    observation: dict[str, jax.Array]
    first: jax.Array
    action: jax.Array
    memory: jax.Array
    weight: jax.Array
    returns: jax.Array


def compute_q_loss(
    q_value: jax.Array, returns: jax.Array, weight: jax.Array
) -> tuple[jax.Array, Metrics]:
    """Return the mean Huber loss. Padding counts in its divisor, but not in the metric's."""
    losses = optax.huber_loss(q_value, returns)
    return (losses * weight).mean(), {"q_loss": compute_weighted_mean(losses, weight)}


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class NStepQ(QRolloutSettings, Agent):
    """Q-learning on fresh rollouts: discrete actions, for environments that step quickly."""

    name: ClassVar[str] = "nstep-q"
    default_steps: ClassVar[int] = 500_000
    default_rules = defaults.N_STEP_Q
    presets: ClassVar[Presets] = {
        "paper": Q_ROLLOUT_PAPER
        | {
            "hidden": (256,),
            "memory_size": 256,
            "memory_shortcut": False,
            "optimizer": "adam",
            "dueling": False,
        }
    }

    optimizer: OptimizerChoice = "soap"
    dueling: bool = True
    final_epsilon: tuple[Fraction, ...] = (0.05,)

    validate_spec = q_learning.validate_spec
    compute_q_values = q_learning.compute_q_values
    act = q_learning.act
    compute_probabilities = q_learning.compute_probabilities
    memory_width = q_learning.get_memory_width
    value = q_learning.compute_value

    def init(self, key: jax.Array, spec: Spec) -> State:
        network = q_learning.make_network(self, key, spec)
        memory = jnp.zeros((spec.num_envs, network.trunk.memory_width), jnp.float32)
        return q_learning.init_state(self, network, spec)._replace(target_memory=memory)

    def update(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        state = q_learning.update_reward_scale(self, state, batch)
        normalizer = get_rollout_normalizer(state.policy.normalizer, batch)
        state, returns, _, metrics = q_learning.compute_returns(self, state, batch, normalizer)

        def compute_loss(network: Network, chunks: Samples) -> tuple[jax.Array, Metrics]:
            inputs, trunk = normalizer(chunks.observation), network.trunk
            features, _ = trunk.unroll(inputs, chunks.action, chunks.first, chunks.memory[0])
            option = Options(trunk.actions).from_action(chunks.action)
            q_value = select_option(self.compute_q_values(network, features), option)
            return compute_q_loss(q_value, chunks.returns, chunks.weight)

        observation, first = take((batch.timestep.observation, batch.timestep.first), jnp.s_[:-1])
        samples = Samples(observation, first, batch.action, batch.memory, batch.weight, returns)
        state, loss_metrics = q_learning.minimize_loss(
            self, compute_loss, state, samples, batch.progress, key
        )
        state, schedule_metrics = q_learning.advance_schedules(self, state, batch)
        return state, metrics | loss_metrics | schedule_metrics
