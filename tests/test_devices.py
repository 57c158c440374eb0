"""Two simulated devices. JAX fixes their number when it starts, so a new process is needed."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from tiny import Walk

import foresail
from foresail.backend.sharding import shard_arrays, use_all_devices


@pytest.mark.extended
def test_two_devices_learn_the_same_weights_as_one():
    variables = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, __file__], env=os.environ | variables, check=True)


def assert_same_state_on_one_and_two_devices(agent):
    def train_state():
        return jax.tree.leaves(foresail.train(agent, Walk(), 80, num_envs=4, eval_every=0).state)

    sharded, get_devices = train_state(), jax.local_devices
    jax.local_devices = lambda: get_devices()[:1]
    single = train_state()
    jax.local_devices = get_devices
    assert {len(x.devices()) for x in sharded} == {2} and {len(x.devices()) for x in single} == {1}
    for actual, expected in zip(sharded, single, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


if __name__ == "__main__":
    with use_all_devices(True):
        batch = jax.jit(lambda x: shard_arrays(x, axis=1))(np.zeros((3, 4)))
    assert [shard.data.shape for shard in batch.addressable_shards] == [(3, 2)] * 2
    assert_same_state_on_one_and_two_devices(
        foresail.PPO(hidden=(8,), rollout_length=8, epochs=2, batch_size=16)
    )
    assert_same_state_on_one_and_two_devices(
        foresail.DDPG(hidden=(8,), batch_size=8, warmup_steps=60)
    )
