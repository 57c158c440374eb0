"""The global generators of NumPy and `random`, which many environments use for their own."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextlib.contextmanager
def isolate_global_generators(seed: int) -> Iterator[None]:
    """Seed the global generators, and restore their states on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    seed_global_generators(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
