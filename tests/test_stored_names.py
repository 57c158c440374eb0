"""The names of arrays in saved files."""

from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import save_file

from foresail import UsageError
from foresail.core.stored_names import stored_as
from foresail.runs.array_files import TreeFile, save_tree


class UserState(NamedTuple):
    reach: np.ndarray


@stored_as("members[] rest")
class Ensemble(NamedTuple):
    networks: tuple
    other: object


def test_declared_names_replace_field_names_and_ensembles_are_stacked(tmp_path):
    members = tuple(UserState(np.full(3, value)) for value in (1.0, 2.0))
    tree = Ensemble(members, {"key": [None, np.ones(1)]})
    save_tree(tmp_path / "file", {"agent": tree}, {})
    file = TreeFile.open(tmp_path / "file")
    shapes = {name: array.shape for name, array in file.arrays.items()}
    assert shapes == {"agent.members.reach": (2, 3), "agent.rest.key.1": (1,)}
    np.testing.assert_equal(file.read(tree, "agent"), tree)
    with pytest.raises(UsageError, match=r"shape \(2, 3\), not \(1, 3\)"):
        file.read(tree._replace(networks=members[:1]), "agent")


@pytest.mark.parametrize(
    "names",
    [
        {"agent.reach": "agent.reach", "agent.heads.0.weight": "agent.heads.0.weight"},
        {
            "agent.critic.heads.0.mlp.layers.0.weight": "agent.critic.heads.mlp.layers.0.weight",
            "agent.model.published.rewards.0.x": "agent.model.target_model.rewards.x",
            "best.randomness": "best.epsilon",
            "best.trunk.encoder.arrays.heads.0.x": "best.trunk.encoder.arrays.heads.0.x",
        },
    ],
    ids=["custom agent", "built-in agent with a custom encoder"],
)
def test_migration_from_format_2_renames_only_built_in_arrays(names, tmp_path):
    save_file({name: np.zeros(1) for name in names}, tmp_path / "file", {"notes": "{}"})
    assert TreeFile.open(tmp_path / "file").arrays.keys() == set(names.values())
