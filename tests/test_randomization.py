import collections
import dataclasses
import json
import operator
import re

import gymnasium
import jax
import mujoco
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import RANDOMIZATION_EXAMPLES, UNIT, Idle, sample_example_dynamics

import foresail
from foresail import PPO, RDPG, Randomize, UsageError
from foresail.cli import main
from foresail.core.leaves import DynamicsBox
from foresail.core.timestep import make_blank_timestep
from foresail.envs.factory import EnvFactory
from foresail.envs.randomization.compiled import RandomizedJaxEnv
from foresail.envs.randomization.config import Randomization
from foresail.reporting.sweeps import save_sweep


def make_table(name, **keys):
    for key in reversed(name.split(".")):
        keys = {key: keys}
    return keys


def simulate(env, steps=60):
    env.reset(seed=0)
    for t in range(steps):
        env.step(np.sin(0.3 * t + np.arange(env.action_space.shape[0], dtype="f4")))
    return env.unwrapped.data.qpos.copy()


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("body.torso.mass", "scale"),
        ("geom.*foot.friction", "scale"),  # The floor's own friction must not mask a lower one.
        ("joint.*thigh.damping", "scale"),
        ("joint.bshin.armature", "scale"),
        ("joint.fshin.frictionloss", "value"),
        ("actuator.*.gain", "scale"),
        ("gravity", "scale"),
    ],
)
def test_each_mujoco_parameter_changes_the_motion(name, mode):
    one, other = (
        simulate(Randomize(gymnasium.make("HalfCheetah-v5"), make_table(name, **{mode: [x, x]})))
        for x in (0.25, 0.5)
    )
    assert np.abs(one - other).max() > 1e-3


MUJOCO_TASKS = [
    "Ant",
    "HalfCheetah",
    "Hopper",
    "Humanoid",
    "HumanoidStandup",
    "InvertedDoublePendulum",
    "InvertedPendulum",
    "Pusher",
    "Reacher",
    "Swimmer",
    "Walker2d",
]


@pytest.mark.parametrize("task", MUJOCO_TASKS)
def test_nominal_values_leave_the_trajectory_unchanged(task):
    env = gymnasium.make(f"{task}-v5")
    model, expected = env.unwrapped.model, simulate(env, 25)
    names = ["gravity", "body.*.mass", "geom.*.friction", "actuator.*.gain", "attribute.frame_skip"]
    names += [f"joint.*.{field}" for field in ("damping", "armature", "frictionloss")]
    tables = [make_table(name, scale=[1, 1]) for name in names]
    tables += [make_table(name, offset=[0, 0]) for name in names]
    tables += [make_table(name, value=[0, 0]) for name in ("latency", "observation_noise")]
    for geom in map(model.geom, range(min(model.ngeom, 5))):
        tables += [make_table(f"geom.{geom.name}.friction", value=[geom.friction[0]] * 2)]
    accepted_count = 0
    for table in tables:
        try:
            randomized = Randomize(env, table)
        except UsageError as error:
            assert re.search("is zero|cannot affect the trajectory", str(error))
            continue
        np.testing.assert_array_equal(simulate(randomized, 25), expected, str(table))
        randomized.restore()
        accepted_count += 1
    assert accepted_count >= 12


def get_contacts(model, qpos):
    """Return the sliding friction, and the other parameters, of each contact with friction."""
    data = mujoco.MjData(model)
    data.qpos = qpos
    mujoco.mj_forward(model, data)
    contacts = [contact for contact in data.contact if contact.dim > 1]
    names = [{model.geom(index).name for index in contact.geom} for contact in contacts]
    others = [[x.dim, *x.friction[2:], *x.solref, *x.solimp] for x in contacts]
    return names, np.array([x.friction[0] for x in contacts]), np.array(others)


def assert_friction_is_scaled(env, qpos, name, scale):
    model = env.unwrapped.model
    names, friction, others = get_contacts(model, qpos)
    is_selected = np.array([name in pair for pair in names])
    assert is_selected.any()
    randomized = Randomize(env, make_table(f"geom.{name}.friction", scale=[scale, scale]))
    randomized.reset()
    _, actual_friction, actual_others = get_contacts(model, qpos)
    randomized.restore()
    np.testing.assert_allclose(actual_friction, friction * np.where(is_selected, scale, 1))
    np.testing.assert_allclose(actual_others, others)


