"""Properties of the agents that need no long training run."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces
from jax.extend.core import jaxprs_in_params
from scipy import stats
from tiny import UNIT, Constant, Cue, Walk, make_single_rollout

import foresail
from foresail import DDPG, DQN, PPO, SAC, STEVE, TD3, VPN, Reinforce, Spec
from foresail.agents import AGENTS
from foresail.agents.components.actor_critic import ActorParameters
from foresail.agents.components.minibatches import split_into_chunks
from foresail.agents.components.optimizer import make_optimizer
from foresail.backend.runtime import FlatPyTree, make_key_data, take, wrap_key_data
from foresail.core.timestep import make_blank_timestep, make_rollout
from foresail.envs.factory import EnvFactory
from foresail.models.network import get_deployed_policy
from foresail.runs.array_files import TreeFile, save_tree
from foresail.training.host_driver import HostDriver

SMALL = {"hidden": (16,), "learning_rate": 1e-2}
KEY = wrap_key_data(make_key_data(0))


def make_zero_batch(spec, length, width):
    timestep = jax.tree.map(
        lambda x: np.stack([x] * (length + 1)), make_blank_timestep(spec, width)
    )
    action, memory = (np.zeros((length, width, n), "f4") for n in (spec.actions.size, 0))
    return make_rollout(timestep, action, memory, {}, np.full(width, length, "i4"))


def trace_agent(agent, spec):
    """Return the jaxpr of `init`, `act`, `observe` and `update` in sequence."""
    agent = agent.resolve(spec)
    plan, length = agent.replay_plan(spec), agent.rollout_length

    def run_iteration(batch):
        state = agent.init(KEY, spec)
        memory = np.zeros((1, agent.memory_width(state.policy, True)), "f4")
        outputs = agent.act(state.policy, memory, take(batch.timestep, 0), KEY)
        action, memory, extras = jax.tree.map(lambda x: x[None].repeat(length, 0), outputs)
        batch = batch._replace(action=action, memory=memory, extras=extras, step=jnp.int32(0))
        if plan is not None:
            state = agent.observe(state, batch)[0]
            batch = jax.tree.map(jnp.asarray, make_zero_batch(spec, plan.window, 4))
        return outputs, agent.update(state, batch, KEY)

    return jax.make_jaxpr(run_iteration)(make_zero_batch(spec, length, 1))


def count_operations(jaxpr):
    return sum(1 + sum(map(count_operations, jaxprs_in_params(x.params))) for x in jaxpr.eqns)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_the_operation_count_is_independent_of_the_number_of_discrete_components(name):
    def count_for(size):
        choices = [3] + [2] * size
        actions = spaces.MultiDiscrete(choices if name == "ppo" else choices[: size // 20 + 2])
        spec = Spec.of(spaces.MultiDiscrete(choices), actions)
        agent = AGENTS[name](hidden=[1], memory="gru", memory_size=1, memory_shortcut=False)
        return count_operations(trace_agent(agent, spec).jaxpr)

    assert count_for(2) == count_for(100)


@pytest.mark.parametrize(
    ("agent", "actions"),
    [(PPO(), spaces.Tuple([UNIT, spaces.MultiDiscrete([3, 2])])), (SAC(warmup_steps=0), UNIT)],
    ids=["ppo", "sac"],
)
def test_actions_from_noise_are_distributed_like_actions_from_a_key(agent, actions):
    spec, generator = Spec.of(UNIT, actions), np.random.default_rng(0)
    agent, timestep = agent.resolve(spec), make_blank_timestep(spec, 4000)
    policy = jax.eval_shape(lambda: agent.init(KEY, spec).policy)
    network = jax.tree.map(lambda x: np.float32(generator.normal(0, 0.1, x.shape)), policy.network)
    policy = jax.tree.map(lambda x: np.zeros(x.shape, "f4"), policy)._replace(network=network)
    timestep.action_mask[:, :1] = False
    noise, memory = generator.random((4000, agent.get_noise_size(spec)), "f4"), np.zeros((4000, 0))
    noise[0] = 0
    actual = jax.jit(agent.act_with_noise)(policy, memory, timestep, noise)[0]
    expected = jax.jit(agent.act)(policy, memory, timestep, KEY)[0]
    assert stats.ks_2samp(actual, expected).pvalue.min() > 0.01
    assert np.isfinite(actual).all() and np.all(np.std(actual, axis=0) > 0.1)


def test_an_epsilon_schedule_is_sampled_once_for_each_episode():
    spec = Spec.of(UNIT, spaces.Discrete(2))
    agent = DQN(hidden=(), final_epsilon=(0.1, 0.5)).resolve(spec)

    @jax.jit
    def get_next_memory(memory):
        return agent.act(agent.init(KEY, spec).policy, memory, make_blank_timestep(spec, 3), KEY)[1]

    first, second, ongoing = get_next_memory(np.float32([[0], [0], [0.25]]))[:, 0].tolist()
    assert 0 < first != second > 0 and ongoing == 0.25


class HalfFrozenEncoder(eqx.Module):
    frozen: jax.Array
    trainable: jax.Array

    def __call__(self, observation):
        return jax.lax.stop_gradient(self.frozen) * observation + self.trainable


@pytest.mark.parametrize("optimizer", ["sgd", optax.adamw(0.1, weight_decay=1.0)])
def test_weight_decay_moves_only_trainable_weights(optimizer):
    spec, encoder = Spec.of(UNIT, UNIT), HalfFrozenEncoder(jnp.full(1, 2.0), jnp.full(1, 2.0))
    agent = PPO(encoder=encoder, hidden=(), optimizer=optimizer, learning_rate=0.1, weight_decay=1)
    agent = agent.resolve(spec)

    @jax.jit
    def take_step():
        before = ActorParameters(agent.init(KEY, spec).policy.network, jnp.float32(-3))
        gradients = jax.grad(lambda x: x.network.trunk({"observation": jnp.ones((1, 1))}).sum())
        optimizer = make_optimizer(agent)
        return before, optimizer.step(before, gradients(before), optimizer.init(before), 0)[0]

    before, after = take_step()
    assert after.network.trunk.encoder.arrays.frozen == 2
    assert after.network.trunk.encoder.arrays.trainable < 1.8
    if optimizer == "sgd":
        assert after.log_temperature == -3
        assert after.network.log_deviation == before.network.log_deviation
        old, new = (x.network.network.head.mlp.layers[0].weight for x in (before, after))
        np.testing.assert_allclose(new, 0.9 * old, rtol=1e-6)


class IndexingEncoder(eqx.Module):
    weight: jax.Array
    indices: jax.Array

    def __init__(self, seed_key):
        self.weight, self.indices = jax.random.normal(seed_key, (2,)), jnp.arange(2) // 2

    def __call__(self, observation):
        return self.weight * observation[self.indices]


@pytest.mark.parametrize(
    ("encoder", "follows_seed"),
    [
        (IndexingEncoder(KEY), False),
        (IndexingEncoder, True),
        (functools.partial(eqx.nn.Linear, 1, 2), True),
    ],
)
def test_an_encoder_factory_follows_the_seed_and_given_weights_are_kept(encoder, follows_seed):
    spec = Spec.of(UNIT, UNIT)
    agent = PPO(encoder=encoder, hidden=()).resolve(spec)
    init_trunk = jax.jit(lambda key: agent.init(key, spec).policy.network.trunk)
    trunks = (init_trunk(wrap_key_data(make_key_data(seed))) for seed in (0, 1))
    first, second = (trunk({"observation": jnp.ones((1, 1))}) for trunk in trunks)
    assert (first != second).all() == follows_seed


@pytest.mark.parametrize(("name", "actions"), [("ddpg", UNIT), ("dqn", spaces.Discrete(2))])
def test_the_reward_scale_covers_relabelled_rewards(name, actions):
    spec = Spec.of(spaces.Dict(achieved_goal=UNIT, desired_goal=UNIT), actions)
    agent = AGENTS[name](hindsight=True, hidden=(), n_step=1).resolve(spec)
    real, relabelled = make_zero_batch(spec, 1, 1), make_zero_batch(spec, 1, 1)
    relabelled.timestep.reward[1] = 1000

    @jax.jit
    def update():
        state, metrics = agent.update(
            agent.observe(agent.init(KEY, spec), real)[0], relabelled, KEY
        )
        return state.reward_scale.value, metrics.get("critic_loss", metrics.get("q_loss"))

    scale, loss = update()
    assert scale == 1000 and loss == pytest.approx(0.5, abs=0.1)


def make_random_state(agent, spec):
    generator, shapes = (
        np.random.default_rng(0),
        jax.eval_shape(lambda: agent.resolve(spec).init(KEY, spec)),
    )
    return jax.tree.map(lambda x: generator.uniform(1, 9, x.shape).astype(x.dtype), shapes)


def test_a_longer_run_restores_the_random_replay_into_a_larger_buffer(tmp_path):
    agent, path = VPN(preset="paper", depth=1, training_depth=1), tmp_path / "checkpoint"
    short, long = (
        make_random_state(agent, Spec.of(UNIT, spaces.Discrete(2), steps=n)) for n in (3, 5)
    )
    save_tree(path, {"agent": short}, {})
    replay = TreeFile.open(path).read(long, "agent").random_replay
    assert replay.size == short.random_replay.size
    expected = [*short.random_replay.segments.reward[:, 0], 0, 0]
    assert replay.segments.reward[:, 0].tolist() == expected


@pytest.mark.parametrize(
    "agent",
    [
        Reinforce(memory="gru", rollout_length=3, chunk_length=2),
        PPO(memory="lstm", rollout_length=37),
        STEVE(expansion="covariance", td_k=True, horizon=1, model_hidden=(), hidden=()),
        TD3(exploration="ou", hidden=()),
        DQN(final_epsilon=(0.1, 0.5), prioritization=0.5, hidden=()),
        VPN(random_replay=4, prediction_steps=2, training_depth=2, widths=[1], hidden=()),
    ],
    ids=lambda agent: agent.name,
)
def test_results_stay_32_bit_under_jax_enable_x64(agent):
    actions = UNIT if agent.requires_continuous_actions else spaces.MultiDiscrete([2, 3])
    with jax.enable_x64():
        results = trace_agent(agent, Spec.of(UNIT, actions, steps=100)).out_avals
    assert not [result for result in results if result.dtype.itemsize > 4]


def test_paper_presets_use_raw_rewards_and_raw_goals():
    spec = Spec.of(spaces.Dict(achieved_goal=UNIT, desired_goal=UNIT), UNIT)
    agent, batch = AGENTS["rdpg"](preset="paper").resolve(spec), make_zero_batch(spec, 1, 1)
    batch.timestep.reward[1] = 1000
    assert jax.jit(lambda: agent.observe(agent.init(KEY, spec), batch)[0].reward_scale.value)() == 1
    critic = jax.eval_shape(lambda: agent.init(KEY, spec).critic)
    assert critic.trunk.width == 2 + 128  # The two goals and the LSTM's output.


def test_vpns_epsilon_decays_after_its_random_steps():
    spec = Spec.of(UNIT, spaces.Discrete(2), steps=10)
    settings = {"depth": 1, "training_depth": 1, "prediction_steps": 1, "latent_size": 2}
    agent = VPN(preset="paper", **settings).resolve(spec)

    @jax.jit
    def get_epsilon(batch):
        return agent.update(agent.init(KEY, spec), batch, KEY)[1]["epsilon"]

    batches = [make_zero_batch(spec, 10, 1)._replace(step=n * 500_000) for n in (1, 2, 3, 4)]
    np.testing.assert_allclose([*map(get_epsilon, batches)], [1, 1, 0.525, 0.05], rtol=1e-5)


def test_chunks_replayed_from_stored_memory_give_the_acting_probabilities():
    agent = PPO(memory="lstm", rollout_length=8, chunk_length=4)
    with EnvFactory(Cue, {"delay": 5}) as factory:
        agent = agent.resolve(spec := dataclasses.replace(factory.spec, num_envs=3))
        policy = jax.jit(lambda: agent.init(KEY, spec).policy)()
        # Larger weights make the probabilities depend visibly on memory.
        policy = policy._replace(network=jax.tree.map(lambda x: 3 * x, policy.network))
        driver = HostDriver(agent, factory.make_vector(3, 0), agent.memory_width(policy, True), 0)
        batch = [
            driver.collect(FlatPyTree.of(policy), 0, 999, lambda step: False) for _ in range(2)
        ][-1]

    @jax.jit
    def replay_chunks(memory):
        observation = jax.tree.map(lambda x: x[:-1], batch.timestep)
        steps, action, memory = split_into_chunks(agent, (observation, batch.action, memory))
        inputs = policy.normalizer(steps.observation)
        features, _ = policy.network.trunk.unroll(inputs, action, steps.first, memory[0])
        distribution = policy.network.compute_distribution(features, steps.action_mask)
        return distribution.compute_log_probability(action)

    expected = split_into_chunks(agent, batch.extras["log_probability"])
    np.testing.assert_allclose(replay_chunks(batch.memory), expected, atol=1e-6)
    assert np.abs(replay_chunks(0 * batch.memory) - expected).max() > 1e-3


def test_the_mean_of_the_actors_is_deployed_and_the_latest_explores():
    spec = Spec.of(UNIT, UNIT)
    agent = SAC(averaging=0.5, policy_delay=1, warmup_steps=0, **SMALL).resolve(spec)
    state, actors = jax.jit(lambda: agent.init(KEY, spec))(), []
    batch, update = (
        make_single_rollout(spec, [0.1, 0.5, 0.9], [0], rewards=[0, 1, 1]),
        jax.jit(agent.update),
    )
    for _ in range(5):
        state, _ = update(state, batch, KEY)
        actors.append(state.policy.network)
    # The spans are 1, 1, 1, 1.5 and 2 updates.
    mean = jax.tree.map(lambda a, b, c: a / 6 + b / 3 + c / 2, *actors[2:])
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-6), state.policy.average, mean
    )

    @jax.jit
    def act(policy, key):
        return agent.act(policy, np.zeros((1, 0)), take(batch.timestep, 0), key)[0]

    policy, zeros = state.policy, jax.tree.map(np.zeros_like, mean)
    assert act(get_deployed_policy(policy._replace(average=zeros)), None) == 0 != act(policy, None)
    assert act(policy._replace(average=zeros), KEY) == act(policy, KEY)
    assert act(get_deployed_policy(policy), KEY) == act(
        policy._replace(network=policy.average), KEY
    )


def test_reinforce_waits_for_the_end_of_an_episode():
    spec = Spec.of(UNIT, UNIT)
    agent = Reinforce(gamma=0.5, rollout_length=3).resolve(spec)
    state, complete = jax.jit(lambda: agent.init(KEY, spec))(), jax.jit(agent.complete_episodes)
    first_rollout = make_single_rollout(
        spec, np.zeros(4), first=[0, 2], terminated=[1], rewards=[0, 7, 0, 1]
    )
    state, chunks = complete(state, first_rollout)
    assert chunks.return_to_go[chunks.weight > 0].tolist() == [7]
    second_rollout = make_single_rollout(
        spec, np.zeros(4), first=[3], truncated=[2], rewards=[1, 2, 4, 0]
    )
    state, chunks = complete(state, second_rollout)
    # After the time limit, the mean reward 3 is worth 6. So 4 + 6/2, 2 + 7/2 and 1 + 5.5/2.
    assert chunks.return_to_go[chunks.weight > 0].tolist() == [3.75, 5.5, 7]
    assert not state.pending.weight.any()


def test_ornstein_uhlenbeck_noise_is_correlated_and_gaussian_noise_is_not():
    correlations = {}
    for exploration in ("ou", "gaussian"):
        agent = DDPG(
            exploration=exploration,
            exploration_noise=0.1,
            warmup_steps=0,
            rollout_length=600,
            **SMALL,
        )
        with EnvFactory(lambda: Constant(limit=-1)) as factory:
            agent = agent.resolve(factory.spec)
            policy = jax.jit(lambda a=agent, s=factory: a.init(KEY, s.spec).policy)()
            driver = HostDriver(
                agent, factory.make_vector(1, 0), agent.memory_width(policy, True), 0
            )
            actions = driver.collect(
                FlatPyTree.of(policy), 0, 999, lambda step: False
            ).action.ravel()
        correlations[exploration] = np.corrcoef(actions[1:], actions[:-1])[0, 1]
    assert correlations == pytest.approx({"ou": 0.85, "gaussian": 0}, abs=0.1)


@pytest.mark.extended
def test_steves_paper_preset_trains():
    small = {"model_hidden": (), "hidden": (), "outcome_hidden": (), "batch_size": 16}
    agent = STEVE(preset="paper", warmup_steps=16, model_pretraining=5, horizon=1, **small)
    run = foresail.train(agent, Walk(), 40, eval_every=0)
    assert run.metrics[-1]["updates"] == 5 + 4 * 24
    # With hard copies every 500 updates, the target critic has not moved yet.
    assert not run.state.target_critic.head.mlp.layers[0].bias.any()
    assert run.state.critic.head.mlp.layers[0].bias.any()
