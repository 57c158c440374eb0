"""Importing the file or module that defines an environment, as `python -m` would."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from foresail.core.errors import UsageError, make_unknown_name_error

_packages_imported_from_files: set[str] = set()


def find_import_root(file: Path) -> Path:
    """Return the directory above the outermost package that contains `file`."""
    return next(path for path in file.parents if not (path / "__init__.py").is_file())


@contextlib.contextmanager
def _import_as_script(name: str, *directories: Path) -> Iterator[None]:
    """Search `directories` first and hide this process's arguments.

    Afterwards the directories come last, where they serve late imports and shadow nothing.
    """
    entries, arguments = [str(path) for path in (*directories, Path.cwd())], sys.argv
    sys.path[:0], sys.argv = entries, [name]
    try:
        yield
    finally:
        sys.argv = arguments
        for entry in entries:
            sys.path.remove(entry)
        sys.path.extend(entry for entry in dict.fromkeys(entries) if entry not in sys.path)


def import_file(file: Path) -> ModuleType:
    """Execute `file` anew, inside its package if it has one."""
    if not file.is_file():
        raise UsageError(f"There is no file {file}.")
    root = find_import_root(file)
    with _import_as_script(str(file), root):
        if root != file.parent:
            return _import_from_package(file, root)
        # A directory below the working directory is a namespace package.
        parts = root.relative_to(Path.cwd()).parts if root.is_relative_to(Path.cwd()) else ()
        name = ".".join([*parts, f"_foresail_env_{file.stem}"])
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def _import_from_package(file: Path, root: Path) -> ModuleType:
    parts = file.relative_to(root).with_suffix("").parts
    if parts[0] in _packages_imported_from_files or parts[0] not in sys.modules:
        _packages_imported_from_files.add(parts[0])
        for name in [name for name in sys.modules if name.partition(".")[0] == parts[0]]:
            del sys.modules[name]
    elif str(root / parts[0]) not in getattr(sys.modules[parts[0]], "__path__", ()):
        raise UsageError(f"{file} is in a package {parts[0]!r}, and another has that name.")
    sys.path.append(str(file.parent))  # The file may also import its siblings by their bare names.
    return importlib.import_module(".".join(parts).removesuffix(".__init__"))


def import_source(source: str) -> ModuleType:
    """Import a .py file or a module."""
    return import_file(Path(source).resolve()) if source.endswith(".py") else import_module(source)


def get_callable(module: ModuleType, name: str, kind: str) -> Callable[..., object]:
    if not callable(value := getattr(module, name, None)):
        raise make_unknown_name_error(
            kind, name, [k for k, x in vars(module).items() if callable(x)]
        )
    return value


def import_module(name: str) -> ModuleType:
    try:
        with _import_as_script(name):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot import {name!r}: {error}.") from None