@pytest.mark.parametrize(
    ("task", "name"),
    [("Hopper", "foot_geom"), ("Hopper", "floor"), ("HalfCheetah", "bfoot"), ("Humanoid", "butt")],
)
@pytest.mark.parametrize("scale", [0.1, 0.8, 3])
def test_a_friction_scale_multiplies_the_friction_of_contacts(task, name, scale):
    env = gymnasium.make(f"{task}-v5")
    qpos = env.unwrapped.model.qpos0.copy()
    qpos[2 if task == "Humanoid" else 1] = -2  # Every geom penetrates the floor.
    assert_friction_is_scaled(env, qpos, name, scale)


def test_a_friction_scale_reaches_contacts_between_free_bodies():
    env = TwoBalls("", "", "")
    qpos = env.model.qpos0.copy()
    qpos[7] = 0.15  # The balls touch each other.
    for scale in (0.2, 4):
        assert_friction_is_scaled(env, qpos, "ball", scale)


class TwoBalls(gymnasium.Env):
    """Two balls on a floor. All three geoms can collide with each other."""

    observation_space = action_space = UNIT

    def __init__(self, floor, ball, contact):
        self.model = mujoco.MjModel.from_xml_string(f"""
            <mujoco><worldbody><geom name="floor" type="plane" size="1 1 1" {floor}/>
              <body><freejoint/><geom name="ball" size="0.1" {ball}/></body>
              <body pos="1 0 0"><freejoint/><geom size="0.1"/></body>
            </worldbody><contact>{contact}</contact></mujoco>""")

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f4"), {}


GEOM_ATTRIBUTES = st.builds(
    'friction="{}" condim="{}" priority="{}" solref="{}" solmix="{}"'.format,
    *map(st.sampled_from, ([0.3, 1, 2], [3, 4], [0, 0, 1], ["0.05 1", "-900 -90"], [1, 3])),
)


@settings(max_examples=100)
@given(GEOM_ATTRIBUTES, GEOM_ATTRIBUTES, st.booleans(), st.sampled_from([0.2, 1, 4]))
def test_a_friction_scale_holds_for_any_contact_parameters(floor, ball, is_explicit, scale):
    env = TwoBalls(floor, ball, '<pair geom1="floor" geom2="ball"/>' * is_explicit)
    assert_friction_is_scaled(env, env.model.qpos0, "ball", scale)


class ActuatedBodies(gymnasium.Env):
    """A hinge and a ball joint, with the given actuator and then a motor named `last`."""

    observation_space = action_space = UNIT

    def __init__(self, actuator):
        self.model = mujoco.MjModel.from_xml_string(f"""
            <mujoco><worldbody>
              <body><joint name="hinge"/><geom size="0.1"/></body>
              <body pos="1 0 0"><joint name="ball" type="ball"/><geom size="0.1"/></body>
            </worldbody>
            <actuator><{actuator} name="first"/><motor name="last" joint="hinge"/></actuator>
            </mujoco>""")

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f4"), {}

    def compute_forces(self):
        data = mujoco.MjData(self.model)
        data.qpos[0], data.qvel, data.act, data.ctrl = 0.1, 0.3, 0.2, 0.7
        mujoco.mj_forward(self.model, data)
        return data.actuator_force.copy()


@pytest.mark.parametrize("keys", [{"scale": [2, 2]}, {"value": [6, 6]}], ids=["scale", "value"])
@pytest.mark.parametrize(
    "actuator",
    [
        'position joint="hinge" kp="3" kv="5"',
        'general joint="hinge" gaintype="affine" gainprm="3 1 2"',
        'pid joint="hinge" kp="3" kv="5"',
        'pid joint="hinge" kp="3" kv="5" ki="7"',
        'orientation joint="ball" kp="3" kv="5"',
    ],
)
def test_doubling_an_actuator_gain_doubles_its_force(actuator, keys):
    env = ActuatedBodies(actuator)
    nominal = env.compute_forces()
    randomized = Randomize(env, make_table("actuator.first.gain", **keys))
    randomized.reset()
    assert nominal.all()
    np.testing.assert_allclose(env.compute_forces(), [*2 * nominal[:-1], nominal[-1]])
    randomized.restore()
    np.testing.assert_array_equal(env.compute_forces(), nominal)


