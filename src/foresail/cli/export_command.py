"""`foresail export`."""

import dataclasses
from pathlib import Path

from foresail.cli.parsing import PolicyCall, parse
from foresail.exporting.export import export


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(PolicyCall):
    """Write a run's policy as one ONNX file, after checking it against the policy."""

    out: Path | None = None
    """The file to write; policy.onnx in the run directory by default."""
    sample: bool | None = None
    """Whether the file samples actions, from a noise input; by default as the run recorded."""
    probabilities: bool = False
    """Add the output action_probabilities, for discrete actions."""


def main(arguments: list[str]) -> None:
    call = parse(Call, "export", arguments)
    policy = call.load_policy()
    out = export(
        policy,
        call.out or call.run / "policy.onnx",
        sample=call.sample,
        probabilities=call.probabilities,
    )
    print(f"Wrote {out}, which acts as the policy does in ONNX Runtime.")
    if policy.action_repeat > 1:
        print(f"Take each of its actions for {policy.action_repeat} steps.")
