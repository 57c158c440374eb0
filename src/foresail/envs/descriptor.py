"""An environment's name or factory, with what another process needs to make it."""

import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Self

import gymnasium
from gymnasium.envs.registration import EnvSpec

from foresail.envs import registry
from foresail.envs.imports import find_import_root

if TYPE_CHECKING:
    from foresail.envs.factory import EnvFactory


@dataclasses.dataclass(frozen=True)
class EnvDescriptor:
    env: object
    kwargs: dict[str, object]
    registered: EnvSpec | None = None
    """An id may have been registered by the user's program alone."""
    sources: dict[str, bytes] = dataclasses.field(default_factory=dict)
    """For a file: it and the modules below `root` that have been imported, by relative path."""
    root: Path = Path()

    @classmethod
    def of(cls, factory: EnvFactory) -> Self:
        env, kwargs = factory.env, factory.kwargs
        if not isinstance(env, str):
            return cls(env, kwargs)
        location = env.rpartition(":")[0]
        if not location.endswith(".py"):
            return cls(env, kwargs, gymnasium.registry.get(env))
        root, paths = find_import_root(Path(location)), {Path(location)}
        for dotted, module in list(sys.modules.items()):
            stem = root / dotted.replace(".", "/")
            loaded = getattr(module, "__dict__", {}).get("__file__")
            if loaded and dotted.partition(".")[0] != "foresail":
                paths |= {Path(f"{stem}.py"), stem / "__init__.py"} & {Path(loaded).resolve()}
        sources = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
        return cls(env, kwargs, None, sources, root)

    @contextlib.contextmanager
    def unpack(self) -> Iterator[object]:
        """Yield what to pass as `env` in this process."""
        if not isinstance(self.env, str):
            yield self.env
            return
        if self.registered is not None:
            registry.import_suite(self.env)
            gymnasium.registry.setdefault(self.env, self.registered)
        if not self.sources:
            yield self.env
            return
        copies = ((self.root / path, code) for path, code in self.sources.items())
        if all(copy.is_file() and copy.read_bytes() == code for copy, code in copies):
            yield self.env  # A machine that has the same files also has the data that they read.
            return
        with tempfile.TemporaryDirectory() as directory:
            for path, code in self.sources.items():
                Path(directory, path).parent.mkdir(parents=True, exist_ok=True)
                Path(directory, path).write_bytes(code)
            yield directory + self.env.removeprefix(str(self.root))
