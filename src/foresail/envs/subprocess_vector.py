"""A list of environments sharded over processes. Its time steps equal those of one process.

A subprocess neither starts JAX's backends nor imports the user's script.
"""

import contextlib
import functools
import itertools
import pickle
import subprocess
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import cloudpickle
import numpy as np

from foresail.backend.subprocesses import Connection, Subprocess
from foresail.core.errors import RunError
from foresail.core.timestep import TimeStep, make_blank_timestep
from foresail.envs.global_random import seed_global_generators
from foresail.envs.info_totals import InfoSums
from foresail.envs.vector import EnvCall, EnvList, Vector

_CLOSE_TIMEOUT_SECONDS = 2.0


class SubprocessVectorEnv(Vector):
    def __init__(
        self,
        make_local: Callable[[int], EnvList],
        make_remote: Callable[[int], AbstractContextManager[Vector]],
        count: int,
        process_count: int,
    ) -> None:
        """Both functions take a number of environments. `make_remote` runs in a subprocess."""
        # This process keeps the largest shard, since a subprocess adds the latency of two messages.
        local_size, *sizes = map(len, np.array_split(range(count - 1), process_count))
        bounds = itertools.accumulate(sizes, initial=local_size + 1)
        self._shards = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        self._workers = [Subprocess(_serve_envs, JAX_PLATFORMS="cpu") for _ in sizes]
        for worker, size in zip(self._workers, sizes, strict=True):
            worker.send(cloudpickle.dumps(functools.partial(make_remote, size)))
        self._local = make_local(local_size + 1)
        self.spec, self.count = self._local.spec, count
        self._blank = make_blank_timestep(self.spec, count)

    def close(self) -> None:
        """Let each subprocess close its environments, and kill it after a timeout."""
        for worker in self._workers:
            worker.close()
        for worker in self._workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(_CLOSE_TIMEOUT_SECONDS)
            worker.join(kill=True)

    def reset(self, seed: int) -> TimeStep:
        for worker, shard in zip(self._workers, self._shards, strict=True):
            worker.send(seed + shard.start)
        self._local.precision_check = self.precision_check
        return self._gather_shards(self._local.reset(seed))

    def step(self, action: np.ndarray, active: np.ndarray | None = None) -> TimeStep:
        for worker, shard in zip(self._workers, self._shards, strict=True):
            worker.send(action[shard].astype(np.float32).tobytes())
        return self._gather_shards(self._local.step(action[: self._local.count]))

    def call_envs(self, call: EnvCall) -> list[object]:
        results = self._local.call_envs(call)
        for worker in self._workers:
            worker.send([cloudpickle.dumps(call)])
        return results + [x for worker in self._workers for x in _receive_response(worker)]

    def take_info_sums(self) -> InfoSums:
        sums = self._local.take_info_sums()
        for worker in self._workers:
            worker.send(None)
            sums.update(_receive_response(worker))
        return sums

    def _gather_shards(self, local: TimeStep) -> TimeStep:
        shards = zip(_list_arrays(local), *map(_receive_response, self._workers), strict=True)
        arrays = (
            np.frombuffer(b"".join(buffers), blank.dtype).reshape(blank.shape)
            for blank, buffers in zip(_list_arrays(self._blank), shards, strict=True)
        )
        observation, info = ({key: next(arrays) for key in x} for x in (local[0], local.info))
        return TimeStep._make([observation, *arrays, info])


def _list_arrays(timestep: TimeStep) -> list[np.ndarray]:
    observation, *fields, info = timestep
    return [np.asarray(x) for x in (*observation.values(), *info.values(), *fields)]


def _receive_response(worker: Subprocess) -> Any:
    try:
        response = worker.receive()
    except EOFError:
        status = worker.process.wait()
        raise RunError(f"An environment's process died with exit status {status}.") from None
    if isinstance(response, str):
        raise RunError(f"An environment failed in its process:\n{response}")
    return response


def _serve_envs(connection: Connection) -> None:
    request = connection.receive()
    try:
        with pickle.loads(request)() as envs:
            while True:
                connection.send(_answer_request(envs, connection.receive()))
    except Exception:  # After the parent's end-of-file, this message has no reader.
        connection.send(traceback.format_exc())
        connection.close()


def _answer_request(envs: Vector, request: Any) -> object:
    """Arrays are sent as bytes, which is several times faster than pickling them."""
    match request:
        case bytes(action):
            timestep = envs.step(np.frombuffer(action, np.float32).reshape(envs.count, -1))
        case int(seed):
            seed_global_generators(seed)
            timestep = envs.reset(seed)
        case [call]:
            return envs.call_envs(pickle.loads(call))
        case _:
            return envs.take_info_sums()
    return [array.tobytes() for array in _list_arrays(timestep)]
