"""d3rlpy with its defaults, on a table of `foresail record`. Prints its return and CPU seconds."""

import time

import d3rlpy
import gymnasium
import numpy as np
import pyarrow.parquet
from stopwatch import CASE

UPDATE_COUNT = 50_000

table = pyarrow.parquet.read_table(CASE["log"])


def read_columns(prefix):
    names = [name for name in table.column_names if name.startswith(prefix)]
    return np.stack([table[name].to_numpy() for name in names], axis=1).astype(np.float32)


# An episode's last row holds only an observation. d3rlpy flags the row of the last action.
has_action = np.isfinite(read_columns("reward")[:, 0])
dataset = d3rlpy.dataset.MDPDataset(
    *(read_columns(name)[has_action] for name in ("observation", "action", "reward")),
    *(np.roll(read_columns(name)[:, 0], -1)[has_action] for name in ("terminated", "truncated")),
)
d3rlpy.seed(CASE["seed"])
algorithm = getattr(d3rlpy.algos, f"{CASE['agent']}Config")().create()
adapter, start = d3rlpy.logging.NoopAdapterFactory(), time.process_time()
algorithm.fit(dataset, UPDATE_COUNT, logger_adapter=adapter, show_progress=False)
seconds = time.process_time() - start
env = gymnasium.make(CASE["env"])
env.reset(seed=CASE["seed"])
print(d3rlpy.metrics.evaluate_qlearning_with_environment(algorithm, env, n_trials=20), seconds)
