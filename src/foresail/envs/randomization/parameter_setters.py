"""Setting a parameter on a Gymnasium environment, reversibly."""

import copy
import functools
import operator
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Protocol

import gymnasium
import numpy as np

from foresail.core.errors import UsageError, make_unknown_name_error
from foresail.envs.randomization.attribute_usage import AttributeUsage
from foresail.envs.randomization.config import Parameter

# The analysis takes a tenth of a second, and a run may have hundreds of instances.
_USAGES = weakref.WeakKeyDictionary[type, dict[object, bool]]()


class UndoLog:
    """Makes assignments, and reverts them in reverse order."""

    def __init__(self) -> None:
        self._entries: list[tuple[Callable[..., None], tuple]] = []

    def set_items(self, array: np.ndarray, index: np.ndarray, values: np.typing.ArrayLike) -> None:
        self._entries.append((operator.setitem, (array, index, array[index])))
        array[index] = values

    def set_attribute(self, owner: object, name: str, value: object, nominal: object) -> None:
        self._entries.append((setattr, (owner, name, nominal)))
        setattr(owner, name, value)

    def revert(self) -> None:
        while self._entries:
            function, arguments = self._entries.pop()
            function(*arguments)


class ParameterSetter(Protocol):
    nominal: np.ndarray

    def apply(self, sample: float, log: UndoLog) -> None: ...


def list_numeric_attributes(owner: object, names: Iterable[str]) -> list[str]:
    values = {name: getattr(owner, name, None) for name in names if not name.startswith("_")}
    arrays = {n: x for n, x in values.items() if isinstance(x, int | float) or hasattr(x, "shape")}
    return [name for name, value in arrays.items() if np.asarray(value).dtype.kind in "iuf"]


def validate_attribute(parameter: Parameter, nominal: np.ndarray) -> None:
    parameter.require_nonzero(nominal)
    low, high = (parameter.apply(nominal, x) for x in (parameter.low, parameter.high))
    if nominal.dtype.kind != "f" and parameter.low < parameter.high and (low == high).all():
        warnings.warn(
            f"{parameter.name} is an integer, and its whole range rounds to {low}. If it is a "
            "continuous quantity, define it as a float in the environment.",
            stacklevel=1,
        )


class AttributeSetter:
    """A number or array on the unwrapped environment, or on an object that it holds."""

    def __init__(self, env: gymnasium.Env, parameter: Parameter) -> None:
        self._parameter, self._env = parameter, env.unwrapped
        *self._owner_path, self._name = parameter.path[1:]
        if any(name.startswith("_") for name in self._owner_path):
            raise UsageError(f"{parameter.name}: private attributes cannot be randomised.")
        try:
            owner = self._get_owner()
        except AttributeError as error:
            raise UsageError(f"{parameter.name}: {error}") from None
        names = list_numeric_attributes(owner, getattr(owner, "__dict__", ()))
        if not list_numeric_attributes(owner, [self._name]):
            raise make_unknown_name_error("numeric attribute", self._name, names)
        self._original = copy.copy(getattr(owner, self._name))
        self.nominal = np.array(self._original)
        validate_attribute(parameter, self.nominal)
        usages = _USAGES.setdefault(type(self._env), {})
        if (key := (type(env), parameter.path, parameter.is_recorded)) not in usages:
            usages[key] = self._analyze_usage(env, names)
        self._may_be_overwritten, self._overwrite_count = usages[key], 0

    def _analyze_usage(self, env: gymnasium.Env, names: list[str]) -> bool:
        """Return whether the environment assigns the attribute. Raise if it never reads it."""
        usage, parameter = AttributeUsage(env, self._get_owner(), self._name), self._parameter
        if not usage.is_read:
            used_names = ", ".join(x for x in names if x in usage.names and x != self._name)
            parameter.reject_without_effect(
                "neither reset nor step reads it. "
                f"Recompute in reset the values that the constructor derives from {self._name}, or "
                f"randomise those instead. The attributes in use are: {used_names or '(none)'}."
            )
        return usage.is_assigned

    def _get_owner(self) -> object:
        return functools.reduce(getattr, self._owner_path, self._env)

    def apply(self, sample: float, log: UndoLog) -> None:
        self._value = np.asarray(self._parameter.apply(self.nominal, sample))
        value = self._value.copy() if self.nominal.ndim else self._value.item()
        log.set_attribute(self._get_owner(), self._name, value, copy.copy(self._original))

    def require_not_overwritten(self) -> None:
        """Call after `reset`. Only a second overwrite raises: the first may initialise lazily."""
        if not self._may_be_overwritten:
            return
        if np.array_equal(getattr(self._get_owner(), self._name), self._value):
            self._may_be_overwritten = np.array_equal(self._value, self.nominal)
            return
        self._overwrite_count += 1
        if self._overwrite_count > 1:
            raise UsageError(
                f"{self._parameter.name} cannot affect the trajectory: reset overwrites it. Assign "
                "it in the constructor only, or randomise the attribute from which reset sets it."
            )
