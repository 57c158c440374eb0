"""`run.json`: what a run is, with every default resolved."""

import dataclasses
import functools
import importlib.metadata
import json
from pathlib import Path
from typing import Any, Self

import optax

from foresail.agents import AGENTS, Agent
from foresail.agents.components.optimizer import SCHEDULED_SETTINGS
from foresail.core.errors import UsageError, escape_control_characters, make_unknown_name_error
from foresail.core.settings import Settings, validate_value
from foresail.core.spaces import Spec
from foresail.envs.identity import EnvIdentity
from foresail.envs.randomization.config import Randomization
from foresail.runs.files import write_text_atomically
from foresail.runs.layout import CONFIG, read_json
from foresail.runs.migrations import FORMAT, Json
from foresail.runs.options import OBJECT_OPTIONS, RunOptions

_PACKAGES = ("foresail", "jax", "equinox", "optax", "gymnasium", "numpy")
_PLACEHOLDER_KEY = "python_object"
CUSTOM_PARTS = ("agent", "encoder", "optimizer")


class MissingSchedule:
    """Stands for a schedule that was not passed again. Only training needs the real one."""

    def __call__(self, count: object) -> float:
        return 0.0


MISSING_OPTIMIZER = optax.identity()


@dataclasses.dataclass(frozen=True)
class RunConfig:
    agent: Agent
    options: RunOptions
    spec: Spec
    env: str | None
    """The environment's name; `None` if it was given as an object."""
    preprocessing: dict[str, object]
    env_identity: EnvIdentity | None = None
    """Where the environment is defined, if it is a class or a factory."""
    env_module: str | None = None
    """The module that registers the environment's id, if foresail does not import it itself."""
    defaulted_options: tuple[str, ...] = ()
    """The options that were not given, and that follow a new total of steps."""
    setting_changes: tuple[Json, ...] = ()
    """For each resume that changed settings: its `step`, and each one's old and new value."""

    def __getstate__(self) -> dict[str, object]:
        """An environment, a controller or an earlier run stays in its own process."""
        names = {name: serialize_value(getattr(self.options, name)) for name in OBJECT_OPTIONS}
        return vars(self) | {"options": dataclasses.replace(self.options, **names)}

    def require_training_parts(self) -> None:
        for name, value in self.agent.values().items():
            if value is MISSING_OPTIMIZER or isinstance(value, MissingSchedule):
                raise UsageError(
                    f"This run's {name} was a Python object, which training needs. Pass it again "
                    f"from Python, as in foresail.resume(path, {name}=...)."
                )

    @property
    def has_world_model(self) -> bool:
        return self.agent.has_world_model

    @property
    def randomization(self) -> Randomization | None:
        """The run's own, which is not validated again."""
        if (config := self.options.randomization) is None:
            return None
        parameters = (dataclasses.replace(x, is_recorded=True) for x in config.parameters)
        return Randomization(tuple(parameters), config.adaptation)

    @property
    def has_custom_parts(self) -> bool:
        """Whether the agent, or one of its settings, is a user's Python object."""
        data = self.to_json()
        return _PLACEHOLDER_KEY in json.dumps([data["agent"], data["settings"]])

    def to_json(self) -> Json:
        is_built_in = AGENTS.get(self.agent.name) is type(self.agent)
        settings = {
            name: _serialize(value) if isinstance(value, optax.GradientTransformation) else value
            for name, value in self.agent.values().items()
        }
        data = {
            "format": FORMAT,
            "agent": self.agent.name if is_built_in else _serialize(self.agent),
            "env": self.env,
            "env_identity": self.env_identity and self.env_identity._asdict(),
            "env_module": self.env_module,
            "settings": settings,
            "options": self.options.values(),
            "defaulted_options": self.defaulted_options,
            "setting_changes": self.setting_changes,
            "spaces": self.spec.to_json(),
            "preprocessing": self.preprocessing,
            "versions": _get_versions(),
        }
        return serialize_value(data)

    def write(self, directory: Path) -> None:
        text = json.dumps(self.to_json(), indent=1)
        write_text_atomically(directory / CONFIG, f"{text}\n")

    @classmethod
    def read(cls, directory: Path, **custom: object) -> Self:
        """Read `run.json`. `custom` has the parts that were Python objects, as in `open_run`."""
        for name in sorted(custom.keys() - {*CUSTOM_PARTS, *SCHEDULED_SETTINGS}):
            raise make_unknown_name_error("custom part", name, CUSTOM_PARTS)
        data = read_json(directory)
        try:
            spec, identity = Spec.from_json(data["spaces"]), data["env_identity"]
            agent = _read_agent(data, custom)
            for name in ("randomize", "columns"):
                if not isinstance(data["options"].get(name), dict | None):
                    raise TypeError(f"{name} is not a table")
            env, module = (
                data[key] and escape_control_characters(str(data[key]))
                for key in ("env", "env_module")
            )
            return cls(
                agent,
                _read_settings(RunOptions, data["options"]),
                spec,
                env,
                dict(data["preprocessing"]),
                identity and EnvIdentity(str(identity["name"]), str(identity["file"])),
                module,
                validate_value("defaulted_options", data["defaulted_options"], tuple[str, ...]),
                validate_value("setting_changes", data["setting_changes"], tuple[dict, ...]),
            )
        except UsageError as error:
            raise UsageError(f"{directory / CONFIG}: {error}") from None
        except KeyError as error:
            raise UsageError(f"{directory / CONFIG} is corrupt: it lacks {error}.") from None
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise UsageError(f"{directory / CONFIG} is corrupt: {error!r}") from None


