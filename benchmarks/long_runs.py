"""What a long run costs: checkpoints of a full replay, a resume, and time and memory over time.

python benchmarks/long_runs.py [CASE...]
"""

import concurrent.futures
import multiprocessing
import sys
import tempfile
import threading
import time

import numpy as np
import psutil

import foresail
from foresail.runs.directory import RunDirectory


def get_rss_megabytes():
    return psutil.Process().memory_info().rss / 2**20


def measure_checkpoint_cost(agent, env, steps):
    """Fill the replay with random steps, and measure the write of the final checkpoint."""
    save, costs = RunDirectory.save_checkpoint, []

    def save_and_measure(*arguments):
        before, start = get_rss_megabytes(), time.perf_counter()
        writer, peak = threading.Thread(target=save, args=arguments), before
        writer.start()
        while writer.is_alive():
            peak = max(peak, get_rss_megabytes())
            time.sleep(0.001)
        costs.append((time.perf_counter() - start, before, peak))

    RunDirectory.save_checkpoint = save_and_measure
    with tempfile.TemporaryDirectory() as directory:
        foresail.train(
            agent(warmup_steps=steps), env, steps, num_envs=8, eval_every=0, out=directory
        )
    seconds, before, peak = costs[-1]
    return (
        f"{seconds:.2f} s, {seconds / 300:.2%} of five minutes; "
        f"{before:.0f} MB, and {peak / before - 1:.1%} more while saving"
    )


def measure_step_time_drift(agent, env, steps):
    """Compare the second tenth of a run with the last."""
    samples = []

    def record_sample(row):
        samples.append((row["step"], time.process_time(), get_rss_megabytes()))

    with tempfile.TemporaryDirectory() as directory:
        foresail.train(
            agent(), env, steps, out=directory, checkpoint_seconds=5, callback=record_sample
        )
    step, seconds, memory = np.transpose(samples)
    costs, tenth = np.diff(seconds) / np.diff(step) * 1e6, len(samples) // 10
    windows = np.s_[tenth : 2 * tenth], np.s_[-tenth:]
    return " then ".join(
        f"{np.median(costs[p]):.1f} µs a step, {memory[p].max():.0f} MB" for p in windows
    )


def evaluate_across_resume(agent, env, steps):
    """Return the evaluations of a run that is stopped half way and resumed."""
    with tempfile.TemporaryDirectory() as directory:
        runs = [
            foresail.train(
                agent(), env, steps, out=directory, callback=lambda row: row["step"] >= steps / 2
            )
        ]
        runs.append(foresail.resume(directory))
    before, complete = (
        [f"{x['eval_return']:.0f}" for x in run.metrics if "eval_return" in x] for run in runs
    )
    return " ".join([*before, "(resumed)", *complete[len(before) :]])


CASES = {
    "resume-sac": (evaluate_across_resume, foresail.SAC, "HalfCheetah-v5", 20_000),
    "resume-ppo": (evaluate_across_resume, foresail.PPO, "HalfCheetah-v5", 200_000),
    "checkpoint-halfcheetah": (measure_checkpoint_cost, foresail.SAC, "HalfCheetah-v5", 10**6),
    "checkpoint-atari": (measure_checkpoint_cost, foresail.DQN, "ALE/Pong-v5", 10**5),
    "flat-ppo": (measure_step_time_drift, foresail.PPO, "CartPole-v1", 10**6),
    "flat-sac": (measure_step_time_drift, foresail.SAC, "Pendulum-v1", 10**5),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            print(f"{name}: {pool.submit(*CASES[name]).result()}", flush=True)
