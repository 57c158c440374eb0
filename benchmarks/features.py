"""Time training with each agent and at each size, beside the floor that its arithmetic sets.

    python benchmarks/features.py [AGENT...]

The floor is the time of a step's matrix products, at this machine's rate for large ones.
"""

import math
import sys
import time
import timeit

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from noise import Noise
from regression import make_batch

import foresail
from foresail.agents import AGENTS
from foresail.core.timestep import make_blank_timestep

GRU, SMALL = {"memory": "gru"}, (4,)
CASES = [
    *[(name, SMALL, None, {}) for name in AGENTS],
    *[(name, SMALL, count, {}) for name, count in [("ppo", 1), ("ppo", 256)]],
    ("sac", SMALL, 256, {"updates_per_step": 1}),
    *[(name, shape, None, {}) for shape in [(400,), (64, 64, 3)] for name in ("ppo", "sac", "dqn")],
    *[("ppo", SMALL, 16, GRU | {"rollout_length": 128, "chunk_length": n}) for n in (8, 128)],
    *[("sac", SMALL, None, GRU | {"window": n, "burn_in": 0}) for n in (16, 128)],
]


def count_flops(jaxpr):
    """Floating-point operations in the products. A branch is taken to run every other time."""
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            summed = [equation.invars[0].aval.shape[i] for i in params["dimension_numbers"][0][0]]
            total += 2 * equation.outvars[0].aval.size * math.prod(summed)
        inner = [count_flops(part) for part in jaxprs_in_params(params)]
        total += sum(inner) / max(len(inner), 1) * params.get("length", 1)
    return total


def count_agent_flops(agent, spec):
    """Return the operations of one call of `act`, and of one `update`."""
    key, plan = jax.random.key(0), agent.replay_plan(spec)
    state = jax.eval_shape(lambda: agent.init(key, spec))
    memory = np.zeros((spec.num_envs, agent.memory_width(state.policy, True)), "f4")
    act_arguments = (state.policy, memory, make_blank_timestep(spec, spec.num_envs), key)
    shape = (plan.window, plan.batch_size) if plan else (agent.rollout_length, spec.num_envs)
    batch = make_batch(spec, *shape, np.random.default_rng(0))
    if plan is None:
        outputs = jax.eval_shape(agent.act, *act_arguments)[1:]
        memory, extras = jax.tree.map(lambda x: np.zeros((shape[0], *x.shape), x.dtype), outputs)
        batch = batch._replace(memory=memory, extras=extras)
    jaxprs = (
        jax.make_jaxpr(agent.act)(*act_arguments).jaxpr,
        jax.make_jaxpr(agent.update)(state, batch, key).jaxpr,
    )
    return [count_flops(dce_jaxpr(x, [True] * len(x.outvars))[0]) for x in jaxprs]


def measure_case(name, shape, num_envs, settings):
    """Return the seconds to the first update with no cache, and seconds and operations a step."""
    samples, start = [], time.perf_counter()

    def record_sample(metrics):
        if metrics["updates"] > 1000 * (name in ("mve", "steve")):
            samples.append((metrics["step"], metrics["updates"], time.perf_counter()))
        return len(samples) > 2 and samples[-1][2] - samples[1][2] > 1

    uses_replay = AGENTS[name].uses_replay
    run = foresail.train(
        AGENTS[name](**settings, **({"warmup_steps": 256} if uses_replay else {})),
        lambda: Noise(shape, name in ("nstep-q", "dqn", "vpn")),
        30_000 if uses_replay else 400_000,
        num_envs=num_envs,
        eval_every=0,
        callback=record_sample,
    )
    steps, updates, seconds = np.subtract(samples[-1], samples[1])
    act_flops, update_flops = count_agent_flops(run.agent, run.run_config.spec)
    step_flops = act_flops / run.run_config.spec.num_envs + update_flops * updates / steps
    return samples[0][2] - start, seconds / steps, step_flops


def measure_peak_flops(size=1024):
    matrix, square = jax.numpy.ones((size, size)), jax.jit(lambda x: x @ x)
    return 2 * size**3 / min(timeit.repeat(lambda: square(matrix).block_until_ready(), number=1))


if __name__ == "__main__":
    peak = measure_peak_flops()
    print(f"Matrix products: {peak / 1e9:.0f} GFLOP/s")
    print(f"{'':<28}{'start s':>8}{'µs a step':>11}{'floor':>9}")
    for name, shape, num_envs, settings in CASES:
        if name in (sys.argv[1:] or AGENTS):
            start, seconds, step_flops = measure_case(name, shape, num_envs, settings)
            figures = f"{start:>8.1f}{seconds * 1e6:>11,.1f}{step_flops / peak * 1e6:>9,.1f}"
            print(
                f"{name:<10}{shape!s:<13}{num_envs or '':<5}{figures}  {settings or ''}", flush=True
            )
