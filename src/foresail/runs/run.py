"""A run's results, fresh from training or read from its directory."""

import dataclasses
import json
import os
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from foresail.backend.runtime import configure_jax, make_key_data, wrap_key_data
from foresail.core.errors import RunError, UsageError
from foresail.core.sb3_names import HintsSb3Names
from foresail.core.spaces import Spec
from foresail.runs.array_files import TreeFile
from foresail.runs.directory import RunDirectory, open_checkpoint, require_unused
from foresail.runs.files import require_no_external_links, write_text_atomically
from foresail.runs.layout import BEST_POLICY, POLICY, Row, read_delivery, read_metrics
from foresail.runs.migrations import Json
from foresail.runs.policy import Policy, PolicyNotes
from foresail.runs.run_config import MISSING_OPTIMIZER, RunConfig
from foresail.runs.trained import TrainedModel, make_critic_function

RunPath = str | os.PathLike[str]

_ALWAYS_PLAUSIBLE_WIDTH, _ALWAYS_PLAUSIBLE_LENGTH = 2**20, 64


class Run(HintsSb3Names):
    """What training produced. Parts that are not in `known` are read from `path` on demand."""

    def __init__(self, run_config: RunConfig, path: Path | None, **known: object) -> None:
        self.run_config, self.path = run_config, path
        self.agent = run_config.agent
        """The agent, with every default resolved."""
        self.env: object = None
        """The environment as `train` got it, so that it need not be passed again."""
        self.checkpoint: TreeFile | None = None
        """For a run with no directory, all that a resume needs."""
        self.attachments: dict[str, Json] = {}
        """For a run with no directory, the JSON files that its report shows, by name."""
        vars(self).update(known)

    def __repr__(self) -> str:
        step = self.metrics[-1]["step"] if self.metrics else 0
        score = f", return {self.delivery['eval_return']:.5g}" if self.delivery else ""
        return f"<Run of {self.agent.name}: {step:,} steps{score}, in {self.path or 'memory'}>"

    def _repr_html_(self) -> str:
        from foresail.runs.display import render_learning_curve

        return render_learning_curve(repr(self)[1:-1], self.metrics)

    def save(self, path: RunPath) -> Path:
        """Write a complete run directory at `path`. This run stays where it is."""
        path = Path(path).absolute()
        require_unused(path)
        if self.path is not None and path.resolve().is_relative_to(self.path.resolve()):
            raise UsageError(f"{path} is inside the run's own directory. Choose another.")
        with RunDirectory(path, 1) as directory:
            if self.checkpoint is None:
                self._copy_directory(path)
            else:
                directory.save_checkpoint(self.checkpoint)
                self._write_results(directory)
        return path

    def attach(self, name: str, data: Json) -> None:
        if self.path is None:
            self.attachments[name] = data
        else:
            write_text_atomically(self.path / name, json.dumps(data))

    def _write_results(self, directory: RunDirectory) -> None:
        """Write all of a run that is in memory, except its checkpoint."""
        notes = self.open_checkpoint().notes
        final = {"stop_reason": self.stop_reason, "delivery": self.delivery}
        directory.save_policy(POLICY, self.last_policy, step=notes["step"], **final)
        if "best" in notes:
            directory.save_policy(BEST_POLICY, self.best_policy, **notes["best"])
        for row in self.metrics:
            directory.append(row)
        for name, data in self.attachments.items():
            write_text_atomically(directory.path / name, json.dumps(data))
        self.run_config.write(directory.path)

    def _copy_directory(self, path: Path) -> None:
        require_no_external_links(self._directory)
        try:
            shutil.copytree(
                self._directory, path, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True
            )
        except OSError as error:
            raise RunError(f"Cannot write {path}: {error}") from error

    def open_checkpoint(self, prefix: str = "") -> TreeFile:
        """Return the newest checkpoint, with at least the arrays under `prefix`."""
        if self.checkpoint is None:
            return open_checkpoint(self._directory, prefix=prefix)
        return dataclasses.replace(self.checkpoint, arrays=dict(self.checkpoint.arrays))

    @property
    def _directory(self) -> Path:
        assert self.path is not None
        return self.path

    @cached_property
    def metrics(self) -> list[Row]:
        """The rows of `metrics.jsonl`."""
        return read_metrics(self._directory)

    @cached_property
    def policy(self) -> Policy:
        """The policy that the run delivers: the last, unless the best scored higher again."""
        is_best = self.delivery is not None and self.delivery["policy"] == "best"
        return self.best_policy if is_best else self.last_policy

    @cached_property
    def delivery(self) -> Row | None:
        """The delivered `policy`, its `step`, and its scores on `episodes` that did not choose it.

        It is `None` if the run has not ended, or has no evaluation.
        """
        return read_delivery(self._directory)

    @cached_property
    def last_policy(self) -> Policy:
        return self._read_policy(POLICY)

    @cached_property
    def best_policy(self) -> Policy:
        """The policy with the highest periodic evaluation."""
        return self._read_policy(BEST_POLICY)

    @cached_property
    def stop_reason(self) -> str | None:
        """`steps`, `callback` or `stop_at_return`; `None` if the run has not ended."""
        return TreeFile.open(self._directory / POLICY).notes.get("stop_reason")

    @cached_property
    def state(self) -> Any:
        """The agent's complete state, as of the last checkpoint."""
        if getattr(self.agent, "optimizer", None) is MISSING_OPTIMIZER:
            raise UsageError(
                "The run's state includes its custom optimizer. Pass that to open_run."
            )
        file = self.open_checkpoint("agent.")
        return jax.device_put(file.read(self._get_shapes(file, self.run_config.spec), "agent"))

    @cached_property
    def critic(self) -> Callable[..., jax.Array]:
        """`critic(observation, action=None)`, a plain JAX function."""
        return make_critic_function(self.run_config, self.state)

    @cached_property
    def world_model(self) -> TrainedModel:
        return TrainedModel(self.run_config, self.state)

    def _get_shapes(self, file: TreeFile, spec: Spec) -> Any:
        require_plausible_sizes(self.run_config, file)
        return jax.eval_shape(lambda: self.agent.init(wrap_key_data(make_key_data(0)), spec))

    def _read_policy(self, name: str) -> Policy:
        file, spec = TreeFile.open(self._directory / name), self.run_config.spec
        if not self.run_config.has_custom_parts:
            spec = dataclasses.replace(spec, num_envs=1)  # No built-in policy depends on it.
        parameters = jax.device_put(file.read(self._get_shapes(file, spec).policy, "policy"))
        return Policy(self.run_config, parameters, read_policy_notes(file.notes))


