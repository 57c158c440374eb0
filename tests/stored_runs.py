"""Write the stored runs of a new run format: python tests/stored_runs.py

Keep those whose arrays differ from the last format's. A released format's are never written again.
"""

import shutil
from pathlib import Path

import foresail
from foresail.runs.migrations import FORMAT

SMALL = {"hidden": [2], "memory_size": 2, "rollout_length": 8}
MODEL = {"model_hidden": [2], "model_pretraining": 2, "horizon": 1}
RUNS = [
    (foresail.Reinforce(**SMALL), "CartPole-v1"),
    (foresail.PPO(memory="lstm", **SMALL), "Pendulum-v1"),
    (foresail.STEVE(**MODEL, **SMALL), "Pendulum-v1"),
    (foresail.RDPG(**SMALL), "foresail/PuckPush-v0"),
    (foresail.NStepQ(**SMALL), "CartPole-v1"),
    (foresail.DQN(prioritization=0.5, **SMALL), "CartPole-v1"),
    (
        foresail.VPN(latent_size=2, prediction_steps=1, depth=1, random_replay=8, **SMALL),
        "CartPole-v1",
    ),
]

if __name__ == "__main__":
    for agent, env in RUNS:
        out = Path(__file__).parent / "stored" / f"format-{FORMAT}" / agent.name
        options = {"randomize": {"latency": {"value": [0, 1]}}} if agent.name == "rdpg" else {}
        foresail.train(
            agent,
            env,
            16,
            out=out,
            num_envs=1,
            max_episode_steps=5,
            eval_every=16,
            keep_checkpoints=1,
            **options,
        )
        shutil.rmtree(out / "tensorboard")  # Its file is named after the machine.
        (out / ".lock").unlink(missing_ok=True)
