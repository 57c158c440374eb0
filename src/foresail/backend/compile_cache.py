"""The persistent cache of compiled code.

JAX's own file cache stores every function of the process, never replaces a corrupt entry, and
scans the directory on each write. JAX has no public way to install another, so its private variable
is set. If a JAX release stops reading that variable, nothing is cached.
"""

import contextlib
import os
import sys
import tempfile
import traceback
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
import platformdirs
from jax._src import compilation_cache

_MAX_BYTES = 2**28
_MIN_COMPILE_TIME = "jax_persistent_cache_min_compile_time_secs"
_LIBRARIES = {"foresail", "jax", "equinox", "optax", "jax2onnx", "flax", *sys.stdlib_module_names}


@contextlib.contextmanager
def use_compile_cache(enabled: bool = True) -> Iterator[None]:
    """Cache foresail's own functions in the user's cache directory, unless JAX has been given one.

    An executable contains the arrays that its function closes over. `enabled` must therefore be
    false if foresail traces a user's encoder, optimizer or agent.
    """
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        yield
        return
    cache = None
    if enabled and jax.config.values["jax_enable_compilation_cache"]:
        with contextlib.suppress(OSError):
            cache = _FileCache(platformdirs.user_cache_path("foresail").absolute())
    # JAX compiles as usual if it cannot load or serialise an executable.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    with contextlib.ExitStack() as stack:
        stack.callback(jax.config.update, _MIN_COMPILE_TIME, jax.config.values[_MIN_COMPILE_TIME])
        stack.callback(vars(compilation_cache).update, _cache=vars(compilation_cache).get("_cache"))
        if cache is not None:
            stack.callback(cache.evict)
        jax.config.update(_MIN_COMPILE_TIME, 0.0)
        vars(compilation_cache).update(_cache=cache)
        yield


class _FileCache:
    """JAX's `CacheInterface`. Each entry is one file: a CRC-32, then the executable."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        directory.chmod(0o700)
        self._path, self._has_grown = directory, False

    def get(self, key: str) -> bytes | None:
        path = self._path / f"{key}-cache"
        with contextlib.suppress(OSError):
            data = path.read_bytes()
            if data[4:] and data[:4] == zlib.crc32(data[4:]).to_bytes(4):
                os.utime(path)
                return data[4:]
        return None

    def put(self, key: str, value: bytes) -> None:
        if _is_called_from_user_code():
            return
        self._has_grown = True
        with tempfile.NamedTemporaryFile(dir=self._path, delete_on_close=False) as file:
            file.write(zlib.crc32(value).to_bytes(4) + value)
            file.close()
            Path(file.name).replace(self._path / f"{key}-cache")

    def evict(self) -> None:
        """Delete the least recently used files beyond `_MAX_BYTES`."""
        # Another process may delete files meanwhile, and then it completes the eviction.
        with contextlib.suppress(OSError):
            files = [(x.stat(), x) for x in self._path.iterdir()] if self._has_grown else []
            total_bytes = 0
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
                total_bytes += status.st_size
                if total_bytes > _MAX_BYTES:
                    path.unlink()


def _is_called_from_user_code() -> bool:
    """Return whether an environment, a callback or a user's thread requested this compilation."""
    frames = traceback.walk_stack(sys._getframe())
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    packages = [module.partition(".")[0] for module in reversed(modules) if module != __name__]
    # The frames outside the outermost one of foresail belong to the program that called it.
    return "foresail" not in packages or not _LIBRARIES.issuperset(
        packages[packages.index("foresail") :]
    )
