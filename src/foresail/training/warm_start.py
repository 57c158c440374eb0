"""A learner's first state, from an earlier run."""

import itertools
import re
from typing import Any, NamedTuple

import numpy as np

from foresail.core.errors import UsageError
from foresail.core.spaces import Spec
from foresail.data.replay import Storage
from foresail.evaluation.controllers import ControllerFactory
from foresail.models.network import PolicyState, Trunk, get_deployed_policy
from foresail.runs.array_files import TreeFile
from foresail.runs.run import Run

# Other arrays, such as optimisers and counters, start anew.
_LEARNT_ARRAYS = re.compile(
    r"agent\.((target_)?critic|log_temperature|rewards|returns|model\.(network|change))\b"
)
_ACTOR_COPIES = re.compile(r"agent\.(policy\.network|policy\.average|target|target_actor)\.")

_CRITIC_INPUTS = re.compile(r"critic\.heads\.(branch|mlp\.layers\.0)\.weight")


class WarmStart(NamedTuple):
    dataset: Storage | None = None
    controller: ControllerFactory | None = None
    run: Run | None = None


def transfer_state(fresh: Any, spec: Spec, run: Run) -> Any:
    """Return `fresh` with the policy that `run` delivers, and with its critics and statistics."""
    checkpoint, policy = run.open_checkpoint("agent."), run.policy.parameters
    if not isinstance(policy, PolicyState):  # A user's own agent.
        return checkpoint.read(fresh, "agent")
    actor = get_deployed_policy(policy).network
    earlier = {name: x for name, x in checkpoint.arrays.items() if _LEARNT_ARRAYS.match(name)}
    earlier |= TreeFile.of(
        {"agent": {"policy": {"normalizer": policy.normalizer}}, "actor": actor}, {}
    ).arrays
    file = TreeFile.of({"agent": fresh}, {})
    for name, array in file.arrays.items():
        source = earlier.get(_ACTOR_COPIES.sub("actor.", name))
        if source is not None and source.shape != array.shape and _CRITIC_INPUTS.search(name):
            source = _replace_dynamics_rows(
                source, name, fresh.critic.trunk, run.run_config.spec, spec
            )
        if source is not None and source.shape == array.shape:
            file.arrays[name] = source
        elif _ACTOR_COPIES.match(name) or name.startswith("agent.critic."):
            raise UsageError(
                f"init_from is a {run.agent.name} run, whose networks differ in {name}."
            )
    return file.read(fresh, "agent")


def _replace_dynamics_rows(
    weight: np.ndarray, name: str, trunk: Trunk, old: Spec, new: Spec
) -> np.ndarray:
    """Remove a first layer's inputs of the old sampled dynamics, and add zeros for the new ones.

    Inputs are standardised, so the critic then gives the value at the mean of the old dynamics.
    """
    widths = [sum(x.width for x in spec.observations if x.is_dynamics) for spec in (old, new)]
    leaves = (old if widths[0] else new).observations
    later = [
        x for x in itertools.dropwhile(lambda x: not x.is_dynamics, leaves) if not x.is_dynamics
    ]
    end = weight.shape[1] - trunk.count_features_from(later, includes_memory=".branch." not in name)
    zeros = np.zeros((len(weight), widths[1], weight.shape[2]), weight.dtype)
    return np.concatenate([weight[:, : end - widths[0]], zeros, weight[:, end:]], axis=1)
