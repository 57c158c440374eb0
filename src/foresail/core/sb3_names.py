"""Stable-Baselines3's names and their counterparts: the hints in errors, and the manual's table."""

from typing import TYPE_CHECKING

_COUNTERPARTS = {
    # Settings
    "total_timesteps": "`steps`",
    "policy MlpPolicy CnnPolicy MultiInputPolicy": "none: the network follows from the space",
    "policy_kwargs": "`hidden`, `activation`, `encoder` and `optimizer`, on the agent itself",
    "net_arch": "`hidden`",
    "activation_fn": "`activation`",
    "features_extractor_class features_extractor_kwargs": "`encoder`",
    "optimizer_class optimizer_kwargs": "`optimizer`",
    "n_envs make_vec_env DummyVecEnv": "`num_envs`",
    "n_steps": "`rollout_length` in `ppo`, and `n_step` with replay",
    "train_freq": "`rollout_length`",
    "gradient_steps": "`updates_per_step`, which is gradient steps for each environment step",
    "n_epochs": "`epochs`",
    "gae_lambda": "`trace_decay`",
    "ent_coef": "`entropy_bonus` in `ppo`, and `initial_temperature` in `sac`",
    "target_entropy": "`entropy_target`, which is for each action dimension",
    "vf_coef clip_range_vf": "none: the critic has its own network, and standardised targets",
    "normalize_advantage": "none: advantages are always standardised",
    "log_std_init": "`initial_deviation`, which is not a logarithm",
    "max_grad_norm": "`gradient_clip`",
    "buffer_size": "`replay_size`",
    "learning_starts": "`warmup_steps`",
    "optimize_memory_usage": "none: each observation is stored once",
    "target_update_interval": "`target_steps` in `dqn`, and `target_period` in `sac`",
    "exploration_fraction": "`exploration_steps`",
    "exploration_final_eps": "`final_epsilon`",
    "exploration_initial_eps": "none: ε starts at 1, unless `random_start=False`",
    "action_noise NormalActionNoise": "`exploration` and `exploration_noise`",
    "OrnsteinUhlenbeckActionNoise": '`exploration="ou"`',
    "use_sde sde_sample_freq": 'none in `ppo`; with replay, `exploration="pink"` is correlated too',
    "target_policy_noise target_noise_clip": "`target_noise`, which is clipped at 2.5 times itself",
    "n_critics": "`critics`",
    "replay_buffer_class HerReplayBuffer": "`hindsight=True`",
    "replay_buffer_kwargs n_sampled_goal": "`hindsight_share`",
    "goal_selection_strategy": "`hindsight_goals`",
    "lstm_hidden_size n_lstm_layers": "`memory_size` and `memory_layers`",
    "verbose progress_bar ProgressBarCallback": "`progress=True`",
    "tensorboard_log tb_log_name": "`out`, whose directory has TensorBoard's files",
    "log_interval LogEveryNTimesteps": "none: a run logs about 200 rows",
    "device": "none: JAX uses a GPU if it has one",
    "eval_freq": "`eval_every`, which counts the steps of all environments",
    "n_eval_episodes": "`eval_episodes`",
    # Methods and functions
    "learn": "`foresail.train(agent, env, steps)`",
    "predict": "`policy.act(observation, memory)`, which is deterministic by default",
    "reset_num_timesteps": "`foresail.resume(run, steps)`, where `steps` is the new total",
    "save_replay_buffer load_replay_buffer": "`out` or `run.save(path)`, which include replay",
    "set_env": "`foresail.resume(run, env=...)`, or `init_from`",
    "get_parameters": "`policy.parameters`",
    "set_parameters": "`foresail.Policy(policy.run_config, parameters)`",
    "get_distribution": "`policy.get_action_probabilities(observation, memory)`",
    "evaluate_policy": "`foresail.evaluate`",
    "env_method get_attr set_attr": "`context.call_envs`, with `set_wrapper_attr` to assign",
    "num_timesteps": "`context.step`",
    "plot_results load_results": "`foresail.report` and `run.metrics`",
    "check_env Monitor VecMonitor": "none: every run checks its environment and logs its episodes",
    # Environments
    "SubprocVecEnv": "`workers`",
    "VecNormalize": "none: the statistics are part of the policy",
    "VecFrameStack make_atari_env": "an `ALE/` id, which is preprocessed; otherwise `memory`",
    "VecVideoRecorder": "`foresail.video`, for MP4 and GIF",
    "VecExtractDictObs": "`ignore_keys`",
    # Callbacks
    "BaseCallback EventCallback": "`foresail.Callback`",
    "CallbackList": "a list as `callback`",
    "EvalCallback": "`eval_env`, `eval_every` and `eval_episodes`; the best policy is kept",
    "CheckpointCallback": "`out`, `checkpoint_seconds` and `keep_checkpoints`",
    "StopTrainingOnRewardThreshold": "`stop_at_return`",
    "StopTrainingOnNoModelImprovement": "`context.stop_training()` in `on_evaluation`",
    "StopTrainingOnMaxEpisodes": "none: a run counts steps",
    "EveryNTimesteps": "a test of `context.step` in `on_metrics`",
    # Agents
    "RecurrentPPO": '`PPO(memory="lstm")`; every agent but `vpn` takes `memory`',
    "MaskablePPO": '`PPO`; every discrete agent reads `action_masks()` or `info["action_mask"]`',
    "A2C TRPO ARS": "none: use `PPO`",
    "TQC CrossQ": "none: use `SAC`",
    "QRDQN": "none: use `DQN`",
}

SB3_COUNTERPARTS = {name: text for names, text in _COUNTERPARTS.items() for name in names.split()}


def get_sb3_hint(name: object) -> str:
    """Return a sentence on the counterpart of `name`, or an empty string."""
    text = SB3_COUNTERPARTS.get(str(name).replace("-", "_"))
    return f" That is a name in Stable-Baselines3. Its counterpart is {text}." if text else ""


class HintsSb3Names:
    """A base class whose missing attributes name their counterparts."""

    if not TYPE_CHECKING:  # It would hide a misspelt attribute from mypy.

        def __getattr__(self, name: str) -> object:
            if name not in SB3_COUNTERPARTS:
                return object.__getattribute__(self, name)
            raise make_attribute_error(type(self).__name__, name)


def make_attribute_error(owner: str, name: str) -> AttributeError:
    return AttributeError(f"{owner} has no attribute {name!r}.{get_sb3_hint(name)}")
