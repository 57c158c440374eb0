"""Every default that depends on the task or on another setting, each with its reason.

An agent names its list of rules in `default_rules`. A setting that was left at `None` takes its
value from the first rule that applies and has one. A rule never reads an environment's name.
"""

import math

from foresail.agents.components.rules import Rule, Task


def _get_image_side(task: Task) -> int:
    return max((min(leaf.image_shape[:2]) for leaf in task.spec.images), default=0)


def _get_convolutions(task: Task) -> tuple[tuple[int, int, int], ...]:
    side = _get_image_side(task)
    layers_by_min_side = {
        48: ((16, 8, 4), (32, 4, 2)),
        20: ((16, 4, 2), (32, 4, 2)),
        12: ((16, 3, 2), (32, 3, 2)),
        6: ((16, 3, 1), (32, 3, 2)),
        0: (),
    }
    return next(layers for min_side, layers in layers_by_min_side.items() if side >= min_side)


def _get_chunk_length(task: Task, max_length: int) -> int:
    """Return a long divisor of the rollout, or else the length that needs the least padding."""
    length = task.rollout_length
    divisor = max(n for n in range(1, max_length + 1) if length % n == 0)
    if 2 * divisor >= max_length:
        return divisor
    return math.ceil(length / math.ceil(length / max_length))


def _get_ppo_num_envs(task: Task) -> int:
    episode_length = min(task.spec.episode_limit or 0, 1000) if task.spec.actions.continuous else 0
    return 16 if task.spec.steps >= max(50_000, 16 * 25 * episode_length) else 4


def _get_reinforce_rollout_length(task: Task) -> int:
    chunk_length = task.chunk_length or 25
    return math.ceil(min(task.spec.episode_limit or 250, 1000) / chunk_length) * chunk_length


def _get_update_ratio(task: Task) -> int:
    """Return √(200k / steps), up to 16: four times the steps take about twice the time."""
    return min(math.ceil(math.sqrt(200_000 / (task.spec.steps or 200_000))), 16)


# Shared rules

CUSTOM = (Rule("32 steps amortise the cost of a compiled call.", rollout_length=32),)

_CONVOLUTIONS = Rule("Larger images need larger strides.", convolutions=_get_convolutions)
_NO_CHUNKS = Rule(
    "Without memory, steps are independent.", lambda t: not t.is_recurrent, chunk_length=1
)
_CHUNKS = Rule(
    "Backpropagation through time is faster on many short chunks than on few long ones.",
    chunk_length=lambda t: _get_chunk_length(t, 32),
)

_RANDOM_START = Rule(
    "Random actions are the broadest first data, unless the run starts from something better.",
    random_start=lambda t: t.spec.start == "random",
)

