"""A two-wheeled balancing robot: its simulator, a "real" twin that differs, and a controller."""

import gymnasium
import mujoco
import numpy as np

import foresail

MODEL = """
<mujoco>
  <option timestep="0.005" integrator="implicitfast"/>
  <worldbody>
    <geom name="floor" type="plane" size="50 1 0.1"/>
    <body name="chassis" pos="0 0 0.05">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="z" type="slide" axis="0 0 1"/>
      <joint name="pitch" axis="0 1 0"/>
      <geom type="box" pos="0 0 0.15" size="0.02 0.05 0.1" mass="1" contype="0" conaffinity="0"/>
      <body name="wheels">
        <joint name="axle" axis="0 1 0" damping="0.002" armature="0.0005"/>
        <geom name="tyre" type="sphere" size="0.05" mass="0.3"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor name="drive" joint="axle" gear="0.5" ctrlrange="-1 1"/></actuator>
</mujoco>
"""
TWIN = {
    "body": {"chassis": {"mass": {"scale": [1.6, 1.6]}}},
    "geom": {"tyre": {"friction": {"scale": [0.7, 0.7]}}},
    "actuator": {"drive": {"gain": {"scale": [0.7, 0.7]}}},
    "latency": {"value": [1.5, 1.5]},
    "sensor": {"0": {"bias": {"offset": [0.04, 0.04]}}},
}


class Balancer(gymnasium.Env):
    """Stay upright at a commanded speed, at 50 Hz."""

    # Pitch (rad), its rate, the wheels' speed (m/s) and the command (m/s).
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(MODEL)
        self.data = mujoco.MjData(self.model)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[2], self.command = self.np_random.uniform([-0.1, -0.5], [0.1, 0.5])
        self.step_count = 0
        return self.measure(), {}

    def measure(self):
        velocity = self.data.qvel
        return np.array([self.data.qpos[2], velocity[2], 0.05 * velocity[3], self.command])

    def step(self, action):
        self.data.ctrl[:] = action
        mujoco.mj_step(self.model, self.data, 4)
        self.step_count += 1
        reward = np.exp(-(((self.data.qvel[0] - self.command) / 0.2) ** 2))
        has_fallen = abs(self.data.qpos[2]) > 0.7
        return self.measure(), reward, has_fallen, self.step_count == 200, {}


def make_twin():
    """It stands for the real robot, so its parameters are not observed."""
    env = foresail.Randomize(Balancer(), TWIN)
    space = env.observation_space["observation"]
    return gymnasium.wrappers.TransformObservation(env, lambda x: x["observation"], space)


GAINS = np.array([2.7, 0.64, 0.67])  # The best of a random search on the twin.


def balance(observation):
    pitch, rate, speed, command = observation
    return [np.clip(GAINS @ [pitch, rate, speed - command], -1, 1)]
