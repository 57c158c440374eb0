"""Reading the observations that a user passes to a trained policy, critic or world model."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from foresail.core.errors import UsageError
from foresail.core.leaves import Leaf
from foresail.envs.validation import convert_values


def read_observation(
    observation: object, leaves: tuple[Leaf, ...], xp: ModuleType = np
) -> tuple[dict[str, Any], int | None]:
    """Return the leaves with a batch axis, and the batch size if `observation` had that axis.

    If only one leaf is needed, it may be given bare or under its name.
    """
    arrays, batch_sizes = {}, set[int | None]()
    for leaf in leaves:
        try:
            if isinstance(observation, Mapping):
                part = leaf.pick(observation) if leaf.path else observation[leaf.name]
            else:
                is_bare = len(leaves) == 1 and not any(leaf.in_tuple[:1])
                # Randomisation moves a Tuple observation under the key `observation`.
                nested = (
                    {"observation": observation}
                    if leaf.path[:1] == ("observation",)
                    else observation
                )
                part = observation if is_bare else leaf.pick(nested)
            part = xp.asarray(convert_values(leaf, part) if xp is np else part, leaf.stored_dtype)
        except UsageError:
            raise
        except KeyError, IndexError, TypeError, ValueError:
            raise UsageError(f"The observation lacks {leaf.name!r}, {leaf.description}.") from None
        if part.shape == leaf.shape or (part.shape == () and leaf.size == 1):
            arrays[leaf.name] = part.reshape(1, *leaf.shape)
            batch_sizes.add(None)
        elif part.shape[1:] == leaf.shape and len(part):
            arrays[leaf.name] = part
            batch_sizes.add(len(part))
        else:
            raise UsageError(
                f"The observation {leaf.name!r} has shape {part.shape}; expected {leaf.shape}, "
                "with or without a batch axis."
            )
    if len(batch_sizes) > 1:
        raise UsageError("The parts of the observation have different batch sizes.")
    return arrays, batch_sizes.pop()