@pytest.mark.parametrize(
    "actuator",
    [
        'dcmotor joint="hinge" motorconst="3" resistance="5"',
        'muscle joint="hinge" lengthrange="-1 1"',
        'muscle joint="hinge" lengthrange="-1 1" force="7"',
    ],
)
def test_a_gain_scale_multiplies_the_force_of_muscles_and_motors(actuator):
    env = ActuatedBodies(actuator)
    nominal = env.compute_forces()
    heavier = make_table("body.*.mass", scale=[3, 3])
    Randomize(env, make_table("actuator.*.gain", scale=[2, 2]) | heavier).reset()
    assert nominal.all()
    np.testing.assert_allclose(env.compute_forces(), 2 * nominal)


def test_a_dcmotor_with_a_controller_raises_usage_error():
    actuator = 'dcmotor joint="hinge" motorconst="3" resistance="5" input="pos" controller="2 0 1"'
    with pytest.raises(UsageError, match="dcmotor 'first' has a controller"):
        Randomize(ActuatedBodies(actuator), make_table("actuator.*.gain", scale=[1, 2]))


def test_a_thousand_resets_leave_no_drift():
    config = {
        "body": {"*": {"mass": {"scale": [0.5, 2], "log": True}}},
        "geom": {"floor": {"friction": {"offset": [-0.1, 0.5]}}},
        "joint": {"*": {"damping": {"scale": [0.5, 2]}}},
        "actuator": {"*": {"gain": {"scale": [0.5, 2]}}},
        "gravity": {"scale": [0.9, 1.1]},
    }
    fresh, reused = (Randomize(gymnasium.make("HalfCheetah-v5"), config) for _ in range(2))
    nominal, plain = fresh.unwrapped.model.body_inertia.copy(), simulate(fresh.env)
    samples = np.array([reused.reset()[0]["dynamics"] for _ in range(1000)])
    np.testing.assert_array_equal(simulate(reused), simulate(fresh))
    np.testing.assert_allclose(
        reused.unwrapped.model.body_inertia, nominal * reused.reset(seed=0)[0]["dynamics"][1], 1e-6
    )
    # Columns are in the order of the names: the gain is uniform, and the mass log-uniform.
    assert np.median(samples, axis=0)[:2] == pytest.approx([1.25, 1], abs=0.15)
    reused.restore()
    np.testing.assert_array_equal(simulate(reused.env), plain)


@pytest.mark.parametrize(
    ("env", "file"),
    [("Pendulum-v1", "pendulum"), ("foresail/PuckPush-v0", "puck_push")],
)
def test_the_example_files_fit_their_tasks(env, file):
    first, second = sample_example_dynamics(env, file)
    assert (first != second).all()


@pytest.mark.parametrize(
    ("env", "config", "message"),
    [
        ("HalfCheetah-v5", make_table("body.trunk.mass", scale=[1, 2]), "torso, bthigh"),
        ("HalfCheetah-v5", make_table("body.torso.weight", scale=[1, 2]), "Choose from: mass"),
        ("HalfCheetah-v5", make_table("joint.rootx.damping", scale=[1, 2]), "is zero"),
        ("HalfCheetah-v5", make_table("body.torso.mass", offset=[-99, 0]), "must be positive"),
        ("CartPole-v1", make_table("attribute.masscart", scale=[1, 1]), "reads it.*total_mass"),
        ("Swimmer-v5", make_table("gravity", scale=[1, 2]), "horizontal plane"),
        ("Pusher-v5", make_table("geom.table.friction", scale=[1, 2]), "no contact with friction"),
        ("InvertedDoublePendulum-v5", make_table("geom.rail.friction", value=[1, 2]), "condim"),
        ("Pendulum-v1", make_table("attribute.mass", scale=[1, 2]), "max_torque, dt, g, m, l"),
        ("Pendulum-v1", make_table("gravity", scale=[1, 2]), "needs a MuJoCo"),
        ("Pendulum-v1", make_table("attribute.m", scael=[1, 2]), "Did you mean 'scale'"),
        ("Pendulum-v1", make_table("attribute.m", scale=[2, 1]), "low ≤ high"),
        ("Pendulum-v1", make_table("attribute.m", scale=[0, 1], log=True), "0 < low"),
        ("Pendulum-v1", make_table("latancy", value=[0, 1]), "Did you mean 'latency'"),
        ("Pendulum-v1", make_table("latency", value=[0, 1e9]), "limit is 100"),
        ("foresail/PuckPush-v0", make_table("attribute.weight", scale=[1, 2]), "mass, friction"),
    ],
)
def test_invalid_parameters_raise_usage_error(env, config, message):
    with pytest.raises(UsageError, match=message):
        foresail.train(Idle(), env, randomize=config)


