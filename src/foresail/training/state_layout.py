"""The shapes of an agent's state, and the indices of its policy among the state's leaves."""

import jax
import jax.numpy as jnp

from foresail.agents import Agent
from foresail.backend.compilation import Compiled
from foresail.backend.runtime import (
    FlatPyTree,
    count_bytes,
    make_key_data,
    require_memory,
    wrap_key_data,
)
from foresail.core.spaces import Spec


class StateLayout:
    """Traces `agent.init` and allocates nothing."""

    def __init__(self, agent: Agent, spec: Spec) -> None:
        def init_agent(key_data: jax.Array) -> FlatPyTree:
            # A weakly typed leaf would change its type in the first update, which recompiles it.
            state = FlatPyTree.of(agent.init(wrap_key_data(key_data), spec))
            return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.result_type(x)), state)

        # It runs once, so optimising it costs more than it saves.
        self.init = Compiled(init_agent, compiler_options={"xla_backend_optimization_level": 0})
        self.shapes: FlatPyTree = self.init.shapes(make_key_data(0))
        require_memory(
            count_bytes(self.shapes), "The networks", "Lower hidden, memory_size or rollout_length."
        )
        self.memory_width = agent.memory_width(self.shapes.tree.policy, exploring=True)
        self.indices = FlatPyTree(range(len(self.shapes.leaves)), self.shapes.structure).tree
        """The state with each leaf replaced by its index in the flat state."""
        self._policy_indices = FlatPyTree.of(self.indices.policy)

    def select_policy(self, state: FlatPyTree) -> FlatPyTree:
        return self.make_policy([state.leaves[i] for i in self._policy_indices.leaves])

    def make_policy(self, leaves: list[jax.Array]) -> FlatPyTree:
        """Give the policy's structure to `leaves`, which may come from another process."""
        return FlatPyTree(leaves, self._policy_indices.structure)
