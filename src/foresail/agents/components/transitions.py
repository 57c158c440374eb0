"""Learning from replay: the windows to sample, and their transitions with n-step returns."""

import jax
import jax.numpy as jnp

from foresail.agents.components.settings import ReplaySettings, unwrap
from foresail.backend.runtime import take
from foresail.core.errors import UsageError
from foresail.core.spaces import Spec
from foresail.core.timestep import Batch
from foresail.data.replay_plan import ReplayPlan
from foresail.models.network import Trunk
from foresail.networks.normalizer import Inputs, Normalizer
from foresail.ops.returns import compute_n_step_returns


def validate_replay(settings: ReplaySettings, spec: Spec) -> None:
    if settings.hindsight and not spec.has_goals:
        raise UsageError(
            "hindsight needs a goal environment, whose observation is a Dict with "
            "achieved_goal and desired_goal."
        )
    if settings.memory == "none" and (settings.window, settings.burn_in) != (1, 0):
        raise UsageError(
            f"window and burn_in need a memory; got window={settings.window}, "
            f"burn_in={settings.burn_in}. Set memory='gru' or 'lstm'."
        )


def make_replay_plan(
    settings: ReplaySettings, initial_updates: int = 0, prioritization: float = 0.0
) -> ReplayPlan:
    is_recurrent, burn_in = settings.memory != "none", unwrap(settings.burn_in)
    return ReplayPlan(
        size=unwrap(settings.replay_size),
        batch_size=unwrap(settings.batch_size),
        window=burn_in + unwrap(settings.window) if is_recurrent else unwrap(settings.n_step),
        sequences=is_recurrent,
        burn_in=burn_in,
        updates_per_step=unwrap(settings.updates_per_step),
        warmup_steps=unwrap(settings.warmup_steps),
        initial_updates=initial_updates,
        recency=unwrap(settings.recency),
        prioritization=prioritization,
        hindsight=settings.hindsight_goals if settings.hindsight else None,
        hindsight_share=settings.hindsight_share,
        hindsight_focus=settings.hindsight_focus * settings.hindsight,
    )


class Transitions:
    """The transitions of a batch that have a loss, flattened, with their n-step returns.

    Without memory that is the first of each window, and networks read only its two observations.
    With memory they follow each window's burn-in, which only the memory reads.
    """

    def __init__(
        self,
        settings: ReplaySettings,
        batch: Batch,
        normalizer: Normalizer,
        reward_scale: jax.Array,
        gamma: float | jax.Array,
    ) -> None:
        self.batch, self._is_recurrent = batch, settings.memory != "none"
        length, windows = unwrap(settings.window), jnp.arange(batch.action.shape[1])
        self._current_index: object = jnp.s_[:length]
        self._next_index: object = jnp.s_[1 : length + 1]
        if settings.burn_in:
            start = jnp.minimum((batch.weight > 0).argmax(axis=0), settings.burn_in)
            self._current_index = (start + jnp.arange(length)[:, None], windows)
        rewards = batch.timestep.reward[1:] / reward_scale
        discounts = batch.discounts(gamma)
        returns = compute_n_step_returns(rewards, discounts, batch.valid, unwrap(settings.n_step))
        if settings.n_step != 1 or settings.burn_in:
            self._next_index = (take(returns.bootstrap_index, self._current_index), windows)
        self.reward, self.discount = self.select_current((returns.reward, returns.discount))
        self.action, self.weight = self.select_current((batch.action, batch.weight))
        observations = [batch.timestep.observation]
        if not self._is_recurrent:
            observations = [self.select_current(*observations), self.select_next(*observations)]
        # Fused into the concatenation of a critic's inputs, normalisation would not be vectorised.
        self._inputs = [jax.lax.optimization_barrier(normalizer(x)) for x in observations]

    def select_current[Tree](self, steps: Tree) -> Tree:
        """Of arrays [T or T + 1, B, ...], return the time steps in which the transitions start."""
        return merge_leading_axes(take(steps, self._current_index))

    def select_next[Tree](self, steps: Tree) -> Tree:
        """Of arrays [T + 1, B, ...], return the time steps from which they bootstrap."""
        return merge_leading_axes(take(steps, self._next_index))

    def get_inputs(self) -> Inputs:
        """Return the normalised observations in which the transitions start."""
        return self.select_current(self._inputs[0]) if self._is_recurrent else self._inputs[0]

    def get_next_inputs(self) -> Inputs:
        """Return the normalised observations from which the transitions bootstrap."""
        return self.select_next(self._inputs[0]) if self._is_recurrent else self._inputs[1]

    def compute_features(self, trunk: Trunk) -> tuple[jax.Array, jax.Array]:
        """Return the current and next features, from one unroll. XLA removes an unused one."""
        if not self._is_recurrent:
            return trunk(self._inputs[0]), trunk(self._inputs[1])
        features, _ = trunk.unroll(self._inputs[0], self.batch.action, self.batch.timestep.first)
        return self.select_current(features), self.select_next(features)


def merge_leading_axes[Tree](steps: Tree) -> Tree:
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), steps)
