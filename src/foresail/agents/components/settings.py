"""The settings that several agents share, in groups that hold only fields.

A default of `None` is resolved by `agents/defaults.py`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, Literal, Protocol, runtime_checkable

import jax
import optax

from foresail.core.settings import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Range,
    Rate,
    Size,
    SmallPositiveInt,
    Widths,
)
from foresail.data.replay_plan import GoalStrategy
from foresail.networks.encoder import EncoderChoice
from foresail.networks.layers import Activation
from foresail.ops.expansion import Weighting

type OptimizerChoice = (
    Literal["adam", "radam", "rmsprop", "sgd", "soap"] | optax.GradientTransformation
)
type Presets = Mapping[str, Mapping[str, object]]
Expansion = Literal["none", "rollouts", Weighting]
Gamma = Fraction | Literal["auto"]
Pessimism = NonNegativeFloat | Literal["auto"]


@runtime_checkable
class Schedule(Protocol):
    def __call__(self, count: jax.Array, /) -> jax.typing.ArrayLike:
        """Return the value after `count` gradient steps, as Optax's schedules do."""


def unwrap[Value](setting: Value | None) -> Value:
    """Return a setting that `Agent.resolve` has filled in."""
    assert setting is not None, "Call agent.resolve(spec) first."
    return setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    """The networks and their optimisation, for every built-in agent."""

    name: ClassVar[str]

    gamma: Fraction = 0.99
    """The discount for each primitive step."""
    learning_rate: PositiveFloat | Schedule | None = None
    """The optimiser's step size at the start of the run. In Python also an Optax schedule."""
    learning_rate_decay: Fraction = 1.0
    """The fraction by which the learning rate decays, linearly, by the end of the run."""
    optimizer: OptimizerChoice = "adam"
    """soap is Adam in a rotated basis. In Python also any Optax optimiser, with its own rate."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, as in AdamW."""
    gradient_clip: NonNegativeFloat = 0.0
    """The maximum gradient norm; 0 for no limit."""
    clip_per_tensor: bool = False
    """Clip each tensor's gradient separately."""
    log_tensor_norms: bool = False
    """Log the gradient norm of each tensor."""
    hidden: Widths | None = None
    """The widths of the hidden layers."""
    activation: Activation = "relu"
    """The hidden layers' activation."""
    layer_norm: bool = False
    """Apply RMSNorm, without a learnt gain, in the hidden layers."""
    convolutions: tuple[tuple[Size, SmallPositiveInt, SmallPositiveInt], ...] | None = None
    """The channels, kernel size and stride of each layer that reads an image."""
    encoder: EncoderChoice = None
    """A module that maps one normalised observation to a vector, or a function that builds one
    from a random key."""
    normalize_observations: bool = True
    """Standardise continuous observations by their running statistics."""
    goal_features: bool = True
    """Add the difference and the distance between the two goals to the networks' inputs."""
    memory: Literal["none", "gru", "lstm"] = "none"
    """The recurrent layer, for partially observable tasks."""
    memory_size: Size = 64
    """The width of each recurrent layer."""
    memory_layers: SmallPositiveInt = 1
    """The number of stacked recurrent layers."""
    memory_wiring: Literal["beside", "through", "branches"] = "beside"
    """The hidden layers read the observation beside the memory, only through it, or after a
    layer on each of those two branches."""
    memory_shortcut: bool = True
    """Pass the previous action and a small observation's latest difference to the hidden layers,
    so that the memory need not learn to store them."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CriticSettings:
    critic_only: tuple[str, ...] = ()
    """Observation keys that the actor never sees."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmoothingSettings:
    smoothing: NonNegativeFloat = 0.0
    """The weight of a penalty on the change of continuous actions from one step to the next."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardSettings:
    normalize_rewards: bool = True
    """Divide rewards by a running scale, so that their magnitude needs no tuning."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExplorationSettings:
    random_start: bool | None = None
    """Begin with uniformly random actions. It is off with data, a controller or an earlier run."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutSettings(NetworkSettings):
    chunk_length: Size | None = None
    """With memory, the time steps that a gradient spans. Memory itself spans the episode."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MinibatchSettings(RolloutSettings):
    batch_size: PositiveInt | None = None
    """Transitions in each gradient step."""
    epochs: Size | None = None
    """Passes over each rollout."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplaySettings(NetworkSettings):
    uses_replay: ClassVar[bool] = True

    batch_size: Size | None = None
    """Windows in each update: single transitions, or with memory sequences."""
    updates_per_step: PositiveFloat | None = None
    """Updates for each environment step after the warm-up."""
    warmup_steps: NonNegativeInt | None = None
    """Steps before learning starts: random actions, or those of a controller or an earlier run."""
    imitation: NonNegativeFloat | None = None
    """How strongly the policy is held to the actions in its data. While the environment gives new
    data, it decays to 0 over the first half of the run."""
    replay_size: PositiveInt | None = None
    """The capacity of the replay buffer, in time steps."""
    recency: NonNegativeFloat | None = None
    """Favour recent time steps: the sampling probability grows with this power of their index."""
    n_step: SmallPositiveInt | None = None
    """Real steps in each target before it bootstraps."""
    window: Size | None = None
    """With memory, the transitions to learn from in each sequence."""
    burn_in: NonNegativeInt | None = None
    """With memory, the preceding transitions that only initialise it."""
    hindsight: bool = False
    """Relabel replayed windows with a goal that was achieved."""
    hindsight_goals: GoalStrategy = "future"
    """Where in the episode that goal comes from."""
    hindsight_share: Fraction = 0.8
    """The fraction of windows that are relabelled."""
    hindsight_focus: Annotated[float, Range(0, 0.99)] = 0.9
    """How much less often a time step is sampled if the achieved goal does not move after it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings(RewardSettings, ReplaySettings):
    expansion: Expansion = "none"
    """How a learnt world model is used: its rollouts as training data, or in the critic's targets,
    with one of five weightings of their horizons."""
    horizon: SmallPositiveInt | None = None
    """Model steps in each rollout or target."""
    models: SmallPositiveInt | None = None
    """The size of the dynamics ensemble."""
    model_hidden: Widths | None = None
    """The hidden layers of each dynamics model."""
    model_activation: Activation = "silu"
    """The world model's activation."""
    model_learning_rate: PositiveFloat | None = None
    """The world model's step size."""
    model_weight_decay: NonNegativeFloat | None = None
    """The world model's decoupled weight decay."""
    model_period: SmallPositiveInt | None = None
    """Critic updates for each model update."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class QLearningSettings(ExplorationSettings, RewardSettings, NetworkSettings):
    compute_q_values: ClassVar[Callable[..., jax.Array]]
    """The agent's method, with the signature of `q_learning.compute_q_values`."""

    layer_norm: bool = True
    gradient_clip: NonNegativeFloat = 10.0
    dueling: bool = False
    """Predict a state's value and each action's advantage separately."""
    final_epsilon: tuple[Fraction, ...] = (0.02,)
    """The probability of a random action once it has decayed from 1. With several values, each
    episode samples one of those schedules."""
    epsilon_shares: tuple[PositiveFloat, ...] | None = None
    """The relative probabilities of those schedules; equal by default."""
    exploration_steps: PositiveInt | None = None
    """The steps over which ε decays."""
    target_steps: NonNegativeInt | None = None
    """Steps between copies to the target network; 0 for no target network."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class QRolloutSettings(QLearningSettings, MinibatchSettings):
    weight_decay: NonNegativeFloat = 0.1
    trace_decay: Fraction = 0.65
    """λ of Q(λ); 1 gives plain n-step returns."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(CriticSettings, SmoothingSettings, ExplorationSettings, ModelSettings):
    requires_continuous_actions: ClassVar[bool] = True

    expansion_decay: Fraction = 0.25
    """λ of the lambda expansion."""
    variance_pooling: NonNegativeFloat = 1.0
    """The fraction of a horizon's mean variance that STEVE adds to each transition's own."""
    td_k: bool = False
    """Also train the critic on the predicted states."""
    candidates: Literal["paired", "all"] = "paired"
    """Pair model i with critic i, or combine every model, reward model and critic."""
    reward_models: NonNegativeInt = 0
    """Separate reward networks on (s, a, s′). With 0, dynamics models also predict outcomes."""
    outcome_hidden: Widths = (128, 128)
    """The hidden layers of separate reward and termination networks."""
    model_pretraining: NonNegativeInt = 1000
    """Updates of the model alone when the warm-up ends."""

    gamma: Gamma | None = None  # type: ignore[assignment]
    """The discount for each primitive step. auto is 0.99, or down to 0.97 for short episodes that
    never terminate."""
    weight_decay: NonNegativeFloat | None = None  # type: ignore[assignment]
    """Decoupled weight decay, as in AdamW."""
    layer_norm: bool = True
    learning_rate_decay: Fraction = 0.9

    critics: SmallPositiveInt = 2
    """The size of the critic ensemble."""
    pessimism: Pessimism = 1.0
    """Values are the ensemble's mean minus this many standard deviations. With two members, 1
    gives the minimum. auto is 0 until an episode terminates, and then 1."""
    split_batch: bool = False
    """Each transition trains one member of an ensemble, not all of them."""
    tau: Rate | None = None
    """The Polyak coefficient: the fraction by which target networks move to the online ones."""
    target_period: PositiveInt = 1
    """Updates between two updates of the target networks."""
    target_actor: bool = False
    """Compute targets with a target network of the actor."""
    policy_delay: SmallPositiveInt | None = None
    """Critic updates for each actor update."""
    averaging: Fraction | None = None
    """Deploy the mean of the actor's weights over about this fraction of its updates so far. With
    0, deploy the latest."""
    ascend_first_critic: bool = False
    """The actor ascends only the first critic, not the ensemble's value."""
    random_actions: Fraction = 0.0
    """The probability of a random action after the warm-up."""
    novelty_bonus: NonNegativeFloat | None = None
    """The weight of a reward for observations far from their mean, in units of the reward scale.
    It applies while real rewards hardly vary, and decays to 0 over the first half of the run."""

    stochastic: bool = False
    """A squashed Gaussian policy with an entropy bonus, as in SAC."""
    entropy_target: float | None = None
    """The entropy for each action dimension to which the temperature is tuned."""
    initial_temperature: PositiveFloat = 0.01
    """The initial weight of entropy, in units of the reward scale."""

    target_noise: NonNegativeFloat = 0.0
    """The standard deviation of the noise on a deterministic policy's target action."""
    action_penalty: NonNegativeFloat = 0.0
    """The weight of a deterministic policy's squared output before tanh."""
    exploration: Literal["pink", "gaussian", "ou", "sparse"] | None = None
    """The noise on actions: correlated on all time scales, or independent. For a deterministic
    policy also Ornstein-Uhlenbeck, or large but rare."""
    exploration_noise: NonNegativeFloat = 0.2
    """A deterministic policy's noise scale, in half-ranges; for sparse, its probability."""
