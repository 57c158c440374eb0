"""The names under which the arrays of a pytree are stored, independent of its field names."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

_DECLARED_NAMES: dict[type, list[str]] = {}


def stored_as[Class: type](names: str) -> Callable[[Class], Class]:
    """Declare the stored name of each child of a pytree class, in the order of its fields.

    A name that ends in `[]` marks a tuple of ensemble members, which are stacked on a leading axis.
    These names are the file format: changing one needs a step in `runs/migrations.py`.
    """

    def register_class(cls: Class) -> Class:
        _DECLARED_NAMES[cls] = names.split()
        return cls

    return register_class


class StoredName(NamedTuple):
    name: str
    member_index: int | None
    """For an ensemble's array, the index on the leading axis."""


def list_stored_names(
    tree: object, path: tuple[str, ...] = (), member_index: int | None = None
) -> Iterator[StoredName]:
    """Yield each leaf's name. A class that declares none, such as a user's, uses its JAX paths."""
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    if children and not children[0][0]:
        yield StoredName(".".join(path), member_index)
        return
    default_names = [jax.tree_util.keystr(keys, simple=True) for keys, _ in children]
    declared_names = _DECLARED_NAMES.get(type(tree))
    for name, (_, child) in zip(declared_names or default_names, children, strict=True):
        if declared_names and name.endswith("[]"):
            for index, member in enumerate(child):
                yield from list_stored_names(member, (*path, name[:-2]), index)
        else:
            yield from list_stored_names(child, (*path, name), member_index)