class Echo(gymnasium.Env):
    """Returns the action as the observation. The reward is 1 while `gain` is below 2."""

    observation_space = action_space = UNIT
    gain = 1.0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f4"), {}

    def step(self, action):
        return action, float(self.gain < 2), True, False, {}


class JaxEcho(foresail.JaxEnv):
    observation_space = action_space = UNIT
    params = collections.namedtuple("Params", "gain")(1.0)

    def reset(self, key, params):
        return (), np.zeros(1, "f4"), {}

    def step(self, key, state, action, params):
        return (), action, 1.0 * (params.gain < 2), True, {}


class Wind:
    def __init__(self, env):
        self.speed = env.gust


@dataclasses.dataclass
class Simulator:
    mass: float
    radius: float = 1.0

    def __post_init__(self):
        self.drag = 0.1 * self.radius

    def advance(self):
        return self.drag / self.mass


def compute_lift(env):
    return env.lift


class Vehicle(Echo):
    """Uses each attribute in another way. It fails if it is stepped."""

    def __init__(self):
        self.mass = self.size = self.fuel = self.restitution = self.lift = self.wear = 1.0
        self.gear_count, self.teeth, self.position = 3, np.array([10, 20], np.uint8), 0.0
        self.simulator, self.gust = Simulator(self.mass), 1.0
        self._build()

    def _build(self):
        self.area = self.size**2

    @property
    def friction(self):
        return 2 * self.wear

    def reset(self, *, seed=None, options=None):
        self.fuel, self.wind = 1.0, Wind(self)
        return super().reset()

    def step(self, action):
        if self.position > 1e6:
            self.position *= -self.restitution
        force = self.simulator.advance() + compute_lift(self) + self.area + self.friction
        raise AssertionError(force * self.fuel * self.teeth[: self.gear_count])


class ReadsByName(Vehicle):
    def step(self, action):
        return sum(getattr(self, name) for name in action)


@pytest.mark.parametrize(
    ("env", "name"),
    [(Vehicle, name) for name in ("restitution", "lift", "wear", "gust", "area", "simulator.mass")]
    + [(ReadsByName, "size"), (lambda: gymnasium.make("CartPole-v1"), "total_mass")],
)
def test_an_attribute_that_may_be_read_is_valid(env, name):
    randomized = Randomize(env(), make_table(f"attribute.{name}", value=[5, 5]))
    for _ in range(3):
        randomized.reset()
    assert operator.attrgetter(name)(randomized.unwrapped) == 5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mass", "reads it"),
        ("simulator.radius", "reads it"),
        ("size", "in use are: .*area"),
        ("fuel", "reset overwrites it"),
    ],
)
def test_an_attribute_without_effect_raises_usage_error(name, message):
    with pytest.raises(UsageError, match=message):
        env = gymnasium.make(gymnasium.envs.registration.EnvSpec("Vehicle-v0", Vehicle))
        randomized = Randomize(env, make_table(f"attribute.{name}", scale=[1.001, 1.002]))
        randomized.reset()
        randomized.reset()


class JaxGears(JaxEcho):
    params = collections.namedtuple("Params", "gear_count unused")(3, 1.0)

    def step(self, key, state, action, params):
        reward = jax.lax.fori_loop(0, params.gear_count, lambda i, total: total + 1, 0.0)
        return (), action, reward + 0 * (params.gear_count << 1), True, {}


def test_a_jax_field_without_effect_raises_usage_error():
    with pytest.raises(UsageError, match=r"depends on params\.unused"):
        RandomizedJaxEnv(JaxGears(), Randomization.of(make_table("attribute.unused", scale=[1, 2])))


def test_integers_stay_integers():
    tables = {"gear_count": {"scale": [0.5, 1.4]}, "teeth": {"scale": [15.02, 15.02]}}
    env, counts = Randomize(Vehicle(), {"attribute": tables}), set()
    for seed in range(40):
        env.reset(seed=seed)
        counts.add(repr(env.unwrapped.gear_count))
    assert counts == {"2", "3", "4"}
    np.testing.assert_array_equal(env.unwrapped.teeth, np.uint8([150, 255]), strict=True)
    config = Randomization.of(make_table("attribute.gear_count", scale=[1.3, 1.3]))
    jax_env, key = RandomizedJaxEnv(JaxGears(), config), jax.random.key(0)
    state = jax.jit(jax_env.reset)(key, jax_env.params)[0]
    assert jax.jit(jax_env.step)(key, state, np.zeros(1), jax_env.params)[2] == 4
    with pytest.warns(UserWarning, match="whole range rounds to 3"):
        Randomize(Vehicle(), make_table("attribute.gear_count", scale=[0.9, 1.1]))


