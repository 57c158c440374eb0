"""One gradient step: clipping, the Optax update, weight decay and the learning rate's decay."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from foresail.agents.components.settings import NetworkSettings, OptimizerChoice, Schedule, unwrap
from foresail.backend.runtime import compute_norm
from foresail.core.errors import UsageError
from foresail.core.timestep import Metrics
from foresail.networks.custom_encoder import CustomEncoder
from foresail.ops.soap import make_soap

SCHEDULED_SETTINGS = ("learning_rate", "clip_range", "entropy_bonus")
_MAX_SCHEDULED_VALUE = 10
# These are not weights: decay would pull the temperature and the standard deviation towards 1.
_UNDECAYED_FIELDS = set(map(jax.tree_util.GetAttrKey, ("log_temperature", "log_deviation")))


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """Only the Optax update has state, so the other settings do not change a checkpoint's keys."""

    choice: OptimizerChoice
    learning_rate: float | Schedule
    learning_rate_decay: float = 0.0
    weight_decay: float = 0.0
    max_norm: float = 0.0
    clip_per_tensor: bool = False
    needs_step_count: bool = False
    """Some setting is a schedule."""
    period: int = 1
    """The gradient steps that schedules count for each step of this optimiser."""

    @property
    def _base_rate(self) -> float:
        return 1.0 if callable(self.learning_rate) else self.learning_rate

    @property
    def _transformation(self) -> optax.GradientTransformation:
        if self.choice == "soap":
            return make_soap(self._base_rate)
        choice = self.choice
        inner = getattr(optax, choice)(self._base_rate) if isinstance(choice, str) else choice
        if self.needs_step_count and choice not in ("adam", "radam"):
            return optax.chain(optax.scale_by_schedule(lambda count: 1.0), inner)
        return inner

    def evaluate_setting(self, setting: float | Schedule, state: optax.OptState) -> ArrayLike:
        """Return the value for the step after `state`, whose first leaf counts the steps."""
        if not callable(setting):
            return setting
        return jnp.asarray(setting(self.period * jax.tree.leaves(state)[0]), jnp.float32)

    def _compute_rate_factor(self, state: optax.OptState, progress: jax.Array) -> ArrayLike:
        if callable(self.learning_rate):
            return self.evaluate_setting(self.learning_rate, state)
        return 1 - self.learning_rate_decay * progress

    def get_rate_metrics(self, state: optax.OptState, progress: jax.Array) -> Metrics:
        """A user's optimiser has a rate of its own, which is unknown."""
        rate = self._base_rate * jnp.asarray(self._compute_rate_factor(state, progress))
        return {"learning_rate": rate} if isinstance(self.choice, str) else {}

    def init(self, parameters: object) -> optax.OptState:
        return self._transformation.init(parameters)

    def step[Tree](
        self, parameters: Tree, gradients: Tree, state: optax.OptState, progress: jax.Array
    ) -> tuple[Tree, optax.OptState]:
        """The rate decays with `progress`, not an update count, so a longer run raises it again."""
        if self.max_norm:
            # optax.clip_by_global_norm would compile one reduction for each tensor.
            global_norm = compute_norm(gradients)

            def clip_gradient(gradient: jax.Array) -> jax.Array:
                norm = compute_norm(gradient) if self.clip_per_tensor else global_norm
                return gradient * (self.max_norm / jnp.maximum(norm, self.max_norm))

            gradients = jax.tree.map(clip_gradient, gradients)
        scale = self._compute_rate_factor(state, progress)
        updates, state = self._transformation.update(gradients, state, parameters)
        decay = self.weight_decay * self._base_rate

        def adjust_update(path: tuple, update: Tree, parameter: Tree, gradient: Tree) -> Tree:
            if decay and not _UNDECAYED_FIELDS.intersection(path[-1:]):
                update = optax.tree.add_scale(update, -decay, parameter)
            if isinstance(parameter, CustomEncoder):
                # A tensor under stop_gradient stays frozen, even under an optimiser with decay.
                return jax.tree.map(lambda x, g: x * g.any(), update, gradient)
            return update

        updates = jax.tree.map_with_path(
            adjust_update,
            updates,
            parameters,
            gradients,
            is_leaf=lambda x: isinstance(x, CustomEncoder),
        )
        return optax.tree.add_scale(parameters, scale, updates), state


def list_schedules(settings: object) -> dict[str, Schedule]:
    values = {name: getattr(settings, name, None) for name in SCHEDULED_SETTINGS}
    return {name: value for name, value in values.items() if callable(value)}


def validate_schedules(settings: object) -> None:
    for name, schedule in list_schedules(settings).items():
        try:
            values = jax.jit(jax.vmap(schedule))(np.int32([0, 1, 1000, 10**9])).reshape(4)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{name} must be a JAX function of one step count: {error}") from error
        if not ((values >= 0) & (values <= _MAX_SCHEDULED_VALUE)).all():
            raise UsageError(
                f"The schedule of {name} gives {values.tolist()} at the gradient steps 0, 1, 1,000 "
                f"and 10⁹, and must stay within 0 to {_MAX_SCHEDULED_VALUE}. It receives the "
                "number of gradient steps, not the remaining progress: see optax.linear_schedule."
            )
    if "learning_rate" in list_schedules(settings) and not isinstance(
        getattr(settings, "optimizer", ""), str
    ):
        raise UsageError("A custom optimizer has its own rate, so give the schedule to it.")


def make_optimizer(settings: NetworkSettings, period: int = 1) -> Optimizer:
    return Optimizer(
        settings.optimizer,
        unwrap(settings.learning_rate),
        settings.learning_rate_decay,
        settings.weight_decay,
        settings.gradient_clip,
        settings.clip_per_tensor,
        bool(list_schedules(settings)),
        period,
    )


def compute_gradient_norms(
    settings: NetworkSettings, gradients: object, prefix: str = ""
) -> Metrics:
    name = f"{prefix}gradient_norm"
    tensors = jax.tree.leaves_with_path(gradients) if settings.log_tensor_norms else []
    return {name: compute_norm(gradients)} | {
        f"{name}/{jax.tree_util.keystr(path, simple=True, separator='.')}": compute_norm(tensor)
        for path, tensor in tensors
    }
