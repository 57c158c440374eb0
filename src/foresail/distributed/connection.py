"""Starting a private Ray that stays on this machine, or joining a cluster."""

import contextlib
import ipaddress
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType
from unittest import mock

from foresail.backend.runtime import require_memory
from foresail.core.errors import UsageError
from foresail.core.extras import import_extra

# Ray reads its token once in a process, so every private Ray of this process has the same.
_PRIVATE_TOKEN = secrets.token_hex(32)
_STORE_BYTES = 2**29
_ACTOR_BYTES = 2**28  # The minimum memory of a process with JAX and Ray.
# A Unix socket path has at most 103 bytes on macOS, of which Ray's own names take up to 78.
_MAX_TEMP_ROOT_BYTES = 25


@contextlib.contextmanager
def connect_to_ray(address: str | None, actor_count: int) -> Iterator[None]:
    """Provide Ray with CPUs for `actor_count` actors. An existing connection is used as it is."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        _require_cpus(sys.modules["ray"], actor_count)
        yield
        return
    if address is None:
        description = f"{actor_count} Ray processes"
        require_memory(actor_count * _ACTOR_BYTES, description, "Lower workers.", on_device=False)
    elif address != "auto":
        _require_listener(address)
    with contextlib.ExitStack() as stack:
        variables = {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}
        if address is None:
            variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _PRIVATE_TOKEN}
            variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        stack.enter_context(mock.patch.dict(os.environ, variables))
        ray = import_extra("ray", "ray")
        stack.enter_context(_restrict_network(loopback=address is None or _is_loopback(address)))
        settings: dict[str, object] = {"address": address}
        if address is None:
            settings = {
                "address": "local",
                "num_cpus": actor_count,
                "num_gpus": 0,
                "resources": {"TPU": 0},  # Otherwise Ray queries cloud metadata for the type.
                "object_store_memory": _STORE_BYTES,
                "include_dashboard": False,
                "_temp_dir": stack.enter_context(make_session_directory()),
            }
        stack.callback(ray.shutdown, wait_for_processes=True)
        _init_ray(ray, settings)
        _require_cpus(ray, actor_count)
        yield


def make_session_directory() -> tempfile.TemporaryDirectory[str]:
    """Return a private directory whose path is short enough for Ray's sockets."""
    root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if sys.platform != "win32" and len(os.fsencode(root)) > _MAX_TEMP_ROOT_BYTES:
        root = "/tmp"
    return tempfile.TemporaryDirectory(prefix="ray", dir=root, ignore_cleanup_errors=True)


@contextlib.contextmanager
def _restrict_network(loopback: bool) -> Iterator[None]:
    """Disable the requests that Ray sends to other machines by default.

    Even with no dashboard and no usage reporting, Ray starts the dashboard's process, which then
    queries the metadata services of three clouds. No setting prevents that, so the process is not
    started. Should Ray rename the method, this fails before anything runs.
    """
    from ray._private import node, ray_constants

    variables = {"RAY_USAGE_STATS_ENABLED": "0"}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(node.Node, "start_api_server", autospec=True))
        if loopback:
            # Despite its name, this is the switch that keeps a node on loopback on any system.
            variables[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
            stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.enter_context(mock.patch.dict(os.environ, variables))
        yield


def _init_ray(ray: ModuleType, settings: dict[str, object]) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with warnings.catch_warnings():
            # Each of Ray's forks starts another program at once, so JAX's threads do no harm.
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
            ray.init(logging_level=logging.ERROR, **settings)
    except ConnectionError as error:
        raise UsageError(f"Cannot join Ray at {settings['address']}: {error}") from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray installs its own handler.


def _split_address(address: str) -> tuple[str, str]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), port


def _is_loopback(address: str) -> bool:
    host = _split_address(address)[0]
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _require_listener(address: str) -> None:
    """Fail early, since Ray retries a connection for minutes."""
    host, port = _split_address(address)
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(f"address must be HOST:PORT of a Ray head, or auto; got {address!r}.")
    try:
        socket.create_connection((host, int(port)), timeout=5).close()
    except OSError as error:
        raise UsageError(f"No Ray head answers at {address}: {error}") from None


def _require_cpus(ray: ModuleType, actor_count: int) -> None:
    if (cpu_count := ray.cluster_resources().get("CPU", 0)) < actor_count:
        raise UsageError(
            f"This run needs {actor_count} CPUs for its Ray actors, and the cluster has "
            f"{cpu_count:g}. Lower workers, or start nodes with more --num-cpus."
        )
