"""Scaling with processes: a slow environment, callbacks, learner throughput, and seeds.

    python benchmarks/scaling.py [CASE...]

Use an idle machine.
"""

import cProfile
import os
import subprocess
import sys
import tempfile
import time

import gymnasium

import foresail


class DelayedStep(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.005)
        return self.env.step(action)


class BusyCartPole(gymnasium.Wrapper):
    """A step takes 1 ms of Python."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        end = time.thread_time() + 0.001
        while time.thread_time() < end:
            pass
        return self.env.step(action)


def measure_step_rate(agent, env, steps, **options):
    """Return the steps per second over the second half of a run."""
    rows = foresail.train(agent, env, steps, eval_every=0, **options).metrics
    start, end = rows[len(rows) // 2], rows[-2]
    return (end["step"] - start["step"]) / (end["seconds"] - start["seconds"])


def measure_worker_speedup():
    def make_env():
        return DelayedStep(gymnasium.make("CartPole-v1"))

    one, eight = (measure_step_rate("dqn", make_env, 2000 * n, workers=n) for n in (1, 8))
    return f"dqn, 5 ms a step: 1 worker {one:,.0f}/s, 8 workers {eight:,.0f}/s, {eight / one:.2f}x"


def measure_pool_speedup():
    one, default = (
        measure_step_rate("ppo", BusyCartPole, 12_000, num_envs=16, env_processes=count)
        for count in (1, None)
    )
    return f"ppo, 1 ms a step: 1 process {one:,.0f}/s, all {default:,.0f}/s, {default / one:.2f}x"


def measure_callback_overhead():
    """Return the fraction of a run that passes in the calls of a callback that does nothing."""
    with cProfile.Profile() as profile:
        foresail.train("ppo", "CartPole-v1", 200_000, callback=foresail.Callback())
    entries = profile.getstats()
    seconds = sum(x.inlinetime for x in entries if "callbacks.py" in str(x.code))
    return f"{seconds / sum(x.inlinetime for x in entries):.3%} of ppo's time"


def measure_learner_throughput():
    """With a negligible step time, the learner is the bottleneck."""
    cases = [
        ("ppo", "CartPole-v1", 400_000),
        ("nstep-q", "CartPole-v1", 200_000),
        ("dqn", "CartPole-v1", 40_000),
        ("sac", "Pendulum-v1", 6000),
        ("steve", "Pendulum-v1", 2000),
    ]
    return ", ".join(f"{case[0]} {measure_step_rate(*case, workers=1):,.0f}/s" for case in cases)


def measure_seed_overhead():
    def time_command(cache, *options):
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "foresail", "train", "ppo", "CartPole-v1", *options]
            start, variables = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": cache}
            subprocess.run([*command, "--out", out], capture_output=True, check=True, env=variables)
            return time.perf_counter() - start

    def time_starts(*options):
        with tempfile.TemporaryDirectory() as cache:
            return time_command(cache, *options), time_command(cache, *options)

    pairs = zip(["first", "later"], time_starts(), time_starts("--seeds", "4"), strict=True)
    return "; ".join(
        f"{start} start: one {one:.1f} s, four {four:.1f} s, {four / one:.2f}x"
        for start, one, four in pairs
    )


CASES = {
    "waiting": measure_worker_speedup,
    "pool": measure_pool_speedup,
    "callback": measure_callback_overhead,
    "intake": measure_learner_throughput,
    "seeds": measure_seed_overhead,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        print(f"{name}: {CASES[name]()}", flush=True)