class KeyedEcho(Echo):
    observation_space = spaces.Dict(dynamics=UNIT, action_mask=spaces.Box(0, 1, (2,)))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"dynamics": np.zeros(1, "f4"), "action_mask": np.float32([1, 0])}, {}

    def step(self, action):
        return None, 0.0, True, False, {}


def test_the_keys_of_the_environment_keep_their_meaning():
    env = Randomize(KeyedEcho(), make_table("observation_noise", value=[0.5, 0.5]))
    observation = env.reset(seed=0)[0]
    assert observation["action_mask"].tolist() == [1, 0]
    assert observation["randomized_dynamics"] == 0.5 and observation["dynamics"] != 0
    assert env.step(0)[0] is None
    spec = foresail.Spec.of(env.observation_space, env.action_space)
    assert {leaf.name for leaf in spec.visible()} == {"action_mask", "dynamics"}


class SucceedsBelowTwo(Echo):
    def step(self, action):
        return action, 0.0, True, False, {"is_success": True} if self.gain < 2 else {}


ADAPT = {"adapt": {"widen_above": 0.9, "narrow_below": 0.5, "episodes": 2}}


@pytest.mark.parametrize(
    ("name", "table", "nominal"),
    [
        ("latency", {"value": [2, 4]}, 0),
        ("latency", {"value": [1, 4], "log": True}, 0),
        ("attribute.gain", {"scale": [1.2, 1.8]}, 1),
    ],
)
def test_adaptive_ranges_move_from_the_nominal_value_to_the_range(name, table, nominal):
    env, samples = Randomize(SucceedsBelowTwo(), make_table(name, **table) | ADAPT), []
    for seed in range(300):
        samples += env.reset(seed=seed)[0]["dynamics"].tolist()
        env.step(np.zeros(1, "f4"))
    assert samples[0] == pytest.approx(nominal)
    assert [min(samples[-50:]), max(samples[-50:])] == pytest.approx(next(iter(table.values())))


@pytest.mark.parametrize(("env", "upper_fraction"), [(SucceedsBelowTwo, 0.25), (Echo, 0)])
def test_an_episode_without_the_success_key_did_not_succeed(env, upper_fraction, caplog):
    randomized = Randomize(env(), make_table("attribute.gain", scale=[1, 5]) | ADAPT)
    for seed in range(500):
        randomized.reset(seed=seed)
        randomized.step(np.zeros(1, "f4"))
    assert randomized.curriculum.range_state.fraction[1] == pytest.approx(upper_fraction, abs=0.06)
    assert ('set score = "return"' in caplog.text) == (env is Echo)


def test_latency_delays_and_blends_actions():
    env = Randomize(Echo(), make_table("latency", value=[1.25, 1.25]))
    for _ in range(2):
        env.reset()
        observed = [env.step(np.float32([x]))[0]["observation"][0] for x in (1, -1, 0, 0)]
        assert observed == [0, 0.75, -0.5, -0.25]


@pytest.mark.parametrize("env", [Echo, JaxEcho])
def test_noise_has_the_sampled_standard_deviation(env):
    with EnvFactory(
        env, randomization=Randomization.of(make_table("observation_noise", value=[0.3, 0.3]))
    ) as factory:
        assert factory.make_vector(500, 0).reset(0).observation[
            "observation"
        ].std() == pytest.approx(0.3, 0.1)


@pytest.mark.parametrize("env", [Echo, JaxEcho])
def test_ranges_widen_as_far_as_the_policy_succeeds_and_survive_a_resume(env, tmp_path):
    adapt = {"score": "return", "widen_above": 0.9, "narrow_below": 0.5, "episodes": 2}
    config = make_table("attribute.gain", scale=[0.5, 5]) | {"adapt": adapt}
    run = foresail.train(
        Idle(), env, 600, randomize=config, num_envs=2, eval_episodes=80, out=tmp_path
    )
    # The lower bound reaches its limit. The upper one oscillates around 2, at position 0.25.
    assert run.metrics[-1]["randomization_reach"] == pytest.approx(0.625, abs=0.03)
    assert run.metrics[-1]["eval_return"] == pytest.approx(1.5 / 4.5, abs=0.15)
    resumed = foresail.resume(tmp_path, 604, env=env, agent=Idle)
    assert resumed.metrics[-1]["randomization_reach"] == pytest.approx(0.625, abs=0.03)


