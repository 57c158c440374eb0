"""A TOML file of agent settings and run options, under the same names as the flags."""

import os
from typing import Any

from foresail.agents import Agent
from foresail.core.errors import UsageError, make_unknown_name_error
from foresail.core.settings import read_toml, validate_value
from foresail.runs.options import RunOptions


def read_config(
    path: str | os.PathLike[str], agent: type[Agent]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords for `agent`, and those for `train`."""
    values = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    kinds = agent.get_field_types() | RunOptions.get_field_types()
    try:
        for key, value in values.items():
            if key not in kinds:
                raise make_unknown_name_error(f"{agent.name} option", key, kinds)
            validate_value(key, value, kinds[key])
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    options = {key: values.pop(key) for key in RunOptions.get_field_types() if key in values}
    return values, options
