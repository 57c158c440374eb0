"""The agent protocol. An agent is pure, and never owns an environment."""

import dataclasses
from abc import abstractmethod
from typing import Any, ClassVar, Self

import jax

from foresail.agents import defaults
from foresail.agents.components.rules import ResolvedDefault, Rule, evaluate_rules
from foresail.core.errors import UsageError
from foresail.core.leaves import Leaf
from foresail.core.sb3_names import HintsSb3Names
from foresail.core.settings import Settings, Size
from foresail.core.spaces import Spec
from foresail.core.timestep import Batch, Metrics, TimeStep
from foresail.data.replay_plan import ReplayPlan


@dataclasses.dataclass(frozen=True, kw_only=True)
class Agent(Settings, HintsSb3Names):
    """Settings, and the functions `init`, `act` and `update`.

    An agent's state is any pytree with an attribute `policy`, which holds all that `act` needs. A
    field left at `None` is set by `resolve`, from the spaces and the step budget.
    """

    name: ClassVar[str] = "custom"
    default_steps: ClassVar[int] = 100_000
    default_rules: ClassVar[tuple[Rule, ...]] = defaults.CUSTOM
    requires_continuous_actions: ClassVar[bool] = False
    """If true, an integer Box action is a continuous leaf, which is rounded at the boundary."""
    uses_replay: ClassVar[bool] = False
    """Whether `replay_plan` will return a plan. Unlike that, it is known before `resolve`."""
    tolerates_policy_lag: ClassVar[bool] = True
    """Whether `update` can learn from rollouts of an earlier policy, as workers collect them."""

    preset: str | None = None
    """`paper` gives the settings of the algorithm's own paper."""
    rollout_length: Size | None = None
    """Time steps that each environment collects between two training iterations."""

    def default_num_envs(self, spec: Spec) -> int:
        default = evaluate_rules(self, self.default_rules, spec).get("num_envs")
        return 1 if default is None else default.value

    def count_controller_steps(self, spec: Spec) -> int:
        """Return the first steps of a run that a controller takes, if the run has one."""
        plan = self.replay_plan(spec)
        return plan.warmup_steps if plan else 0

    def resolve(self, spec: Spec) -> Self:
        """Fill in the defaults, or raise `UsageError` if the agent does not support `spec`."""
        values = {x.name: x.value for x in self.explain_defaults(spec) if x.name != "num_envs"}
        agent = dataclasses.replace(self, **values)
        agent.validate_spec(spec)
        return agent

    def explain_defaults(self, spec: Spec) -> list[ResolvedDefault]:
        """Return each default that this unresolved agent gets on `spec`, with its reason."""
        resolved = evaluate_rules(self, self.default_rules, spec).values()
        return [x for x in resolved if x.name != "num_envs" or x.value == spec.num_envs]

    def validate_spec(self, spec: Spec) -> None:
        """Raise `UsageError` if the resolved settings conflict with each other or with `spec`."""

    def replay_plan(self, spec: Spec) -> ReplayPlan | None:
        """Return the replay windows that `update` learns from, or `None` for fresh rollouts."""
        return None

    @abstractmethod
    def init(self, key: jax.Array, spec: Spec) -> Any:
        """Return the initial state."""

    @abstractmethod
    def act(
        self, policy: Any, memory: jax.Array, timestep: TimeStep, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
        """Return normalised actions [B, size], the next memory, and extras to keep in the rollout.

        With no key, the agent does not explore. Memory [B, width] is zero when an episode starts.
        """

    @abstractmethod
    def update(self, state: Any, batch: Batch, key: jax.Array) -> tuple[Any, Metrics]:
        """Learn from one batch."""

    def observe(self, state: Any, rollout: Batch) -> tuple[Any, Metrics]:
        """Update statistics from a rollout, before it is added to replay."""
        return state, {}

    def extend_block(self, state: Any, block: Batch, key: jax.Array) -> tuple[Batch, Metrics]:
        """Add equally many windows to each of the replay batches that `block` concatenates."""
        return block, {}

    def get_noise_size(self, spec: Spec) -> int:
        """Return the length of `act_with_noise`'s noise, or 0 if the policy is deterministic."""
        return 0

    def act_with_noise(
        self, policy: Any, memory: jax.Array, timestep: TimeStep, noise: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return a sampled action and the next memory, from `noise` [B, size] uniform in [0, 1)."""
        raise NotImplementedError

    def compute_probabilities(
        self, policy: Any, memory: jax.Array, timestep: TimeStep
    ) -> jax.Array:
        """Return [B, options]: the probabilities with which `act` samples discrete actions."""
        raise UsageError(f"This {self.name} policy has no action probabilities.")

    def memory_width(self, policy: Any, exploring: bool) -> int:
        """Return the memory's length. Exploration may append state of its own to the memory."""
        return 0

    def policy_inputs(self, spec: Spec) -> tuple[Leaf, ...]:
        """Return the observation leaves that `act` reads."""
        return spec.visible(getattr(self, "critic_only", ()))

    def value(
        self, state: Any, observation: dict[str, jax.Array], action: jax.Array | None
    ) -> jax.Array:
        """Return the critic's estimate for a batch of raw observations, in units of the reward."""
        raise UsageError(f"{self.name} has no critic.")

    def with_depth(self, depth: int, spec: Spec) -> Self:
        """Return a copy that plans `depth` options ahead."""
        raise UsageError(f"depth is for vpn, which plans; this policy is {self.name}.")

    @property
    def has_world_model(self) -> bool:
        """Whether `update` is the two methods below, which may then run in separate processes."""
        return False

    def update_world_model(self, state: Any, batch: Batch, key: jax.Array) -> tuple[Any, Metrics]:
        """Update `state.model`."""
        raise NotImplementedError

    def update_actor_critic(self, state: Any, batch: Batch, key: jax.Array) -> tuple[Any, Metrics]:
        """Update everything except `state.model`."""
        raise NotImplementedError
