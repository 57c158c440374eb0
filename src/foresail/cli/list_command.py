"""`foresail list`."""

from foresail.agents import AGENTS
from foresail.cli.parsing import parse
from foresail.envs.tasks import TASKS

_KINDS = {
    "Pendulum-v1": "any Gymnasium id",
    "my_package:MyEnv-v0": "an id that a module registers",
    "path/to/file.py:Name": "a class or factory in a file",
    "HalfCheetah-v5": "MuJoCo (extra: mujoco)",
    "FetchPush-v4": "Gymnasium-Robotics (extra: robotics)",
    "ALE/Pong-v5": "Atari (extra: atari)",
    "popgym-RepeatFirstEasy-v0": "POPGym (extra: popgym)",
    "playground/CartpoleBalance": "MuJoCo Playground, compiled too (extra: playground)",
    "gymnax/Breakout-MinAtar": "gymnax, compiled with the agent (extra: gymnax)",
    "envpool/HalfCheetah-v5": "EnvPool (extra: envpool)",
}


def print_listing() -> None:
    """Show the agents and the kinds of environment."""
    print("Agents")
    for name, agent in AGENTS.items():
        print(f"  {name:<11}{(agent.__doc__ or '').splitlines()[0]}")
    print("\nEnvironments")
    for name, meaning in (
        _KINDS | dict.fromkeys(TASKS, "built in, compiled with the agent")
    ).items():
        print(f"  {name:<30}{meaning}")


def main(arguments: list[str]) -> None:
    parse(print_listing, "list", arguments)
