"""MuJoCo's warnings while one of Gymnasium's models compiles."""

import contextlib
import logging
from collections.abc import Iterator

# Gymnasium 1.4's HalfCheetah model uses this attribute, so only Gymnasium can act on the warning.
_IGNORED_WARNING = "'settotalmass' is deprecated"


@contextlib.contextmanager
def redirect_mujoco_warnings() -> Iterator[None]:
    """Send warnings to `logging`, not to MUJOCO_LOG.TXT in the working directory."""
    import mujoco

    previous_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(_log_warning)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous_handler)


def _log_warning(message: str) -> None:
    if _IGNORED_WARNING not in message:
        logging.getLogger("foresail").warning("MuJoCo: %s", message)
