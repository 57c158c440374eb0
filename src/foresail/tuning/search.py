"""An Optuna study on disk, to which several processes add trials."""

import dataclasses
import json
import statistics
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState

from foresail.agents import Agent
from foresail.api.train import train
from foresail.backend.runtime import derive_seed
from foresail.core.errors import RunError
from foresail.envs.descriptor import EnvDescriptor
from foresail.runs.layout import Row
from foresail.runs.options import RunOptions
from foresail.tuning.ranges import LogUniform, Ranges

JOURNAL = "trials.jsonl"
_UNPRUNED_TRIALS = 4


@dataclasses.dataclass(frozen=True)
class Search:
    directory: Path
    agent: Agent
    """Unresolved, so that defaults which depend on a searched setting follow it."""
    ranges: Ranges
    options: RunOptions
    env_descriptor: EnvDescriptor

    def load_study(self, seed: int = 0) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        path = str(self.directory / JOURNAL)
        # The default lock is a symbolic link, which needs a privilege on Windows.
        backend = JournalFileBackend(path, JournalFileOpenLock(path))
        return optuna.create_study(
            study_name="foresail",
            storage=optuna.storages.JournalStorage(backend),
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=2 * _UNPRUNED_TRIALS, seed=seed),
            # Early evaluations are uninformative, so pruning starts at the third.
            pruner=optuna.pruners.MedianPruner(_UNPRUNED_TRIALS, n_warmup_steps=3),
            load_if_exists=True,
        )

    def enqueue_trials(self, initial: dict[str, object]) -> None:
        """Enqueue `initial` in a new study, and every trial whose process was killed."""
        study = self.load_study()
        if not study.trials:
            study.enqueue_trial({name: self._encode(name, initial[name]) for name in self.ranges})
        for trial in study.get_trials(states=[TrialState.RUNNING]):
            study.tell(trial.number, state=TrialState.FAIL)
            study.enqueue_trial(trial.params)

    def list_finished_trials(self) -> list[optuna.trial.FrozenTrial]:
        return self.load_study().get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])

    def decode_settings(self, trial: optuna.Trial | optuna.trial.FrozenTrial) -> dict[str, Any]:
        return {k: json.loads(x) if isinstance(x, str) else x for k, x in trial.params.items()}

    def _encode(self, name: str, value: object) -> object:
        """Optuna stores only scalar choices, so each is encoded as JSON."""
        return value if isinstance(self.ranges[name], LogUniform) else json.dumps(value)

    def run_trial(self, sample_index: int) -> None:
        """Train with new settings. The score is the mean of the last three evaluations."""
        study = self.load_study(derive_seed(self.options.seed, sample_index))
        trial, scores = study.ask(), list[float]()
        for name, values in self.ranges.items():
            if isinstance(values, LogUniform):
                trial.suggest_float(name, *values, log=True)
            else:
                trial.suggest_categorical(name, list(map(json.dumps, values)))

        def report_score(row: Row) -> None:
            if "eval_return" in row:
                scores.append(row["eval_return"])
                trial.report(max(scores), len(scores))
                if row["step"] < (self.options.steps or 0) and trial.should_prune():
                    raise optuna.TrialPruned  # Returning True would log a warning.

        agent = dataclasses.replace(self.agent, **self.decode_settings(trial))
        options = self.options.values()
        options["seed"] = derive_seed(self.options.seed, trial.number, 0)
        try:
            with self.env_descriptor.unpack() as env:
                train(agent, env, callback=report_score, **options)
        except (RunError, optuna.TrialPruned) as error:
            trial.set_user_attr("error", str(error) or "stopped")
            study.tell(trial, state=TrialState.PRUNED)
        else:
            study.tell(trial, statistics.fmean(scores[-3:]))
