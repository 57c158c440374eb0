"""The one network of every agent: an encoder, a memory that may have size zero, and heads."""

import math
from typing import NamedTuple, Protocol, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from foresail.core.actions import Actions
from foresail.core.leaves import ACHIEVED_GOAL, GOAL, Leaf
from foresail.core.stored_names import stored_as
from foresail.networks.custom_encoder import CustomEncoder
from foresail.networks.encoder import Architecture, Encoder, make_encoder
from foresail.networks.layers import MLP, Dense
from foresail.networks.memory import Recurrent
from foresail.networks.normalizer import Inputs, Normalizer
from foresail.ops.one_hot import one_hot

_DELTA_GAIN = 4.0  # A step moves a standardised observation by some tenths.


@stored_as("encoder embedding layers")
class Trunk(eqx.Module):
    """Turns observations into features.

    Memory is one array: each recurrent layer's state, with the shortcut the previous observation
    and a 1, then the previous action. It never reads a fixed key, so it stays valid when hindsight
    changes the goal.
    """

    encoder: Encoder | CustomEncoder
    embedding: Dense | None
    layers: tuple[Recurrent, ...]
    actions: Actions = eqx.field(static=True)
    fixed: tuple[str, ...] = eqx.field(static=True)
    has_bypass: bool = eqx.field(static=True)
    shortcut: bool = eqx.field(static=True)
    goal_feature_width: int = eqx.field(static=True)
    width: int = eqx.field(static=True)

    def __init__(
        self, leaves: tuple[Leaf, ...], actions: Actions, architecture: Architecture, key: jax.Array
    ) -> None:
        is_recurrent, size = architecture.memory != "none", architecture.memory_size
        fixed = [x for x in leaves if is_recurrent and x.kind != "image" and x.is_fixed]
        keys = jax.random.split(key, 2 + architecture.memory_layers)
        self.encoder = make_encoder(
            tuple(x for x in leaves if x not in fixed), architecture, keys[0]
        )
        is_vector = isinstance(self.encoder, Encoder) and not self.encoder.images
        self.shortcut = (
            is_recurrent and architecture.memory_shortcut and is_vector and self.encoder.width <= 64
        )
        inputs = (1 + self.shortcut) * self.encoder.width + actions.width
        # A wide input is cheaper to narrow once than to feed to every gate.
        has_embedding = is_recurrent and (
            architecture.memory_wiring == "branches" or inputs > 3 * size
        )
        self.embedding = Dense(inputs, size, keys[1], gain=2**0.5) if has_embedding else None
        self.layers = tuple(
            Recurrent(
                architecture.memory, size if i or has_embedding else inputs, size, keys[2 + i]
            )
            for i in range(architecture.memory_layers)
            if architecture.memory != "none"
        )
        self.actions, self.fixed = actions, tuple(leaf.name for leaf in fixed)
        self.has_bypass = not is_recurrent or architecture.memory_wiring != "through"
        self.width = self.has_bypass * (inputs if self.shortcut else self.encoder.width)
        goals = [
            x.width for x in leaves if x.name in (GOAL, ACHIEVED_GOAL) and x.kind == "continuous"
        ]
        has_goal_features = architecture.goal_features and len(goals) == 2 and goals[0] == goals[1]
        self.goal_feature_width = goals[0] + 1 if has_goal_features else 0
        self.width += is_recurrent * size + self.goal_feature_width
        self.width += sum(leaf.width for leaf in fixed)

    @property
    def memory_width(self) -> int:
        return sum(self._state_widths) + bool(self.layers) * self.actions.width

    @property
    def _state_widths(self) -> list[int]:
        return [layer.width for layer in self.layers] + [self.encoder.width + 1] * self.shortcut

    def count_features_from(self, leaves: list[Leaf], includes_memory: bool) -> int:
        """Return the width of the features of the last `leaves`, and of all that follow those."""
        images = getattr(self.encoder, "images", {})
        widths = (
            math.prod(images[x.name].output_shape) if x.name in images else x.width
            for x in leaves
            if not self.layers or x.name in self.fixed
        )
        memory_size = self.layers[-1].size if self.layers and includes_memory else 0
        return sum(widths) + self.goal_feature_width + memory_size

    def __call__(self, inputs: Inputs) -> jax.Array:
        """Return the features of a trunk that has no memory."""
        return self._concatenate_features(inputs, [self.encoder(inputs)], [])

    def step(self, inputs: Inputs, memory: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        """Return the features of one time step [B], and the states to pass to `pack_memory`."""
        encoded = self.encoder(inputs)
        if not self.layers:
            return self._concatenate_features(inputs, [encoded], []), []
        *states, previous_action = self._split_memory(memory)
        memory_inputs = self._get_memory_inputs(encoded, states[-1], previous_action)
        x = self._embed(memory_inputs)
        if self.shortcut:
            states[-1] = _append_valid_flag(encoded)
        for i, layer in enumerate(self.layers):
            states[i] = layer.step(x, states[i])
            x = states[i][:, : layer.size]
        return self._concatenate_features(inputs, memory_inputs, [x]), states

    def pack_memory(self, states: list[jax.Array], action: jax.Array) -> jax.Array:
        """Return the memory for the next time step."""
        if not self.layers:
            return action[..., :0]
        return jnp.concatenate([*states, encode_action(action, self.actions)], axis=-1)

    def unroll(
        self, inputs: Inputs, action: jax.Array, first: jax.Array, memory: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Return the features of time steps [T, B], and the memory from before each of them.

        `action` holds at least the T - 1 actions between them. `memory` is that from before the
        first one, and defaults to zero.
        """
        encoded = self.encoder(inputs)
        if not self.layers:
            return self._concatenate_features(inputs, [encoded], []), encoded[..., :0]
        if memory is None:
            memory = jnp.zeros((first.shape[1], self.memory_width), jnp.float32)

        def delay_one_step(start: jax.Array, later: jax.Array) -> jax.Array:
            return jnp.concatenate([start[None], later[: len(first) - 1]]) * ~first[..., None]

        *starts, start_action = self._split_memory(memory)
        previous_action = delay_one_step(start_action, encode_action(action, self.actions))
        previous = (
            [delay_one_step(starts.pop(), _append_valid_flag(encoded))] if self.shortcut else []
        )
        memory_inputs = self._get_memory_inputs(
            encoded, previous[0] if previous else None, previous_action
        )
        x, before = self._embed(memory_inputs), []
        for layer, start in zip(self.layers, starts, strict=True):
            states = layer.unroll(x, first, start)
            before.append(delay_one_step(start, states))
            x = states[..., : layer.size]
        memories = jnp.concatenate([*before, *previous, previous_action], axis=-1)
        return self._concatenate_features(inputs, memory_inputs, [x]), memories

    def _split_memory(self, memory: jax.Array) -> list[jax.Array]:
        ends = np.cumsum(self._state_widths).tolist()
        return jnp.split(memory[..., : self.memory_width], ends, axis=-1)

    def _get_memory_inputs(
        self, encoded: jax.Array, previous: jax.Array | None, action: jax.Array
    ) -> list[jax.Array]:
        """The difference from the previous observation is zero in an episode's first step."""
        if previous is None or not self.shortcut:
            return [encoded, action]
        delta = encoded * previous[..., -1:] - previous[..., :-1]
        return [encoded, action, jnp.tanh(_DELTA_GAIN * delta)]

    def _embed(self, memory_inputs: list[jax.Array]) -> jax.Array:
        x = jnp.concatenate(memory_inputs, axis=-1)
        return x if self.embedding is None else jax.nn.relu(self.embedding(x))

    def _concatenate_features(
        self, inputs: Inputs, memory_inputs: list[jax.Array], recurrent: list[jax.Array]
    ) -> jax.Array:
        direct = (memory_inputs if self.shortcut else memory_inputs[:1]) * self.has_bypass
        direct += [inputs[name] for name in self.fixed]
        if self.goal_feature_width:
            # Rewards depend on the goals' difference, which is small relative to their range.
            difference = inputs[GOAL] - inputs[ACHIEVED_GOAL]
            distance = jnp.sqrt((difference * difference).sum(axis=-1, keepdims=True) + 1e-8)
            direct.append(2 * jnp.tanh(2 * jnp.concatenate([difference, distance], axis=-1)))
        return jnp.concatenate([*direct, *recurrent], axis=-1)


def _append_valid_flag(encoded: jax.Array) -> jax.Array:
    # Unlike ones_like, this exports without an operator that reads the batch size.
    return jnp.concatenate([encoded, 0 * encoded[..., :1] + 1], axis=-1)


def encode_action(action: jax.Array, actions: Actions) -> jax.Array:
    """Return a normalised action as the environment received it: clipped, with one-hot choices."""
    limit = np.where(actions.bounded, 1, np.inf).astype(np.float32)
    parts = []
    if actions.continuous:
        parts.append(jnp.clip(action[..., : actions.continuous], -limit, limit))
    if actions.choices:
        parts.append(one_hot(action[..., actions.continuous :].astype(jnp.int32), actions.choices))
    return jnp.concatenate(parts, axis=-1)


@stored_as("branch mlp")
class Head(eqx.Module):
    """An MLP on a trunk's features and, for an action-value, the action."""

    branch: Dense | None
    mlp: MLP

    def __init__(
        self, inputs: int, outputs: int, architecture: Architecture, key: jax.Array, gain: float
    ) -> None:
        branch_key, key = jax.random.split(key)
        size, self.branch = architecture.memory_size, None
        if architecture.memory != "none" and architecture.memory_wiring == "branches":
            width = max(architecture.hidden, default=size)
            self.branch, inputs = Dense(inputs - size, width, branch_key, gain=2**0.5), width + size
        self.mlp = MLP(
            inputs,
            architecture.hidden,
            outputs,
            key,
            activation=architecture.activation,
            has_rms_norm=architecture.layer_norm,
            output_gain=gain,
        )

    def __call__(self, features: jax.Array, action: jax.Array | None = None) -> jax.Array:
        x = features if action is None else jnp.concatenate([action, features], axis=-1)
        if self.branch is not None:
            direct, recurrent = jnp.split(x, [len(self.branch.weight)], axis=-1)
            x = jnp.concatenate([jax.nn.relu(self.branch(direct)), recurrent], axis=-1)
        return self.mlp(x)


@stored_as("trunk heads[]")
class Network(eqx.Module):
    """A trunk with one head, or with an ensemble of them."""

    trunk: Trunk
    heads: tuple[Head, ...]

    def __init__(
        self,
        leaves: tuple[Leaf, ...],
        actions: Actions,
        architecture: Architecture,
        key: jax.Array,
        *,
        outputs: int,
        gain: float,
        head_count: int = 1,
        reads_action: bool = False,
    ) -> None:
        keys = jax.random.split(key, 1 + head_count)
        self.trunk = Trunk(leaves, actions, architecture, keys[0])
        inputs = self.trunk.width + reads_action * actions.size
        self.heads = tuple(
            Head(inputs, outputs, architecture, keys[1 + i], gain) for i in range(head_count)
        )

    @property
    def head(self) -> Head:
        return self.heads[0]

    def compute_values(self, features: jax.Array, action: jax.Array | None = None) -> jax.Array:
        """[heads, ...]: each head's single output."""
        return jnp.stack([head(features, action)[..., 0] for head in self.heads])


class HasTrunk(Protocol):
    @property
    def trunk(self) -> Trunk: ...


@stored_as("normalizer network epsilon average")
class PolicyState[NetworkT: HasTrunk](NamedTuple):
    """All that acting needs: the `policy` of every built-in agent."""

    normalizer: Normalizer
    network: NetworkT
    epsilon: jax.Array | None = None
    """While exploring, the probability of a uniformly random action."""
    average: NetworkT | None = None
    """If given, the network that is deployed: a running mean of `network`."""


def get_deployed_policy[Policy](policy: Policy) -> Policy:
    """Return what acts outside training. A custom agent's policy may be any pytree."""
    if isinstance(policy, PolicyState) and policy.average is not None:
        return cast(Policy, policy._replace(network=policy.average))
    return policy