@pytest.mark.parametrize("agent", [RDPG(preset="paper"), PPO(memory="gru")], ids=["rdpg", "ppo"])
def test_only_the_critic_depends_on_critic_only_keys(agent):
    spec = foresail.Spec.of(
        spaces.Dict(dynamics=DynamicsBox(-1, 1, (1,)), secret=UNIT, shown=UNIT), UNIT
    )
    agent = type(agent)(**agent.values() | {"critic_only": ["secret"], "memory_size": 4}).resolve(
        spec
    )

    @jax.jit
    def compute_gradients(observation):
        state, row = agent.init(jax.random.key(0), spec), make_blank_timestep(spec, 1)
        memory = np.ones((1, agent.memory_width(state.policy, True)), "f4")

        def act(observation):
            return agent.act(state.policy, memory, row._replace(observation=observation), None)[:2]

        critic = jax.grad(lambda x: agent.value(state, x, np.ones((1, 1), "f4")).sum())
        return jax.jacobian(act)(observation), critic(observation)

    actor, critic = compute_gradients(
        {name: np.full((1, 1), 0.5, "f4") for name in ("dynamics", "secret", "shown")}
    )
    assert [[name for name, gradient in part.items() if gradient.any()] for part in actor] == [
        ["shown"]
    ] * 2
    assert all(gradient.any() for gradient in critic.values())


def test_a_sweep_reaches_beyond_the_training_range(tmp_path, capsys):
    agent = foresail.Reinforce(hidden=[4])
    run = foresail.train(
        agent,
        "Pendulum-v1",
        40,
        max_episode_steps=20,
        randomize=RANDOMIZATION_EXAMPLES / "pendulum.toml",
        out=tmp_path,
        eval_every=0,
    )
    assert run.policy.act([1, 0, 0])[0] == run.policy.act({"observation": [1, 0, 0]})[0]
    assert foresail.evaluate(run.policy, randomize=False, episodes=1).mean_length == 20
    assert main(["eval", str(tmp_path), "--sweep", "m", "--episodes", "1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    values = [point["value"] for point in result["points"]]
    assert 0 < values[0] < 0.5 and values[-1] == 2
    assert len({point["mean_return"] for point in result["points"]}) == 9
    assert (tmp_path / "sweeps/attribute.m.png").exists()
    assert result["range"] == [0.5, 1.5]
    # A file with another number of parameters, one of which the run never varied.
    wide = {"attribute": {"l": {"scale": [1, 9]}, "m": {"scale": [1, 9]}}}
    for name, training_range in [("l", None), ("m", [0.5, 1.5])]:
        sweep = foresail.sweep(run.policy, name, randomize=wide, values=[2], episodes=1)
        saved = json.loads(save_sweep(sweep, tmp_path).with_suffix(".json").read_text())
        assert saved["range"] == training_range
        assert saved["options"]["randomize"]["attribute.l"]["scale"] == [1, 9]
    assert json.loads((tmp_path / "sweeps/attribute.m.json").read_text()) == result
    assert len(list(tmp_path.glob("sweeps/*.json"))) == 3
    assert "Robustness" in foresail.report(tmp_path, tmp_path / "report.html").read_text()


def test_a_sweep_is_not_written_through_a_symbolic_link(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/sweeps").symlink_to(tmp_path)
    parameter = Randomization.of(make_table("latency", value=[0, 1])).parameters[0]
    with pytest.raises(UsageError, match="symbolic link"):
        save_sweep(foresail.Sweep(parameter, (), ()), tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_puck_push_depends_on_each_hidden_parameter():
    def push_puck(**physics):
        env = gymnasium.make("foresail/PuckPush-v0", **physics)
        start = env.reset(seed=0)[0]
        toward = start["observation"][4:] / 0.12
        for t in range(5):
            observed = env.step(np.float32(toward * (t < 3)).clip(-1, 1))[0]
        return np.linalg.norm(observed["achieved_goal"] - start["achieved_goal"])

    nominal = push_puck()
    assert push_puck(mass=3) < nominal - 0.01 and push_puck(latency=3) < nominal - 0.01
    assert push_puck(friction=0.05) > nominal + 0.01