_REPLAY = (
    _CONVOLUTIONS,
    _RANDOM_START,
    Rule("A dataset replaces the warm-up.", lambda t: t.spec.start == "data", warmup_steps=0),
    Rule(
        "A critic is reliable only near the actions that it has data on.",
        imitation=lambda t: 0.0 if t.spec.start == "random" else 2.0,
    ),
    Rule(
        "A worker's rollout has to be worth a message, yet a small part of the run.",
        lambda t: t.spec.workers,
        rollout_length=lambda t: min(max(t.spec.steps // t.spec.num_envs // 50, 1), 32),
    ),
    Rule(
        "32 steps amortise the cost of a compiled call.",
        rollout_length=lambda t: max(32 // t.spec.num_envs, 1),
    ),
    Rule(
        "After a shorter warm-up, the first behaviour with any reward fills the replay buffer.",
        warmup_steps=lambda t: min(t.spec.steps // 10, 5000),
    ),
    Rule(
        "The observations in replay take at most 750 MB.",
        replay_size=lambda t: min(
            10**6, max(750 * 10**6 // (t.spec.observation_bytes // (t.spec.stack or 1)), 1000)
        ),
    ),
    Rule("Uniform sampling is the published method.", recency=0.0),
    Rule(
        "Without memory, steps are independent.", lambda t: not t.is_recurrent, window=1, burn_in=0
    ),
    Rule(
        "A short episode fits in one window, where memory starts from its true initial value.",
        lambda t: (t.spec.episode_limit or math.inf) <= 64,
        window=lambda t: t.spec.episode_limit,
        burn_in=0,
    ),
    Rule("In the middle of a long episode, memory needs a burn-in.", window=32, burn_in=8),
)

_MODEL = (
    Rule(
        "Rollouts are as good as the model, which gets a third layer and an update for each step.",
        lambda t: t.expansion == "rollouts",
        horizon=8,
        model_hidden=(128, 128, 128),
        model_learning_rate=2e-3,
        model_weight_decay=0.1,
        model_period=lambda t: 2 if t.is_recurrent else min(math.ceil(t.updates_per_step), 4),
    ),
    Rule(
        "Targets need only a few steps of a small model.",
        horizon=3,
        model_hidden=(128, 128),
        model_learning_rate=1e-3,
        model_weight_decay=0.0,
        model_period=2,
    ),
    Rule(
        "Paired candidates need a model for each critic.",
        models=lambda t: t.settings.get("critics", 2),
    ),
)

_UPDATE_LIMIT = Rule(
    "Many environments imply cheap steps, so a step of all of them gets at most 64 updates.",
    lambda t: "updates_per_step" in t.defaults and t.updates_per_step * t.spec.num_envs > 64,
    overrides=True,
    updates_per_step=lambda t: 64 / t.spec.num_envs,
)

_EPSILON = (
    _RANDOM_START,
    Rule("ε schedules are equally likely.", epsilon_shares=lambda t: (1.0,) * len(t.final_epsilon)),
    Rule(
        "ε decays over the first tenth of the run, as in PQN.",
        exploration_steps=lambda t: max(t.spec.steps // 10, 1),
    ),
)

# Actor-critics

ACTOR_CRITIC = (
    Rule(
        "Sparse goal rewards need values that propagate quickly within the episode limit. Few "
        "transitions are informative, and without weight decay the critic overfits them.",
        lambda t: t.hindsight,
        gamma=lambda t: min(max(1 - 2.5 / (t.spec.episode_limit or 50), 0.9), 0.99),
        tau=0.05,
        entropy_target=0.0,
        weight_decay=0.2,
    ),
    Rule(
        "Without hindsight or a better start, a sparse reward has to be found by exploration.",
        novelty_bonus=lambda t: 0.0 if t.hindsight or t.spec.start != "random" else 0.05,
    ),
    Rule(
        "A policy that starts well explores near its own actions. Independent noise averages out, "
        "where correlated noise would drive a slow plant away.",
        lambda t: t.spec.start != "random",
        entropy_target=-1.0,
        exploration="gaussian",
    ),
    Rule("Correlated noise reaches distant states.", exploration="pink"),
    Rule(
        "A goal-conditioned value needs a third layer, which memory_wiring='branches' has already.",
        lambda t: t.hindsight,
        hidden=lambda t: (
            (256 if t.width > 64 else 192 if t.width > 20 else 128,)
            * (2 if t.is_recurrent and t.memory_wiring == "branches" else 3)
        ),
    ),
    Rule(
        "A window has one goal, so many short windows put many goals in each batch.",
        lambda t: t.hindsight and t.is_recurrent,
        window=3,
        burn_in=6,
        batch_size=64,
    ),
    Rule(
        "A large batch holds many goals; a long run offsets its cost with fewer updates.",
        lambda t: t.hindsight and not t.is_recurrent and not t.has_images,
        batch_size=256,
        updates_per_step=lambda t: 1.0 if t.spec.steps < 100_000 else 0.5,
    ),
    *_REPLAY,
    Rule(
        "A window holds many transitions, so an update with memory is expensive.",
        lambda t: t.is_recurrent,
        batch_size=8,
        updates_per_step=0.25,
    ),
    Rule(
        "Convolutions are expensive, and need a lower learning rate.",
        lambda t: t.has_images,
        learning_rate=3e-4,
        batch_size=32,
        updates_per_step=0.25,
    ),
    Rule("Model steps replace one real step.", lambda t: t.expansion != "none", n_step=2),
    Rule(
        "Small networks, 3-step returns and fast target updates learn quickly on a CPU.",
        gamma="auto",
        weight_decay=0.0,
        tau=0.02,
        policy_delay=1,
        averaging=0.0,
        entropy_target=-0.5,
        learning_rate=1e-3,
        hidden=(128, 128),
        batch_size=128,
        updates_per_step=1.0,
        n_step=3,
    ),
    _UPDATE_LIMIT,
    *_MODEL,
)

_FAST_CRITIC = Rule(
    "Fast target updates propagate values early, without the bias of n-step returns. Recent "
    "samples and weight decay keep the critic accurate, and averaging steadies the actor.",
    lambda t: not t.hindsight and t.expansion in ("none", "rollouts"),
    tau=0.1,
    n_step=1,
    recency=2.0,
    learning_rate=lambda t: 1e-3 if t.has_images else 2e-3,
    weight_decay=0.04,
    policy_delay=3,
    averaging=0.05,
)

SAC = (
    Rule(
        "Few new steps correct the critic, so it relies more on real rewards. They are nearly "
        "unbiased for a policy that stays near its data, even if part of the state is hidden.",
        lambda t: t.spec.start == "data" and t.expansion == "none",
        n_step=4,
    ),
    _FAST_CRITIC,
    *ACTOR_CRITIC,
)

_TARGET_EXPANSION = Rule(
    "Environment steps are expensive, so each gets two updates, which need weight decay and recent "
    "samples. The average of recent actors is steadier than the latest one.",
    updates_per_step=2.0,
    policy_delay=2,
    weight_decay=0.1,
    recency=2.0,
    averaging=0.05,
)
_PAPER_ACTORS = Rule("The paper's actor has 8 environments.", lambda t: t.is_paper, num_envs=8)

MVE = (_PAPER_ACTORS, _TARGET_EXPANSION, *ACTOR_CRITIC)

STEVE = (
    _PAPER_ACTORS,
    Rule(
        "These settings concern the model's use in targets.",
        lambda t: t.td_k or t.reward_models or t.candidates != "paired",
        expansion="steve",
    ),
    Rule("A model helps most as a source of the current policy's data.", expansion="rollouts"),
    Rule(
        "The fewer the steps, the more updates each gets. A window holds many transitions.",
        lambda t: t.expansion in ("none", "rollouts"),
        updates_per_step=lambda t: _get_update_ratio(t) / (4 if t.is_recurrent else 1),
    ),
    _FAST_CRITIC,
    _TARGET_EXPANSION,
    *ACTOR_CRITIC,
)

RDPG = (
    Rule(
        "Hindsight needs achieved_goal and desired_goal.",
        lambda t: t.hindsight and not t.spec.has_goals,
        overrides=True,
        hindsight=False,
    ),
    Rule(
        "The paper trains on complete episodes.",
        lambda t: t.is_paper and t.is_recurrent,
        window=lambda t: min(t.spec.episode_limit or 100, 1000),
    ),
    Rule(
        "A long run implies a simulator, whose steps are cheap, especially if it is compiled.",
        lambda t: t.spec.steps >= 100_000,
        updates_per_step=lambda t: 0.1 if t.spec.compiled else 0.3,
    ),
    Rule(
        "Several environments share the cost of each call of the policy.",
        lambda t: t.spec.steps >= 50_000,
        num_envs=lambda t: 16 if t.spec.compiled else 4,
    ),
    *ACTOR_CRITIC,
)

# Policy gradients

_PAPER_NUM_ENVS = Rule("The paper's settings are for one actor.", lambda t: t.is_paper, num_envs=1)

PPO = (
    _PAPER_NUM_ENVS,
    Rule(
        "Continuous-control episodes often run to their limit and so start together. With fewer "
        "than 25 for each environment, the policy forgets the initial states in between.",
        num_envs=_get_ppo_num_envs,
    ),
    Rule(
        "A run needs about 200 iterations, of 256 to 2,048 steps each.",
        rollout_length=lambda t: max(
            min(max(t.spec.steps // 200, 256), 2048) // t.spec.num_envs // 32 * 32, 32
        ),
    ),
    Rule(
        "An epoch has at most 16 minibatches.",
        batch_size=lambda t: max(256, t.rollout_length * t.spec.num_envs // 16),
    ),
    Rule(
        "Convolutions are expensive, and need a lower learning rate.",
        lambda t: t.has_images,
        learning_rate=3e-4,
        hidden=(256,),
        epochs=4,
    ),
    Rule("More than 64 inputs need wider layers.", lambda t: t.width > 64, hidden=(128, 128)),
    Rule(
        "The policy imitates a controller for 20 iterations, and then explores near its actions.",
        lambda t: t.spec.start == "controller",
        warmup_steps=lambda t: min(t.spec.steps // 5, 20 * t.rollout_length * t.spec.num_envs),
        initial_deviation=0.15,
    ),
    Rule("An untrained policy explores widely.", warmup_steps=0, initial_deviation=0.5),
    Rule(
        "The paper's network and epochs, at a learning rate for short runs. Short traces reveal "
        "small gains under noisy rewards, and entropy keeps the search for them going.",
        learning_rate=1e-3,
        hidden=(64, 64),
        epochs=10,
        trace_decay=0.85,
        entropy_bonus=0.01,
    ),
    _CONVOLUTIONS,
    _NO_CHUNKS,
    _CHUNKS,
)

REINFORCE = (
    _PAPER_NUM_ENVS,
    Rule(
        "A batch has about 1,000 steps, or 250 in a short run.",
        num_envs=lambda t: min(
            math.ceil((1000 if t.spec.steps >= 100_000 else 250) / (t.spec.episode_limit or 250)),
            16,
        ),
    ),
    Rule("A rollout spans a complete episode.", rollout_length=_get_reinforce_rollout_length),
    Rule(
        "Convolutions need a lower learning rate.",
        learning_rate=lambda t: 1e-3 if t.has_images else 4e-3,
    ),
    Rule(
        "More than 64 inputs need a wider layer.", hidden=lambda t: (128 if t.width > 64 else 64,)
    ),
    _CONVOLUTIONS,
    _NO_CHUNKS,
    Rule(_CHUNKS.reason, chunk_length=lambda t: _get_chunk_length(t, 25)),
)

# Q-learning

_LARGE_INPUT = Rule(
    "More than 4,096 inputs are usually pixels, which need one wide layer and a lower rate.",
    lambda t: t.width > 4096,
    learning_rate=5e-4,
    hidden=(256,),
)
_SMALL_Q_NETWORK = Rule(
    "A small normalised network is stable at a high rate.", learning_rate=2e-3, hidden=(128, 128)
)

DQN = (
    Rule(
        "With a model, each step gets more updates the fewer there are, and targets move sooner.",
        lambda t: t.expansion != "none",
        updates_per_step=lambda t: _get_update_ratio(t) / (8 if t.is_recurrent else 2),
        n_step=1,
        target_steps=16,
    ),
    Rule(
        "Four environments share each call of the policy, and slow ones can use other cores. Each "
        "needs ten episodes, and a run with a model or a warm start has costly steps.",
        lambda t: t.expansion == "none" and t.spec.start == "random" and not t.is_paper,
        num_envs=lambda t: 4 if t.spec.steps >= 40 * min(t.spec.episode_limit or 250, 1000) else 1,
    ),
    *_REPLAY,
    *_EPSILON,
    _LARGE_INPUT,
    _SMALL_Q_NETWORK,
    Rule(
        "A window holds many transitions, so an update with memory is expensive.",
        lambda t: t.is_recurrent,
        batch_size=8,
        updates_per_step=0.125,
    ),
    Rule(
        "With more than 4,096 inputs, updates are expensive and values change slowly.",
        lambda t: t.width > 4096,
        batch_size=32,
        updates_per_step=0.125,
        target_steps=2000,
    ),
    Rule("Later actions were chosen for the original goal.", lambda t: t.hindsight, n_step=1),
    Rule(
        "3-step returns and frequent target updates propagate values quickly.",
        batch_size=64,
        updates_per_step=0.25,
        n_step=3,
        target_steps=128,
    ),
    _UPDATE_LIMIT,
    *_MODEL,
)

N_STEP_Q = (
    Rule("The paper has 16 workers.", lambda t: t.is_paper, num_envs=16),
    Rule(
        "Without replay, many environments decorrelate the samples; each keeps 32,000 steps.",
        num_envs=lambda t: min(
            max(t.spec.steps // 32_000 // 8 * 8, 8), 256 if t.spec.compiled else 32
        ),
    ),
    Rule(
        "An iteration averages over at least 256 steps, and memory needs longer rollouts.",
        rollout_length=lambda t: 32 if t.is_recurrent or t.spec.num_envs < 16 else 16,
    ),
    _LARGE_INPUT,
    Rule("SOAP needs half of Adam's rate.", lambda t: t.optimizer == "soap", learning_rate=1e-3),
    Rule("More than 256 inputs need wider layers.", lambda t: t.width > 256, hidden=(256, 256)),
    _SMALL_Q_NETWORK,
    Rule(
        "An epoch has at most 16 minibatches.",
        batch_size=lambda t: max(t.rollout_length * t.spec.num_envs // 16, 128),
    ),
    Rule(
        "A run of under 2M steps has to reuse its samples.",
        epochs=lambda t: 1 if t.spec.steps >= 2 * 10**6 else 4,
    ),
    Rule("Normalised layers replace the target network, as in PQN.", target_steps=0),
    *_EPSILON,
    _CONVOLUTIONS,
    _NO_CHUNKS,
    _CHUNKS,
)

VPN = (
    Rule(
        "The paper's spatial abstract state needs exactly one image and the built-in encoder.",
        lambda t: t.is_paper and (len(t.spec.images) != 1 or t.encoder is not None),
        overrides=True,
        latent="dense",
    ),
    Rule(
        "Plans are only as good as the abstract state, so a grid's first layer keeps every cell.",
        lambda t: 6 <= _get_image_side(t) < 20,
        convolutions=lambda t: ((32, 3, 1), (32, 3, 2), (32, 3, 2))[
            : 2 + (_get_image_side(t) >= 12)
        ],
    ),
    Rule(
        "The model adds layers, so the encoder has one.",
        hidden=lambda t: (256 if t.width > 256 else 128,),
    ),
    Rule(
        "Random steps take 1% of the run, and at most 2²⁵ stored values.",
        random_replay=lambda t: min(t.spec.steps // 100, 2**25 // t.width),
    ),
    *N_STEP_Q,
)
