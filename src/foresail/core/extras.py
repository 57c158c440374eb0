"""Optional dependencies: importing them, and the error for one that is not installed."""

import importlib
import importlib.util
import sys
from types import ModuleType

from foresail.core.errors import UsageError

PYTHON_314_EXTRAS = {
    "atari": "ale-py",
    "envpool": "EnvPool",
    "gymnax": "gymnax",
    "minari": "h5py",
    "onnx": "ONNX Runtime",
    "ray": "Ray",
    "robotics": "MuJoCo 3.11",
}
"""Each extra that pyproject.toml limits to Python 3.14, and the library that has no later build."""


def require_extra(module_name: str, extra: str) -> None:
    """Raise `UsageError` unless `module_name`, which `extra` provides, is installed."""
    if importlib.util.find_spec(module_name) is not None:
        return
    major, minor = sys.version_info[:2]
    if extra in PYTHON_314_EXTRAS and (major, minor) > (3, 14):
        raise UsageError(
            f"This needs the {extra!r} extra, which needs Python 3.14: {PYTHON_314_EXTRAS[extra]} "
            f"has no build for Python {major}.{minor}. Use foresail with that extra in a Python "
            "3.14 environment; run directories open on both versions."
        )
    raise UsageError(
        f"This needs the {extra!r} extra. In foresail's source directory, run: "
        f"pip install '.[{extra}]'"
    )


def import_extra(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`, or raise `UsageError` if `extra` is not installed."""
    require_extra(module_name, extra)
    return importlib.import_module(module_name)
