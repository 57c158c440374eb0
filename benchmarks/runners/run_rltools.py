"""RLtools' SAC, compiled from C++ and linked to OpenBLAS, on a Gymnasium environment."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its fastest, for networks this small.

import gymnasium
from rltools import SAC
from stopwatch import CASE, measure_call_rate


def make_env():
    return gymnasium.wrappers.RescaleAction(gymnasium.make(CASE["env"]), -1, 1)


sizes = dict.fromkeys(["ACTOR_BATCH_SIZE", "CRITIC_BATCH_SIZE"], CASE["batch"])
sizes |= dict.fromkeys(["ACTOR_HIDDEN_DIM", "CRITIC_HIDDEN_DIM"], CASE["hidden"][0])
sac = SAC(
    make_env, enable_evaluation=False, STEP_LIMIT=10**6, N_WARMUP_STEPS=CASE["warmup"], **sizes
)
print(measure_call_rate(sac.State(0).step))
