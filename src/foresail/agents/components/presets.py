"""The values that several paper presets share, and where the presets depart from the papers.

In every preset, observations are normalised, since no setting suits all units; a time limit is not
a terminal state; and a step-wise decay of the learning rate is linear, so that it fits any budget.
"""

ACTOR_CRITIC_PAPER = {
    "gamma": 0.99,
    "normalize_rewards": False,
    "goal_features": False,
    "initial_temperature": 1.0,
    "layer_norm": False,
    "learning_rate_decay": 0.0,
    "weight_decay": 0.0,
    "recency": 0.0,
    "policy_delay": 1,
    "averaging": 0.0,
    "n_step": 1,
    "updates_per_step": 1.0,
    "hindsight_focus": 0.0,
    "exploration": "gaussian",
    "novelty_bonus": 0.0,
}
"""Turns off what foresail's defaults add to the published actor-critics.

Departure: the actor ascends the critic from before the same update, which saves an unroll.
"""

EXPANSION_PAPER = ACTOR_CRITIC_PAPER | {
    "stochastic": False,
    "hidden": (128, 128, 128),
    "model_hidden": (512,) * 7,
    "outcome_hidden": (128, 128, 128),
    "model_activation": "relu",
    "learning_rate": 3e-4,
    "model_learning_rate": 3e-4,
    "model_weight_decay": 1e-4,
    "batch_size": 512,
    "split_batch": True,
    "candidates": "all",
    "pessimism": 0.0,
    "variance_pooling": 0.0,
    "horizon": 3,
    "warmup_steps": 10_000,
    "model_pretraining": 10_000,
    "updates_per_step": 4.0,
    "model_period": 1,
    "tau": 1.0,
    "target_period": 500,
    "action_penalty": 1e-3,
    "exploration": "sparse",
    "exploration_noise": 0.05,
}
"""Buckman et al. 2018. Departures:

- The dynamics loss is the mean squared error of the standardised s′ − s, not ½‖ŝ′ − s′‖², so that
  no coordinate dominates by its units. The reward loss has no ½, and a duration is also predicted.
- The model's weight decay is decoupled: the original's L2 term depends on the ensemble's size.
- Model and critic train on the same batch, so that replay is sampled once for each update.
- Acting uses the latest policy. The original's delay only saves traffic between its processes.
"""

Q_ROLLOUT_PAPER = {
    "convolutions": ((32, 3, 1), (32, 3, 1), (64, 4, 2)),
    "activation": "elu",
    "layer_norm": False,
    "normalize_rewards": False,
    "gamma": 0.98,
    "trace_decay": 1.0,
    "rollout_length": 10,
    "batch_size": 10,
    "epochs": 1,
    "learning_rate": 1e-4,
    "learning_rate_decay": 0.54,
    "weight_decay": 0.0,
    "gradient_clip": 40.0,
    "final_epsilon": (0.05,),
    "exploration_steps": 10**6,
    "target_steps": 10_000,
}
"""Oh et al. 2017.

Departure: 16 synchronous environments replace the asynchronous workers, so that a seed repeats.
"""
