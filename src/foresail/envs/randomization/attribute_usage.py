"""Static analysis of whether an environment's `reset` and `step` can read an attribute.

A simulation cannot show that: an attribute may matter only at a contact that it never reaches. It
would also step a real device. This follows names through the bytecode instead, and errs on one
side only: where it cannot tell, the attribute counts as read.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

import gymnasium

# These never name an attribute of a user's environment.
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "scipy", "jax", "jaxlib", "mujoco", "pygame"}
# Their code may call a user's, but reads parameters only in its own environments and classes.
_FRAMEWORKS = {"gymnasium", "foresail"}
_CONSTRUCTORS = {"__init__", "__post_init__"}
_IGNORED_METHODS = _CONSTRUCTORS | {"__repr__", "__str__", "__eq__", "__hash__", "__del__"}
_IGNORED_METHODS |= {"__getstate__", "__setstate__", "__annotate__", "__annotate_func__"}
_REFLECTION = {"getattr", "attrgetter", "vars", "__dict__", "__getattribute__", "eval", "exec"}
_REFLECTION |= {"asdict", "astuple", "getmembers", "methodcaller"}


class AttributeUsage:
    """The uses of `owner.name` in the code that `env.reset` and `env.step` can reach."""

    def __init__(self, env: gymnasium.Env, owner: object, name: str) -> None:
        self._name, self._owner_classes = name, {cls.__name__ for cls in type(owner).__mro__}
        self._constructed_classes = {*type(env.unwrapped).__mro__}
        self.names = {"reset", "step"}
        """Every attribute name and global name that the reachable code loads."""
        self.is_assigned = False
        """Whether a reachable function assigns the attribute without reading it first."""
        is_descriptor = inspect.isdatadescriptor(getattr(type(owner), name, None))
        self.is_read = is_descriptor or isinstance(type(owner).__setattr__, FunctionType)
        self._visited: dict[int, object] = {}
        self._classes: set[type] = set()
        self._namespaces: list[dict[str, object]] = []
        for cls in self._constructed_classes:
            if isinstance(constructor := vars(cls).get("__init__"), FunctionType):
                self._add_callbacks(constructor.__code__, type(env.unwrapped))
        pending: list[object] = [env]
        while pending:
            while pending:
                if id(value := pending.pop()) not in self._visited:
                    self._visited[id(value)] = value
                    pending += self._visit(value)
            pending = [
                namespace[key]
                for namespace in self._namespaces
                for key in namespace.keys() & self.names
                if id(namespace[key]) not in self._visited
            ]

    def _add_callbacks(self, constructor: CodeType, cls: type) -> None:
        """A thread or a simulator may call the functions that a constructor passes to it."""
        for instruction in dis.get_instructions(constructor):
            if isinstance(instruction.argval, CodeType):
                self._scan(instruction.argval)
            elif instruction.opname == "LOAD_ATTR":
                is_call = "NULL|self" in instruction.argrepr
                if not is_call and callable(getattr(cls, instruction.argval, None)):
                    self.names.add(instruction.argval)

    def _visit(self, value: object) -> Iterator[object]:
        """Scan `value` if it is a function, and yield the objects that it always exposes."""
        if isinstance(value, dict | list | tuple | set):
            items = value.values() if isinstance(value, dict) else value
            yield from (item for item in items if not isinstance(item, int | float | str))
        if isinstance(value, FunctionType):
            if _get_package(value.__globals__.get("__name__")) not in _LIBRARIES:
                self._scan(value.__code__, str(value.__globals__.get("__name__")))
                self._namespaces.append(value.__globals__)
            for cell in value.__closure__ or ():
                yield from [cell.cell_contents] if "empty" not in repr(cell) else []
            yield from value.__defaults__ or ()
        elif isinstance(value, MethodType | staticmethod | classmethod):
            yield from (value.__func__, getattr(value, "__self__", None))
        elif isinstance(value, property | functools.cached_property):
            yield from (getattr(value, key, None) for key in ("fget", "fset", "func"))
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, ModuleType):
            if _get_package(value.__name__) not in _LIBRARIES:
                self._namespaces.append(vars(value))
        elif isinstance(value, type):
            yield from self._add_class(value)
            for cls in set(value.__mro__) - self._constructed_classes:
                yield from (vars(cls).get(key) for key in _CONSTRUCTORS)
        else:
            attributes = getattr(value, "__dict__", {})
            self._namespaces.append(dict(attributes))
            yield from (*self._add_class(type(value)), attributes.get("__wrapped__"))
            is_native = callable(value) and not isinstance(type(value).__call__, FunctionType)
            if is_native and (package := _get_package(getattr(value, "__module__", None))):
                self.is_read |= package not in _LIBRARIES and "__wrapped__" not in attributes

    def _add_class(self, cls: type) -> Iterator[object]:
        """Expose the members of `cls`, and yield the special methods that syntax may call."""
        for base in set(cls.__mro__) - self._classes:
            self._classes.add(base)
            if _get_package(base.__module__) not in _LIBRARIES:
                self._namespaces.append(members := dict(vars(base)))
                special = {key for key in members if key.endswith("__")} - _IGNORED_METHODS
                yield from (members[key] for key in special if callable(members[key]))

    def _scan(self, code: CodeType, module_name: str = "") -> None:
        class_name = ["<locals>", *code.co_qualname.split(".")][-2]
        # In a method of another class, `self.name` is another attribute.
        is_other_class = class_name != "<locals>" and class_name not in self._owner_classes
        is_framework, is_read = _get_package(module_name) in _FRAMEWORKS, False
        is_unrelated = is_framework and not module_name.startswith("gymnasium.envs.")
        is_unrelated &= class_name not in self._owner_classes
        for previous, instruction in itertools.pairwise(dis.get_instructions(code)):
            operation, argument = instruction.opname, instruction.argval
            if isinstance(argument, CodeType):
                self._scan(argument, module_name)
            if not isinstance(argument, str) or "FAST" in operation or "DEREF" in operation:
                continue
            if argument not in _CONSTRUCTORS or code.co_name not in _CONSTRUCTORS:
                self.names.add(argument)
            self.is_read |= argument in _REFLECTION and not is_framework
            if is_unrelated or (is_other_class and previous.argrepr.rpartition(" ")[2] == "self"):
                continue
            if argument == self._name and operation == "STORE_ATTR":
                self.is_assigned |= not is_read
            elif argument == self._name:
                self.is_read = is_read = True


def _get_package(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""
