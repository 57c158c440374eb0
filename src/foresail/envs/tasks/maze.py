"""Collect's mazes (Oh, Singh and Lee 2017), generated in JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

SIDE = 10
MOVES = np.array([-SIDE, 1, SIDE, -1], np.int32)
"""Up, right, down and left, as changes of a cell's flat index."""
INTERIOR = np.pad(np.ones((SIDE - 2, SIDE - 2), bool), 1).ravel()

_GRID = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
_SYMMETRIES = np.array([np.rot90(grid, k).ravel() for grid in (_GRID, _GRID.T) for k in range(4)])
_HASH = np.array([pow(0x9E3779B1, cell + 1, 2**32) for cell in range(SIDE * SIDE)], np.uint32)
_STACK_SIZE = 48  # More than the longest corridor that fits.
_MAX_STEPS = 2 * _STACK_SIZE + 8  # Each cell is pushed once and popped once.


def choose_index(allowed: jax.Array, uniform: jax.Array) -> jax.Array:
    """Return the index of one of the true flags, chosen by `uniform` in [0, 1)."""
    counts = allowed.astype(jnp.float32) @ np.triu(np.ones((len(allowed),) * 2, np.float32))
    return (counts <= jnp.floor(uniform * counts[-1])).sum(dtype=jnp.int32) % len(allowed)


class _SearchState(NamedTuple):
    floor: jax.Array
    stack: jax.Array
    """The direction by which each entry was entered."""
    size: jax.Array
    cell: jax.Array
    step: jax.Array


def _carve_corridors(key: jax.Array) -> jax.Array:
    uniform = jax.random.uniform(key, (_MAX_STEPS + 1,))
    start = choose_index(jnp.asarray(INTERIOR), uniform[-1])
    cells, moves = np.arange(SIDE * SIDE), jnp.asarray(MOVES)

    def advance(search: _SearchState) -> _SearchState:
        floor, stack, size, cell, step = search
        top, previous = stack[size - 1], stack[size - 2]
        allowed = ~((size > 2) & (top != previous)) | (np.arange(4) == top)
        targets = cell + MOVES
        neighbours = floor[(targets[:, None] + MOVES) % len(cells)].sum(axis=1)
        candidates = allowed & jnp.asarray(INTERIOR)[targets] & ~floor[targets] & (neighbours == 1)
        direction, pushes = choose_index(candidates, uniform[step]), candidates.any()
        cell = jnp.where(pushes, cell + moves[direction], cell - moves[top])
        return _SearchState(
            floor | (pushes & (cells == cell)),
            jnp.where(pushes & (np.arange(_STACK_SIZE) == size), direction, stack),
            size + jnp.where(pushes, 1, -1),
            cell,
            step + 1,
        )

    search = _SearchState(
        cells == start, jnp.zeros(_STACK_SIZE, jnp.int32), jnp.int32(1), start, jnp.int32(0)
    )
    return jax.lax.while_loop(lambda search: search.size > 0, advance, search).floor


def _choose_symmetry(walls: jax.Array, held_out: bool, uniform: jax.Array) -> jax.Array:
    """Of a maze's eight rotations and reflections, the one with the lowest hash is held out.

    The carving favours no direction, so both sets of mazes are equally hard.
    """
    images = walls[_SYMMETRIES]
    hashes = (images * _HASH).sum(axis=1, dtype=jnp.uint32)
    hashes = (hashes ^ (hashes >> 15)) * np.uint32(0x2C1B3C6D)
    return images[choose_index((hashes == hashes.min()) == held_out, uniform)]


def make_maze(key: jax.Array, holes: int, held_out: bool = False) -> jax.Array:
    """Return the flat walls of a depth-first maze with `holes` shortcuts."""
    carve_key, hole_key = jax.random.split(key)
    uniform = jax.random.uniform(hole_key, (holes + 1,))

    def open_wall(floor: jax.Array, uniform: jax.Array) -> tuple[jax.Array, None]:
        up, right, down, left = (jnp.roll(floor, -move) for move in MOVES.tolist())
        thin = jnp.asarray(INTERIOR) & ~floor & (up == down) & (left == right) & (up != left)
        return floor | (thin & (np.arange(len(floor)) == choose_index(thin, uniform))), None

    floor, _ = jax.lax.scan(open_wall, _carve_corridors(carve_key), uniform[1:])
    return _choose_symmetry(~floor, held_out, uniform[0])
