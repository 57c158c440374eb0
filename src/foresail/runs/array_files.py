"""Pytrees of arrays as safetensors files with checksums."""

import collections
import dataclasses
from pathlib import Path

import jax
import numpy as np

from foresail.core.errors import UsageError
from foresail.core.stored_names import StoredName, list_stored_names
from foresail.runs.checksummed_files import read_arrays, save_arrays
from foresail.runs.migrations import Arrays, Json

IN_MEMORY = Path("The run in memory")

_RESIZABLE_PREFIX = "agent.random_replay."
"""This buffer's capacity follows the run's total of steps, which a resume can change."""


def save_tree(path: Path, tree: object, notes: Json) -> None:
    save_arrays(path, _name_arrays(tree), notes)


def _name_arrays(tree: object) -> Arrays:
    """Return each array under its stored name. On a CPU only ensembles are copied."""
    arrays, ensembles = {}, collections.defaultdict(list)
    for (name, index), leaf in zip(list_stored_names(tree), jax.tree.leaves(tree), strict=True):
        if index is None:
            arrays[name] = np.asarray(leaf, order="C")
        else:
            ensembles[name].append(np.asarray(leaf))
    return arrays | {name: np.stack(members) for name, members in ensembles.items()}


@dataclasses.dataclass
class TreeFile:
    """The contents of a file that `save_tree` wrote, or would write."""

    path: Path
    arrays: Arrays
    notes: Json

    @classmethod
    def open(cls, path: Path, prefix: str = "") -> TreeFile:
        """Read, verify and migrate the arrays whose names start with `prefix`."""
        return cls(path, *read_arrays(path, prefix))

    @classmethod
    def of(cls, tree: object, notes: Json) -> TreeFile:
        return cls(IN_MEMORY, _name_arrays(tree), notes)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.arrays:
            raise UsageError(f"{self.path} does not fit the run's settings: it lacks {name}.")
        return self.arrays[name].shape

    def read[Tree](self, template: Tree, prefix: str) -> Tree:
        """Return the arrays under `prefix`, in the structure, shapes and types of `template`."""

        leaves, structure = jax.tree.flatten(template)
        names = list(list_stored_names(template, (prefix,)))
        member_counts = collections.Counter(name for name, _ in names)

        def read_array(stored: StoredName, expected: np.ndarray) -> np.ndarray:
            name, index = stored
            shape = expected.shape if index is None else (member_counts[name], *expected.shape)
            if name.startswith(_RESIZABLE_PREFIX) and shape and self.shape(name)[1:] == shape[1:]:
                buffer, array = np.zeros(shape, expected.dtype), self.arrays[name][: shape[0]]
                buffer[: len(array)] = array
                return buffer
            if self.shape(name) != shape:
                raise UsageError(
                    f"{self.path} does not fit the run's settings: {name} has shape "
                    f"{self.shape(name)}, not {shape}."
                )
            array = self.arrays[name] if index is None else self.arrays[name][index]
            return array.astype(expected.dtype, copy=False)

        return jax.tree.unflatten(structure, map(read_array, names, leaves, strict=True))
