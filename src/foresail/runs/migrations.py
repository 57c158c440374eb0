"""Upgrades of released run formats, one step at a time. No other module knows an old layout.

`run.json` and each safetensors file state their own format, because a resumed run can hold files
of several.
"""

import collections
import re
from collections.abc import Callable
from typing import Any

import numpy as np

FORMAT = 3

type Json = dict[str, Any]
type Arrays = dict[str, np.ndarray]


def migrate_config(config: Json) -> None:
    """Upgrade the contents of `run.json` in place."""
    for version in range(config["format"], FORMAT):
        _CONFIG_STEPS[version](config)
    config["format"] = FORMAT


def migrate_arrays(arrays: Arrays, notes: Json, version: int | None) -> None:
    """Upgrade a safetensors file in place. Formats 1 and 2 state no version, and are alike."""
    for step in range(version or 2, FORMAT):
        _ARRAY_STEPS[step](arrays, notes)


def _migrate_config_1_to_2(config: Json) -> None:
    if "policy_delay" in config["settings"]:
        config["settings"].setdefault("averaging", 0.0)


def _migrate_config_2_to_3(config: Json) -> None:
    spaces, options, settings = config["spaces"], config["options"], config["settings"]
    if "memory_shortcut" in settings:
        settings["goal_features"] = True
    if "ascend_first_critic" in settings:
        settings |= {"normalize_rewards": True, "novelty_bonus": 0.0}
    if "clip_range" in settings:
        settings |= {"normalization_span": 1.0, "target_kl": None, "warmup_steps": 0}
    if "memory_shortcut" in settings and settings.keys() & {"stochastic", "final_epsilon"}:
        settings["random_start"] = True
    if "prioritization" in settings and "double" in settings:
        settings |= {"expansion": "none", "horizon": 3, "models": 2, "model_hidden": [128, 128]}
        settings |= {"model_activation": "silu", "model_learning_rate": 1e-3}
        settings |= {"model_weight_decay": 0.0, "model_period": 2}
    if "memory_shortcut" in settings and settings.keys() & {"stochastic", "initial_deviation"}:
        settings["smoothing"] = 0.0
    if "hindsight_focus" in settings:
        settings["imitation"] = 0.0
    for leaf in spaces["observations"] + spaces["actions"]:
        shape, axes = leaf["shape"], ""
        if leaf["kind"] == "image":
            axes = "HW" if len(shape) == 2 else "CHW" if shape[0] < shape[2] else "HWC"
        is_dynamics = f"{leaf['name']}/".startswith("dynamics/")
        leaf |= {"axes": axes, "is_standardized": False, "is_dynamics": is_dynamics}
    spaces |= {"mask_leaves": [], "single_instance": False, "workers": options["workers"]}
    options |= {"ignore_keys": [], "image_layout": "auto"}
    spaces |= {"cost_limit": None, "start": "random", "dataset_size": 0, "privileged_keys": []}
    options |= {
        "env_processes": None,
        "control_period": None,
        "data": [],
        "offline_updates": 0,
    } | dict.fromkeys(
        ("columns", "controller", "init_from", "cost_limit", "eval_env", "eval_env_kwargs")
    )
    config["setting_changes"] = []
    spaces["action_repeat"] = options["action_repeat"] = 1
    is_default = options["eval_every"] == max(spaces["steps"] // 10, 1)
    config["defaulted_options"] = ["eval_every"] * is_default
    source, _, name = (config["env"] or "").rpartition(":")
    file = source if source.endswith(".py") else f"{source.rpartition('.')[2]}.py"
    identity = {"name": name, "file": file if source and name.isidentifier() else ""}
    config |= {"env_identity": identity if name else None, "env_module": None}


def _migrate_arrays_2_to_3(arrays: Arrays, notes: Json) -> None:
    for name in list(arrays):
        if match := re.fullmatch(r"(.*\.normalizer)\.moments\.(.*)\.total", name):
            _add_input_statistics(arrays, *match.groups())
    # A user's own agent keeps its names, whatever they are.
    if any(re.search(r"\.(heads\.0\.mlp\.layers\.0|by_option\.dense)\.weight$", x) for x in arrays):
        _rename_agent_arrays(arrays)
        _stack_ensembles(arrays)
    if lagged := [name for name in arrays if name.startswith("driver.policy.")]:
        # The workers' policy was a list of arrays. The learner's is one round newer.
        for name in lagged:
            del arrays[name]
        names = [name for name in arrays if f"{name}.".startswith("agent.policy.")]
        arrays |= {name.replace("agent", "driver", 1): arrays[name] for name in names}
    if "episodes" in arrays:
        arrays["episodes"] = np.pad(arrays["episodes"], [(0, 1), (0, 0)])
    notes |= {"reports_success": False, "samples": False}


def _rename_agent_arrays(arrays: Arrays) -> None:
    replacements = {
        r"^(agent\.policy|policy|best)\.randomness$": r"\1.epsilon",
        r"^agent\.model\.published\.": "agent.model.target_model.",
        r"^agent\.reach$": "agent.cumulative_discount",
        r"^agent\.extra$": "agent.target_memory",
        r"^agent\.extra\.": "agent.random_replay.",
    }
    for pattern, replacement in replacements.items():
        for name in [name for name in arrays if re.search(pattern, name)]:
            arrays[re.sub(pattern, replacement, name)] = arrays.pop(name)


def _stack_ensembles(arrays: Arrays) -> None:
    """Replace `heads.0.x`, `heads.1.x` and so on with `heads.x`, except in a user's pytrees."""
    pattern = r"((?:agent|policy|best)\..*\.(?:heads|dynamics|terminations|rewards))\.(\d+)(\..*)"
    ensembles: dict[str, dict[int, np.ndarray]] = collections.defaultdict(dict)
    for name in list(arrays):
        is_user_defined = re.search(r"\.(encoder\.arrays|normalizer|observation)\.", name)
        if (match := re.fullmatch(pattern, name)) and not is_user_defined:
            ensembles[match[1] + match[3]][int(match[2])] = arrays.pop(name)
    for name, members in ensembles.items():
        arrays[name] = np.stack([members[index] for index in range(len(members))])


def _add_input_statistics(arrays: Arrays, prefix: str, key: str) -> None:
    """The range is unknown, so it is unbounded. The earlier values go into the central bin."""
    total, mean, variance = (
        arrays[f"{prefix}.moments.{key}.{field}"] for field in ("total", "mean", "variance")
    )
    arrays[f"{prefix}.ranges.{key}"] = np.outer([-1e15, 1e15], np.ones_like(mean))
    bins = arrays[f"{prefix}.bins.{key}"] = np.zeros((3, 11, len(mean)), np.float32)
    bins[:, 5] = np.broadcast_arrays(total, mean, variance)
    # Above a mean of 1,000 the scale has a lower floor now, so the variance makes up for it.
    lost_floor = 1e-5 * abs(mean) - np.maximum(1e-2, 1e-7 * abs(mean))
    widened = (np.sqrt(variance) + lost_floor) ** 2
    arrays[f"{prefix}.moments.{key}.variance"] = np.where(lost_floor > 0, widened, variance)


_CONFIG_STEPS: dict[int, Callable[[Json], None]] = {
    1: _migrate_config_1_to_2,
    2: _migrate_config_2_to_3,
}
_ARRAY_STEPS: dict[int, Callable[[Arrays, Json], None]] = {2: _migrate_arrays_2_to_3}
