"""Recognising an environment that is code, however it is named."""

import functools
import hashlib
import inspect
import os
import sys
from pathlib import Path
from typing import NamedTuple


class EnvIdentity(NamedTuple):
    name: str
    file: str
    """The absolute path of the file that defines it, or an empty string."""

    def matches(self, recorded: EnvIdentity) -> bool:
        """Whether this is the `recorded` environment. If that file is gone, it may have moved."""
        file, recorded_file = Path(self.file), Path(recorded.file)
        if self.name != recorded.name or file == recorded_file:
            return self.name == recorded.name
        if file.is_file() and recorded_file.is_file():
            is_same_size = file.stat().st_size == recorded_file.stat().st_size
            return is_same_size and file.read_bytes() == recorded_file.read_bytes()
        return file.name == recorded_file.name


def identify_factory(factory: object) -> EnvIdentity:
    """Return the identity of a class, a function or another callable."""
    if isinstance(factory, functools.partial):
        name, file = identify_factory(factory.func)
        arguments = repr((factory.args, factory.keywords)).encode()
        return EnvIdentity(f"{name}({hashlib.sha256(arguments).hexdigest()[:8]})", file)
    name = getattr(factory, "__qualname__", type(factory).__qualname__)
    if inspect.isfunction(factory):
        line = f":{factory.__code__.co_firstlineno}" * name.endswith("<lambda>")
        return EnvIdentity(name + line, os.path.realpath(factory.__code__.co_filename))
    file = getattr(sys.modules.get(getattr(factory, "__module__", "")), "__file__", None) or ""
    return EnvIdentity(name, file and os.path.realpath(file))
