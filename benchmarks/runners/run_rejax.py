"""Rejax's PPO: fifty rounds of acting and learning in each compiled call."""

import jax
from rejax import PPO
from stopwatch import CASE, Stopwatch

rollout_steps = CASE["num_envs"] * CASE["every"]
algorithm = PPO.create(
    env=CASE["env"].removeprefix("gymnax/"),
    num_envs=CASE["num_envs"],
    num_steps=CASE["every"],
    num_epochs=CASE["epochs"],
    num_minibatches=rollout_steps // CASE["batch"],
    agent_kwargs={"hidden_layer_sizes": CASE["hidden"], "activation": "tanh"},
)
train_iterations = jax.jit(
    lambda state: jax.lax.fori_loop(0, 50, lambda _, s: algorithm.train_iteration(s), state)
)
state, step, stopwatch = (
    train_iterations(algorithm.init_state(jax.random.PRNGKey(0))),
    0,
    Stopwatch(),
)
while not stopwatch.record(step):
    state, step = jax.block_until_ready(train_iterations(state)), step + 50 * rollout_steps
print(stopwatch.rate)
