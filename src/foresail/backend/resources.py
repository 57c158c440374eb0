"""The CPUs and memory that this process may use, under its affinity, rlimits and cgroups."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from foresail.core.errors import UsageError

_MEMBERSHIP_FILE, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the files of the limit and the usage, and the key of reclaimable bytes.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
# The address space that XLA needs to compile, and for the stacks of its threads.
_COMPILER_BYTES, _STACK_BYTES_PER_CORE = 2**28, 2**26
_M_ARENA_MAX = -8


def count_usable_cores() -> int:
    """Return the size of the CPU affinity set, or the cgroup's CPU quota if that is smaller."""
    counts = [os.process_cpu_count() or 1]
    for directory in _iterate_cgroups("cpu"):
        for names in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # No such file, or the value "max".
                text = " ".join((directory / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    counts.append(math.ceil(quota / period))
    return min(counts)


def get_available_memory() -> int:
    """Return the number of bytes that this process can still allocate."""
    process, available = psutil.Process(), [psutil.virtual_memory().available]
    if psutil.LINUX:
        usage = process.memory_info()
        for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                available.append(limit - used - _COMPILER_BYTES)
    for directory in _iterate_cgroups("memory"):
        for *names, reclaimable in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((directory / name).read_text()) for name in names)
                counters = dict(
                    map(str.split, (directory / "memory.stat").read_text().splitlines())
                )
                available.append(limit - used + int(counters.get(reclaimable, 0)))
    return max(min(available), 0)


def require_address_space() -> None:
    """Under `ulimit -v`, raise `UsageError` unless XLA can start. It would abort the process."""
    process = psutil.Process()
    if not psutil.LINUX or (limit := process.rlimit(psutil.RLIMIT_AS)[0]) == psutil.RLIM_INFINITY:
        return
    with contextlib.suppress(AttributeError):  # glibc would reserve 64 MB for each thread's heap.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    stack_bytes = _STACK_BYTES_PER_CORE * (count_usable_cores() + 1)
    if (required := process.memory_info().vms + _COMPILER_BYTES + stack_bytes) > limit:
        raise UsageError(
            f"JAX needs {required / 1e9:.2f} GB of address space, but ulimit -v allows "
            f"{limit / 1e9:.2f} GB. Raise that limit."
        )


def _iterate_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors, whose limits all apply."""
    for line in _MEMBERSHIP_FILE.read_text().splitlines() if _MEMBERSHIP_FILE.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / path for path in (group, *group.parents))
