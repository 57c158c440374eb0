"""Compare every agent with a recorded baseline, from fixed weights, batches and keys.

    python benchmarks/regression.py [CASE...]            # Exits with status 1 on a difference.
    python benchmarks/regression.py --record [CASE...]   # After a deliberate change.

The case `settings` holds the resolved settings on several tasks. Each other case holds the actions
before and after training, the losses and gradient norms of each update, and the critic's values.
Only the agent protocol is used, so the baseline does not depend on the layout of a state.
"""

import dataclasses
import json
import sys
from pathlib import Path

import jax
import numpy as np
from gymnasium import spaces

from foresail import Spec, UsageError
from foresail.agents import AGENTS
from foresail.core.timestep import Batch, make_blank_timestep
from foresail.models.network import get_deployed_policy

BASELINE_DIRECTORY = Path(__file__).parent / "baselines"
UPDATE_COUNT, TOLERANCE = 7, 1e-4

VECTOR, BOX, DISCRETE = spaces.Box(-9, 9, (3,)), spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
GOALS = spaces.Dict(observation=VECTOR, achieved_goal=BOX, desired_goal=BOX)
IMAGE = spaces.Box(0, 1, (6, 6, 3))
Q_AGENTS = ("nstep-q", "dqn", "vpn")

TASKS = {
    "vector": (VECTOR, {"steps": 100_000, "episode_limit": 200}),
    "short": (spaces.Discrete(5), {"steps": 20_000, "episode_limit": 50}),
    "wide": (spaces.Box(-9, 9, (300,)), {"steps": 3 * 10**6, "compiled": True}),
    "image": (spaces.Box(0, 255, (64, 64, 3), np.uint8), {"steps": 10**6, "episode_limit": 1000}),
    "goals": (GOALS, {"steps": 200_000, "episode_limit": 50}),
}
VARIANTS = [
    {},
    {"preset": "paper"},
    {"memory": "gru"},
    {"hindsight": True},
    {"hindsight": True, "memory": "lstm"},
    {"expansion": "steve"},
]

# Small networks, and delays short enough that UPDATE_COUNT updates pass all of them.
SMALL = {
    "hidden": (5, 4),
    "memory_size": 3,
    "model_hidden": (5,),
    "outcome_hidden": (4,),
    "latent_size": 4,
    "batch_size": 8,
    "rollout_length": 10,
    "warmup_steps": 30,
    "model_pretraining": 2,
    "exploration_steps": 100,
    "random_replay": 30,
    "random_batch_size": 3,
    "convolutions": ((2, 3, 2),),
    "log_tensor_norms": True,
}
PAPER = {"preset": "paper"}
CASES = {name: (name, VECTOR, {}) for name in AGENTS}
CASES |= {f"{name}-paper": (name, VECTOR, PAPER) for name in AGENTS}
CASES |= {
    "rdpg": ("rdpg", GOALS, {}),
    "rdpg-paper": ("rdpg", GOALS, PAPER | {"window": 4}),
    "mve-paper": ("mve", VECTOR, PAPER | {"target_period": 2, "horizon": 2}),
    "steve-paper": ("steve", VECTOR, PAPER | {"target_period": 2, "horizon": 2}),
    "dqn-paper": ("dqn", IMAGE, PAPER | {"target_steps": 40}),
    "nstep-q-paper": ("nstep-q", IMAGE, PAPER | {"target_steps": 40}),
    "vpn-paper": ("vpn", IMAGE, PAPER | {"target_steps": 40, "depth": 3, "training_depth": 2}),
    "ppo-lstm": ("ppo", GOALS, {"memory": "lstm", "chunk_length": 5, "critic_only": "observation"}),
    "sac-deterministic": ("sac", VECTOR, {"stochastic": False, "gradient_clip": 0.01}),
    "td3-stochastic": ("td3", VECTOR, {"stochastic": True, "expansion": "covariance"}),
    "dqn-gru": ("dqn", VECTOR, {"memory": "gru", "window": 3, "burn_in": 2, "prioritization": 0.5}),
    "nstep-q-gru": ("nstep-q", VECTOR, {"memory": "gru", "final_epsilon": (0.1, 0.9)}),
}


def get_action_space(agent_name, is_paper=False):
    is_discrete = agent_name in Q_AGENTS or (agent_name in ("ppo", "reinforce") and is_paper)
    return DISCRETE if is_discrete else BOX


def resolve_settings():
    """Return each agent's settings on the first task, then the differences in each other case."""
    results = {}
    for name, agent_class in AGENTS.items():
        reference = {}
        for task, (observation_space, facts) in TASKS.items():
            for variant in VARIANTS:
                spec = Spec.of(observation_space, get_action_space(name), **facts)
                try:
                    agent = agent_class(**variant)
                    spec = dataclasses.replace(spec, num_envs=agent.default_num_envs(spec))
                    values = agent.resolve(spec).values() | {"num_envs": spec.num_envs}
                except UsageError:
                    continue
                changed = {k: v for k, v in values.items() if reference.get(k, ...) != v}
                results[" ".join([name, task, *(f"{k}={v}" for k, v in variant.items())])] = changed
                reference = reference or values
    return json.loads(json.dumps(results))