def read_policy_notes(notes: dict[str, object]) -> PolicyNotes:
    return PolicyNotes(*(bool(notes.get(name)) for name in PolicyNotes._fields))


def require_plausible_sizes(run_config: RunConfig, file: TreeFile) -> None:
    """Reject sizes in `run.json` that `file` cannot match, before they are traced or allocated."""
    spec, value_count = run_config.spec, sum(array.size for array in file.arrays.values())
    width = sum(x.width for x in (*spec.observations, *spec.actions.leaves) if x.kind != "image")
    excessive = [
        name
        for name, value in run_config.agent.values().items()
        if isinstance(value, tuple) and len(value) > len(file.arrays) + _ALWAYS_PLAUSIBLE_LENGTH
    ]
    if width > value_count + _ALWAYS_PLAUSIBLE_WIDTH:
        excessive.append("spaces")
    if "episodes" in file.arrays and file.shape("episodes")[1:] != (spec.num_envs,):
        excessive.append("num_envs")
    if excessive:
        raise UsageError(f"{file.path} does not fit the size of {excessive[0]} in run.json.")
    run_config.agent.validate_spec(spec)


def open_run(path: RunPath, **custom: object) -> Run:
    """Open a run directory. This needs no environment and runs no stored code.

    A run with a custom `agent` or `encoder` needs that keyword again, and its `state` also needs a
    custom `optimizer`.
    """
    configure_jax()
    return Run(RunConfig.read(Path(path), **custom), Path(path).absolute())


type PolicySource = Policy | Run | RunPath


def get_policy(source: PolicySource) -> Policy:
    """Return `source`, or the policy that it delivers."""
    return source if isinstance(source, Policy) else load(source)


def load(
    path: Run | RunPath, *, best: bool = False, last: bool = False, **custom: object
) -> Policy:
    """Return the policy that a run delivers, or its `best` or `last` one. See `open_run`."""
    if best and last:
        raise UsageError("best and last cannot both be set.")
    run = path if isinstance(path, Run) else open_run(path, **custom)
    return run.best_policy if best else run.last_policy if last else run.policy