@functools.cache
def _get_versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in _PACKAGES}


def _read_settings[T: Settings](settings_class: type[T], values: Json) -> T:
    return settings_class(**values | {x: values[x] for x in settings_class.get_field_types()})


def _read_agent(data: Json, custom: dict[str, Any]) -> Agent:
    given = custom.get("agent")
    parts = given.values() if isinstance(given, Agent) else {}
    parts |= {name: part for name, part in custom.items() if part is not None}
    stand_ins = {"optimizer": MISSING_OPTIMIZER} | dict.fromkeys(
        SCHEDULED_SETTINGS, MissingSchedule()
    )
    for name, value in ({"agent": data["agent"]} | data["settings"]).items():
        if is_placeholder(value) and name in stand_ins and name not in parts:
            parts[name] = stand_ins[name]
        if is_placeholder(value) and parts.get(name) is None:
            raise UsageError(
                f"this run has a custom {name} ({value[_PLACEHOLDER_KEY]!r}). Open it from Python "
                f"and pass that again, as in foresail.load(path, {name}=...)."
            )
    agent_class = given if isinstance(given, type) else type(given)
    if not is_placeholder(data["agent"]):
        if given is not None and not issubclass(agent_class, AGENTS[data["agent"]]):
            raise UsageError(f"this run's agent is {data['agent']}, and agent= cannot change it.")
        agent_class = AGENTS[data["agent"]]
    values = {k: parts[k] if is_placeholder(x) else x for k, x in data["settings"].items()}
    agent: Agent = _read_settings(agent_class, values)
    defaults = {field.name: field.default for field in dataclasses.fields(agent_class)}
    for name, value in parts.items():
        recorded = getattr(agent, name, value)
        if not any(value is x or value == x for x in (recorded, defaults.get(name))):
            raise UsageError(
                f"this run has {name}={recorded!r}, not {value!r}. To change a setting, pass it "
                "to resume as a keyword."
            )
    return agent


def _serialize(value: object) -> object:
    """Return an array as a list, and a placeholder for any other value that JSON cannot hold."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return {_PLACEHOLDER_KEY: type(value).__qualname__}


def serialize_value(value: object) -> Any:
    """Return `value` as `run.json` holds it."""
    return json.loads(json.dumps(value, default=_serialize))


def is_placeholder(value: object) -> bool:
    return isinstance(value, dict) and _PLACEHOLDER_KEY in value
