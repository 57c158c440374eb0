"""The manual's examples run, and its tables are true."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from test_fit import SHORTER_FIT
from tiny import UNIT

import foresail
from foresail.agents import AGENTS
from foresail.cli import main
from foresail.core.extras import PYTHON_314_EXTRAS
from foresail.core.sb3_names import SB3_COUNTERPARTS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_code_blocks(page):
    return re.findall(r"```(python|sh|toml|csv)\n(.*?)```", page.read_text(), re.DOTALL)


def reduce_step_counts(code):
    """The same calls with fewer steps. A resume still gets more than its run had."""
    code = re.sub(r"(resume .*--steps) \S+", r"\1=300", code)
    code = re.sub(
        r"--episodes \d+", "--episodes 2", re.sub(r"--steps [1-9]\S*", "--steps 200", code)
    )
    code = code.replace("--control-period 0.02", "--control-period 0.001")
    code = code.replace("STEVE()", "STEVE(model_pretraining=10, updates_per_step=1)")
    code = code.replace('"eval_every": 4000', '"eval_every": 4000, "eval_episodes": 1')
    code = re.sub(r"--offline-updates \S+", "--offline-updates 32", code)
    code = re.sub(r"(resume\(.*steps)=[\d_]+", r"\1=120", code)
    return re.sub(r"(?<!_)steps=\d[\d_]{3,}", "steps=80", code)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if list_code_blocks(page)], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module, name, value in SHORTER_FIT:
        monkeypatch.setattr(module, name, value)
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    namespace = {"__name__": "__main__"}
    for language, code in list_code_blocks(page):
        if named := re.match(r"# file: (\S+)", code):
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(reduce_step_counts(code), namespace)
        elif language == "sh":
            for line in re.findall(r"^foresail (.*)", reduce_step_counts(code), re.MULTILINE):
                assert main(shlex.split(line, comments=True)) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_have_targets(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_every_option_is_listed():
    listed = set(
        re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/options.md").read_text(), re.MULTILINE)
    )
    assert listed == {
        name for kind in (foresail.RunOptions, *AGENTS.values()) for name in kind.get_field_types()
    }


def test_each_stable_baselines3_name_gives_the_counterpart_in_the_manual():
    section = (ROOT / "docs/from-sb3.md").read_text().split("## ")[2]
    rows = re.findall(r"^\| (`.*?`) \| (.*) \|$", section, re.MULTILINE)
    documented = {name: text for names, text in rows for name in re.findall(r"\w+", names)}
    assert documented == SB3_COUNTERPARTS
    for name, text in documented.items():
        for use in (lambda x: foresail.PPO(**{x: 1}), lambda x: getattr(foresail, x)):
            with pytest.raises((foresail.UsageError, AttributeError), match=re.escape(text)):
                use(name)
    with pytest.raises(AttributeError, match=r"foresail\.train"):
        foresail.SAC().learn(1000)
    assert main(["train", "ppo", "CartPole-v1", "--ent-coef", "0.1"]) == 2


def test_the_readme_and_the_package_agree_on_which_extras_need_python_314():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    limited = {
        extra
        for extra, requirements in project["optional-dependencies"].items()
        if any("python_version < '3.15'" in requirement for requirement in requirements)
    }
    sentence = re.search(
        r"The extras ([^.]*) need\sPython\s3\.14", (ROOT / "README.md").read_text()
    )
    assert set(re.findall(r"`(\w+)`", sentence[1])) == limited == PYTHON_314_EXTRAS.keys()


def read_support_table():
    section = (ROOT / "docs/agents.md").read_text().split("## ")[1]
    (_, *columns), _, *rows = (
        re.findall(r"[\w-]+", x) for x in section.splitlines() if x[:1] == "|"
    )
    return {agent: dict(zip(columns, cells, strict=True)) for agent, *cells in rows}


CHOICE = spaces.MultiDiscrete([2, 3])
ACTIONS = {
    "continuous": {"push": UNIT},
    "discrete": {"pick": CHOICE},
    "mask": {"pick": CHOICE},
    "mixed": {"push": UNIT, "pick": CHOICE},
    "unbounded": {"force": spaces.Box(-np.inf, np.inf, (1,))},
}
OBSERVATIONS = {
    "nested": {
        "parts": spaces.Tuple([spaces.Discrete(3), spaces.Dict({"flags": spaces.MultiBinary(2)})])
    },
    "image": {"camera": spaces.Box(0, 255, (20, 20, 1), np.uint8)},
}
SETTINGS = {
    "memory": {"memory": "gru"},
    "hindsight": {"hindsight": True},
    "critic_only": {"critic_only": ["achieved_goal"]},
    "expansion": {"expansion": "rollouts", "horizon": 2, "model_hidden": [4]},
    "n_step": {"n_step": 2},
}


class FeatureEnv(gymnasium.Env):
    def __init__(self, features):
        def parts(table):
            return {key: part for x in features for key, part in table.get(x, {}).items()}

        goals = {"achieved_goal": UNIT, "desired_goal": UNIT}
        self.observation_space = spaces.Dict(goals | parts(OBSERVATIONS), seed=0)
        self.action_space = spaces.Dict(parts(ACTIONS))
        self.info = {"action_mask": [0, 1, 1, 0, 1]} if "mask" in features else {}

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), self.info

    def step(self, action):
        assert self.action_space.contains(action)
        assert not self.info or (action["pick"][0] == 1 and action["pick"][1] != 1)
        observation = self.observation_space.sample()
        reward = self.compute_reward(observation["achieved_goal"], observation["desired_goal"], {})
        return observation, reward, False, False, self.info

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(axis=-1)


def train_with(name, features):
    settings = {key: value for x in features for key, value in SETTINGS.get(x, {}).items()}
    if "expansion" in features and name != "dqn" and "discrete" not in features:
        settings["model_pretraining"] = 1
    agent = AGENTS[name](hidden=[4], memory_size=4, rollout_length=8, optimizer="adam", **settings)
    return foresail.train(agent, FeatureEnv(features), 40, max_episode_steps=5, eval_every=0)


@pytest.mark.parametrize(("name", "cells"), read_support_table().items(), ids=read_support_table())
@pytest.mark.extended(always=["sac"])
def test_each_cell_trains_or_is_rejected(name, cells):
    works = [feature for feature, cell in cells.items() if cell == "yes"]
    for feature in cells.keys() - works:
        with pytest.raises(foresail.UsageError, match=r"Use |Unknown .* option|use ppo"):
            train_with(name, [feature] if feature in ACTIONS else [works[0], feature])
    # Compiling is slow, so one run covers all the cells that can go together.
    groups = [works]
    if name == "steve":
        groups = [
            ["discrete", "mask", "memory"],
            [x for x in works if x not in ("discrete", "mask")],
            [x for x in works if x not in ("discrete", "mask", "memory")],
        ]
    elif "expansion" in works and "image" in works:
        groups = [[x for x in works if x != "expansion"]]
        groups += [[x for x in works if x != "image"]] * (name in ("dqn", "td3"))
    for features in groups:
        assert train_with(name, features).metrics[-1]["updates"] > 0


def test_the_table_has_every_agent():
    assert read_support_table().keys() == AGENTS.keys()
