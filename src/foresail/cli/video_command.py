"""`foresail video`."""

import dataclasses
from pathlib import Path

from foresail.cli.parsing import EpisodeCall, parse, wrap_api_call
from foresail.reporting.video import video


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(EpisodeCall):
    """Record a run's policy. No display is needed."""

    out: Path | None = None
    """An .mp4 or .gif file; policy.mp4 in the run directory by default."""
    episodes: int = 1
    """The number of episodes."""


def main(arguments: list[str]) -> None:
    call = parse(Call, "video", arguments)
    out = call.out or call.run / "policy.mp4"
    with wrap_api_call("video", arguments):
        video(call.load_policy(), out, call.env, episodes=call.episodes, seed=call.seed)
    print(f"Wrote {out}")
