"""`foresail tune`."""

import dataclasses
import re
import shlex
import statistics
import sys
from pathlib import Path

from foresail.cli.agent_call import AgentCall, make_directory_name, parse_agent_call
from foresail.cli.parsing import wrap_api_call
from foresail.reporting.statistics import describe_scores
from foresail.runs.settings_file import read_config
from foresail.tuning.tune import tune


@dataclasses.dataclass(frozen=True)
class Call(AgentCall):
    out: Path | None = None
    """The directory of the search, which continues if it exists; under runs/ by default."""
    trials: int = 20
    """The total number of settings to try. An option that is given is not searched."""
    seeds: int = 3
    """Fresh seeds on which to confirm the winner."""


def main(arguments: list[str]) -> None:
    parsed = parse_agent_call(Call, "tune", arguments)
    call, agent = parsed.call, parsed.agent
    out = call.out or Path("runs", f"tune-{make_directory_name(parsed)}")
    fixed = [x[1].replace("-", "_") for text in arguments if (x := re.match(r"--([\w-]+)", text))]
    fixed += read_config(call.config, type(agent))[0] if call.config else []
    with wrap_api_call("tune", arguments):
        print(f"Tuning {agent.name} on {call.env} in {out}", file=sys.stderr)
        keywords: dict = {
            "trials": call.trials,
            "seeds": call.seeds,
            "fixed": fixed,
            "progress": True,
        }
        tuned = tune(agent, call.env, out=out, **keywords, **parsed.run.values())
    print(f"Final evaluations on {call.seeds} fresh seeds:")
    print(f"  the winner: {describe_scores(tuned.returns)}")
    print(f"  the start:  {describe_scores(tuned.baseline_returns)}")
    if statistics.mean(tuned.returns) <= statistics.mean(tuned.baseline_returns):
        print("The winner did no better than the settings that the search started from.")
    train_command = ["foresail", "train", agent.name, call.env, "--config", str(tuned.config)]
    report_command = ["foresail", "report", *dict.fromkeys(map(str, tuned.runs))]
    print("Next:", shlex.join(train_command), shlex.join(report_command), sep="\n  ")