def make_batch(spec, length, width, generator):
    """Return random transitions in which some episodes terminate and some are truncated."""
    shape = (length + 1, width)
    blank = jax.tree.map(lambda x: np.stack([x] * shape[0]), make_blank_timestep(spec, width))
    ending = generator.integers(12, size=shape)
    ending[0] = 2
    is_last = ending < 2
    timestep = blank._replace(
        observation={
            name: (4 * generator.random(x.shape)).astype(x.dtype)
            for name, x in sorted(blank.observation.items())
        },
        action_mask=generator.random(blank.action_mask.shape) < 0.8,
        reward=generator.uniform(-3, 1, shape).astype("f4"),
        duration=generator.integers(1, 3, shape).astype("f4"),
        first=np.concatenate([np.ones_like(is_last[:1]), is_last[:-1]]),
        terminated=ending == 0,
        truncated=ending == 1,
    )
    action = generator.uniform(-1, 1, (length, width, spec.actions.size)).astype("f4")
    action = np.round(action + 1) if spec.actions.choices else action
    valid, memory = ~is_last[:-1], np.zeros((length, width, 0), "f4")
    lengths = np.full(width, length, "i4")
    return Batch(timestep, action, valid, np.float32(valid), lengths, memory, {}, 0, 0)


def run_case(name, observation_space, settings):
    """Return the case's results, as lists of numbers by name."""
    action_space = get_action_space(name, "preset" in settings)
    spec = Spec.of(observation_space, action_space, steps=200, num_envs=2, episode_limit=50)
    small = {k: v for k, v in SMALL.items() if k in AGENTS[name].get_field_types()}
    if not AGENTS[name].uses_replay:
        small.pop("warmup_steps", None)  # In ppo, they are a controller's steps.
    agent = AGENTS[name](**small | settings).resolve(spec)
    generator, plan, results = np.random.default_rng(0), agent.replay_plan(spec), {}
    keys = iter(jax.random.split(jax.random.key(0, impl="philox4x32"), 99))
    state = jax.jit(lambda key: agent.init(key, spec))(next(keys))
    observe, update = jax.jit(agent.observe), jax.jit(agent.update)

    @jax.jit
    def collect(policy, timesteps, key):
        policy = get_deployed_policy(policy) if key is None else policy

        def step(memory, inputs):
            memory *= ~inputs[0].first[:, None]
            action, next_memory, extras = agent.act(policy, memory, *inputs)
            return next_memory, (action, memory, extras)

        timesteps = jax.tree.map(lambda x: x[:-1], timesteps)
        step_keys = None if key is None else jax.random.split(key, len(timesteps.first))
        memory = np.zeros((spec.num_envs, agent.memory_width(policy, key is not None)), "f4")
        return jax.lax.scan(step, memory, (timesteps, step_keys))[1]

    def record(name, values):
        results.setdefault(name, []).extend(float(f"{x:.6g}") for x in np.ravel(values))

    for index in range(UPDATE_COUNT):
        clock = {"step": np.int32(20 * (index + 1)), "progress": np.float32(index / 10)}
        batch = make_batch(spec, agent.rollout_length, spec.num_envs, generator)._replace(**clock)
        action, memory, extras = collect(state.policy, batch.timestep, next(keys))
        batch, metrics = batch._replace(action=action, memory=memory, extras=extras), {}
        if index in (0, UPDATE_COUNT - 1):
            record("sampled_action", action)
            record("greedy_action", collect(state.policy, batch.timestep, None)[0][:4])
        if plan is not None:
            state, metrics = observe(state, batch)
            batch = make_batch(spec, plan.window, plan.batch_size, generator)._replace(**clock)
        state, update_metrics = update(state, batch, next(keys))
        metrics |= update_metrics
        for metric in sorted(metrics):
            if "/" not in metric:
                record(metric, metrics[metric])
    # Sorted, since a tensor's name is its path in the network.
    norms = np.float32([value for metric, value in metrics.items() if "/" in metric])
    record("tensor_gradient_norms", np.sort(norms))
    if name != "reinforce":
        observation = {k: x[0] for k, x in batch.timestep.observation.items()}
        record("critic_value", jax.jit(agent.value)(state, observation, batch.action[0]))
    return results


def measure_error(actual, expected):
    """Return the largest difference as a fraction of the largest expected magnitude."""
    if actual is None or expected is None or not np.array_equal(*map(np.isnan, (actual, expected))):
        return np.inf
    actual, expected = np.nan_to_num(actual), np.nan_to_num(expected)
    return np.abs(actual - expected).max(initial=0) / np.abs(expected).max(initial=1e-4)


def read_baseline(name):
    path = BASELINE_DIRECTORY / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def write_baseline(name, cases):
    lines = (f"{json.dumps(case)}: {json.dumps(x, sort_keys=True)}" for case, x in cases.items())
    BASELINE_DIRECTORY.mkdir(exist_ok=True)
    (BASELINE_DIRECTORY / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(arguments):
    jax.config.update("jax_disable_most_optimizations", True)
    is_recording, failure_count = "--record" in arguments, 0
    for case in [x for x in arguments if x != "--record"] or ["settings", *CASES]:
        if case == "settings":
            actual, expected = resolve_settings(), read_baseline("settings")
            errors = {k: float(actual.get(k) != expected.get(k)) for k in actual | expected}
            updated = ("settings", actual)
        else:
            actual, expected = run_case(*CASES[case]), read_baseline("updates").get(case, {})
            errors = {k: measure_error(actual.get(k), expected.get(k)) for k in actual | expected}
            updated = ("updates", read_baseline("updates") | {case: actual})
        differing = [name for name, error in errors.items() if error > TOLERANCE]
        print(f"{case:<20}{max(errors.values()):<10.1e}{', '.join(differing)[:200]}", flush=True)
        failure_count += bool(differing)
        if is_recording:
            write_baseline(*updated)
    return int(failure_count > 0 and not is_recording)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
