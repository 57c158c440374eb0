"""Training the world model of an agent with replay."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from foresail.agents.components.features import make_architecture
from foresail.agents.components.optimizer import Optimizer, compute_gradient_norms
from foresail.agents.components.settings import (
    ActorCriticSettings,
    ModelSettings,
    OptimizerChoice,
    unwrap,
)
from foresail.agents.components.transitions import merge_leading_axes
from foresail.backend.runtime import run_if, select, take
from foresail.core.errors import UsageError
from foresail.core.spaces import Spec
from foresail.core.stored_names import stored_as
from foresail.core.timestep import Batch, Metrics
from foresail.data.replay import select_windows
from foresail.models.world_model import Experience, WorldModel
from foresail.networks.moments import Moments
from foresail.networks.normalizer import Normalizer

_CALIBRATION_STEPS = 1000


@stored_as("error disagreement update_count")
class Calibration(NamedTuple):
    """Running means on data that the model had not yet learnt from."""

    error: jax.Array
    disagreement: jax.Array
    update_count: jax.Array

    @property
    def factor(self) -> jax.Array:
        """The squared error for each unit of disagreement. Members share errors, so it is ≥ 1."""
        return jnp.maximum(self.error / (self.disagreement + 1e-12), 1)


@stored_as("network change optimizer target_model calibration")
class ModelState(NamedTuple):
    network: WorldModel
    delta: Moments
    """The statistics of s′ − s."""
    optimizer: optax.OptState
    target_model: WorldModel | None
    """With `target_period` above 1, the periodic copy from which targets are computed."""
    calibration: Calibration | None = None


def validate_expansion(settings: ModelSettings, spec: Spec) -> None:
    if spec.images:
        raise UsageError(
            "A world model predicts the next observation, so it needs vector observations and no "
            "images. Use sac or dqn."
        )
    if not settings.normalize_observations:
        raise UsageError("Value expansion requires normalize_observations=True.")
    if settings.expansion == "rollouts":
        if unwrap(settings.models) < 2:
            raise UsageError(
                "expansion='rollouts' needs disagreement, so models must be at least 2."
            )
        for name in ("td_k", "reward_models", "prioritization"):
            if getattr(settings, name, 0):
                raise UsageError(f"{name} cannot be combined with expansion='rollouts'.")
        return
    if settings.memory != "none" or not isinstance(settings, ActorCriticSettings):
        raise UsageError(
            f"expansion={settings.expansion!r} needs an actor, and the full state with no memory. "
            "Use expansion='rollouts'."
        )
    models, critics = unwrap(settings.models), settings.critics
    if settings.expansion in ("steve", "covariance") and min(models, critics) < 2:
        raise UsageError(
            f"expansion={settings.expansion!r} weights horizons by the ensembles' variance, so "
            f"critics and models must be at least 2; got critics={critics}, models={models}."
        )
    is_pairable = models == critics and settings.reward_models in (0, critics)
    if settings.candidates == "paired" and not is_pairable:
        raise UsageError(
            "candidates='paired' requires models == critics and reward_models in (0, critics); "
            f"got models={models}, critics={critics}, reward_models={settings.reward_models}. "
            "Set candidates='all'."
        )


def _make_optimizer(settings: ModelSettings) -> Optimizer:
    rate, weight_decay = unwrap(settings.model_learning_rate), unwrap(settings.model_weight_decay)
    choice: OptimizerChoice = "soap" if settings.expansion == "rollouts" else "adam"
    return Optimizer(choice, rate, settings.learning_rate_decay, weight_decay)


def _get_target_period(settings: ModelSettings) -> int:
    is_in_targets = isinstance(settings, ActorCriticSettings) and settings.expansion != "rollouts"
    return getattr(settings, "target_period") if is_in_targets else 1  # noqa: B009


def init_state(settings: ModelSettings, key: jax.Array, spec: Spec) -> ModelState:
    is_generative, memory = settings.expansion == "rollouts", make_architecture(settings)
    memory = dataclasses.replace(memory, encoder=None, memory_wiring="beside")
    network = WorldModel(
        spec,
        key,
        member_count=unwrap(settings.models),
        hidden=unwrap(settings.model_hidden),
        activation=settings.model_activation,
        reward_member_count=getattr(settings, "reward_models", 0),
        outcome_hidden=getattr(settings, "outcome_hidden", ()),
        # Scaled rewards have an RMS of 0.1.
        reward_gain=10.0 if settings.normalize_rewards else 1.0,
        is_generative=is_generative,
        memory=None if settings.memory == "none" else memory,
    )
    return ModelState(
        network,
        Moments.start((network.width,)),
        _make_optimizer(settings).init(network),
        network if _get_target_period(settings) > 1 else None,
        Calibration(*jnp.zeros(3, jnp.float32)) if is_generative else None,
    )


def make_experience(
    network: WorldModel, batch: Batch, length: int, normalizer: Normalizer, reward_scale: jax.Array
) -> Experience:
    """Return the first `length` transitions of each sequence in `batch`."""
    current, following = (take(batch.timestep, jnp.s_[i : length + i]) for i in (0, 1))
    inputs = normalizer(current.observation)
    experience = Experience(
        inputs,
        batch.action[:length],
        normalizer(following.observation),
        following.reward / reward_scale,
        following.terminated,
        following.duration,
        batch.weight[:length],
        following.action_mask,
        network.trunk.unroll(inputs, batch.action, current.first)[0] if network.trunk else None,
    )
    return merge_leading_axes(experience)


def observe(
    model: ModelState, rollout: Batch, normalizer: Normalizer, reward_scale: jax.Array
) -> tuple[ModelState, Metrics]:
    """Update the statistics, and measure the model's errors on data it has not been trained on."""
    length = len(rollout.action)
    experience = make_experience(model.network, rollout, length, normalizer, reward_scale)
    delta = model.delta.update_statistics(model.network.get_delta(experience), experience.weight)
    if model.network.trunk is not None:  # Its memory starts from zero, so it needs a burn-in.
        is_scored = jnp.arange(length)[:, None] >= min(length // 4, 8)
        experience = experience._replace(weight=(rollout.weight * is_scored).ravel())
    if (calibration := model.calibration) is not None:
        rate = jnp.minimum(experience.weight.sum() / _CALIBRATION_STEPS, 1)
        measured = model.network.measure_uncertainty(delta, experience)
        means = optax.incremental_update(measured, jnp.stack(calibration[:2]), rate)
        model = model._replace(
            calibration=Calibration(means[0], means[1], calibration.update_count)
        )
    losses = model.network.compute_losses(delta, experience)
    names = ("dynamics", "reward", "termination")
    return model._replace(delta=delta), {f"fresh_{name}_error": losses[name] for name in names}


def update(
    settings: ModelSettings,
    model: ModelState,
    batch: Batch,
    normalizer: Normalizer,
    reward_scale: jax.Array,
    critic_update_count: jax.Array,
) -> tuple[ModelState, Metrics]:
    """Take a gradient step in each update of pre-training, and then every `model_period`."""
    real = select_windows(batch, jnp.s_[: settings.batch_size])
    length = 1 if settings.memory == "none" else len(real.action)

    def run_step(model: ModelState) -> tuple[ModelState, Metrics]:
        def compute_loss(network: WorldModel) -> tuple[jax.typing.ArrayLike, Metrics]:
            experience = make_experience(network, real, length, normalizer, reward_scale)
            losses = network.compute_losses(
                model.delta, experience, getattr(settings, "split_batch", False)
            )
            return sum(losses.values()), {f"model_{name}_loss": x for name, x in losses.items()}

        gradients, metrics = jax.grad(compute_loss, has_aux=True)(model.network)
        network, optimizer = _make_optimizer(settings).step(
            model.network, gradients, model.optimizer, batch.progress
        )
        metrics |= compute_gradient_norms(settings, gradients, "model_")
        if (calibration := model.calibration) is not None:
            model = model._replace(
                calibration=calibration._replace(update_count=calibration.update_count + 1)
            )
        return model._replace(network=network, optimizer=optimizer), metrics

    is_due = (critic_update_count < 0) | (critic_update_count % unwrap(settings.model_period) == 0)
    model, metrics = run_if(is_due, run_step, model)
    if model.target_model is not None:
        is_due = critic_update_count % _get_target_period(settings) == 0
        model = model._replace(target_model=select(is_due, model.network, model.target_model))
    return model, metrics
