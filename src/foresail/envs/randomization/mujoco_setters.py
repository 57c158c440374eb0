"""Setters for the parameters of a MuJoCo model. Only a MuJoCo environment imports this module."""

import fnmatch

import mujoco
import numpy as np

from foresail.core.errors import UsageError, make_unknown_name_error
from foresail.envs.randomization.config import Parameter
from foresail.envs.randomization.mujoco_friction import FrictionSetter
from foresail.envs.randomization.mujoco_pushes import PushSetter
from foresail.envs.randomization.parameter_setters import ParameterSetter, UndoLog


def make_mujoco_setter(
    model: mujoco.MjModel, data: mujoco.MjData | None, parameter: Parameter
) -> ParameterSetter:
    kind, field = parameter.path[0], parameter.path[-1]
    if kind == "gravity":
        _require_vertical_motion(model, parameter)
        return FieldSetter(parameter, np.array([2]), model.opt.gravity)
    ids = _find_ids(model, parameter)
    if kind == "geom":
        return FrictionSetter(model, getattr(data, "qpos", None), parameter, ids)
    if kind == "actuator":
        return (GainSetter if field == "gain" else TorqueLimitSetter)(model, parameter, ids)
    if kind == "joint":
        dofs = np.flatnonzero(np.isin(model.dof_jntid, ids))
        return FieldSetter(parameter, dofs, getattr(model, f"dof_{parameter.path[2]}"))
    if not model.body_dofnum[model.body_weldid[ids]].any():
        parameter.reject_without_effect(
            "the body is fixed to the world. Name one that a joint moves."
        )
    if field == "push":
        if data is None:
            raise UsageError(
                f"{parameter.name} needs the environment's MjData as its attribute data."
            )
        return PushSetter(data, ids)
    if field != "mass":
        model.body_simple[ids] = model.body_sameframe[ids] = 0  # These let MuJoCo skip the offset.
        return FieldSetter(parameter, ids, model.body_ipos[:, "xyz".index(field[-1])])
    if (lowest := parameter.apply(model.body_mass[ids], parameter.low).min()) <= 0:
        raise UsageError(f"{parameter.name} could reach {lowest:g}; a mass must be positive.")
    return FieldSetter(parameter, ids, model.body_mass, model.body_inertia)


def update_constants(model: mujoco.MjModel, workspace: mujoco.MjData) -> None:
    """Recompute what MuJoCo derives from masses, except the default strength of muscles."""
    accelerations = model.actuator_acc0.copy()
    mujoco.mj_setConst(model, workspace)
    model.actuator_acc0 = accelerations


class FieldSetter:
    """Entries of a model's array. The rows of `proportional` change by the same ratio."""

    def __init__(
        self,
        parameter: Parameter,
        ids: np.ndarray,
        array: np.ndarray,
        proportional: np.ndarray | None = None,
    ) -> None:
        self._parameter, self._ids = parameter, ids
        self._array, self._proportional, self.nominal = array, proportional, array[ids]
        parameter.require_nonzero(self.nominal)

    def apply(self, sample: float, log: UndoLog) -> None:
        ids, before = self._ids, self._array[self._ids]
        after = self._parameter.apply(before, sample)
        is_signed = self._parameter.path[-1].startswith(("gravity", "center_of_mass"))
        log.set_items(self._array, ids, after if is_signed else after.clip(0))
        if self._proportional is not None:
            ratios = _compute_ratios(self._array[ids], before)
            log.set_items(self._proportional, ids, self._proportional[ids] * ratios)


class GainSetter:
    """The gain of actuators. Their other force coefficients change in proportion to it."""

    def __init__(self, model: mujoco.MjModel, parameter: Parameter, ids: np.ndarray) -> None:
        self._model, self._parameter, self._ids = model, parameter, ids
        gain_types = np.array([mujoco.mjtGain(int(x)).name for x in model.actuator_gaintype[ids]])
        self._is_pid, self._is_muscle, self._is_motor = (
            gain_types == f"mjGAIN_{name}" for name in ("PID", "MUSCLE", "DCMOTOR")
        )
        for index in ids[self._is_motor]:
            # The lowest three bits are the position, velocity and torque inputs.
            if model.actuator_gainprm[index, 4:9].any() or model.actuator_ctrlspec[index] & 7:
                raise UsageError(
                    f"{parameter.name}: the dcmotor {model.actuator(index).name!r} has a "
                    "controller, so its force is not proportional to a gain. Use a name or pattern "
                    "that excludes it."
                )
        self.nominal = self._get_gains()
        parameter.require_nonzero(self.nominal)

    def _get_gains(self) -> np.ndarray:
        model, ids = self._model, self._ids
        gain, bias = model.actuator_gainprm[ids].T, model.actuator_biasprm[ids].T
        # A muscle with a negative peak force derives it from its `scale`.
        derived_force = gain[3] / model.actuator_acc0[ids].clip(mujoco.mjMINVAL)
        peak_force = np.where(gain[2] < 0, derived_force, gain[2])
        torque_per_volt = gain[1] / gain[0].clip(mujoco.mjMINVAL)
        masks = [self._is_pid, self._is_muscle, self._is_motor]
        return np.select(masks, [-bias[1], peak_force, torque_per_volt], gain[0])

    def apply(self, sample: float, log: UndoLog) -> None:
        model, ids, before = self._model, self._ids, self._get_gains()
        is_pid, is_muscle, is_motor = self._is_pid, self._is_muscle, self._is_motor
        after = self._parameter.apply(before, sample)
        after = np.where(is_muscle | is_motor, after.clip(0), after)
        gain, bias = model.actuator_gainprm[ids], model.actuator_biasprm[ids]
        ratios, is_affine = _compute_ratios(after, before), ~is_muscle & ~is_motor
        for coefficients in (gain, bias):
            coefficients[is_affine, :3] *= ratios[is_affine]
            coefficients[is_muscle, 2:4] *= ratios[is_muscle]
        gain[is_motor, :1] /= ratios[is_motor].clip(mujoco.mjMINVAL)  # The resistance.
        # Assigned too, because no ratio changes a gain of zero. A pid's gain[0] is its ki.
        gain[is_affine & ~is_pid, 0] = after[is_affine & ~is_pid]
        bias[is_pid, 1] = -after[is_pid]
        log.set_items(model.actuator_gainprm, ids, gain)
        log.set_items(model.actuator_biasprm, ids, bias)


class TorqueLimitSetter:
    """The largest torque or force after the gear. A motor's nominal one is that at full control."""

    def __init__(self, model: mujoco.MjModel, parameter: Parameter, ids: np.ndarray) -> None:
        self._model, self._parameter, self._ids = model, parameter, ids
        if model.nu != len(model.actuator_gaintype):
            raise UsageError(f"{parameter.name} needs actuators with one control input each.")
        is_motor = model.actuator_biastype[ids] == mujoco.mjtBias.mjBIAS_NONE
        full_control = abs(model.actuator_ctrlrange[ids] * model.actuator_gainprm[ids, :1])
        forces = np.where(
            model.actuator_forcelimited[ids],
            abs(model.actuator_forcerange[ids]).max(axis=1),
            full_control.max(axis=1) * is_motor,
        )
        self._gears = np.linalg.norm(model.actuator_gear[ids], axis=1)
        self.nominal = forces * self._gears
        if parameter.mode != "value" and not self.nominal.all():
            raise UsageError(f"{parameter.name}: an actuator has no nominal limit. Use value.")

    def apply(self, sample: float, log: UndoLog) -> None:
        limits = self._parameter.apply(self.nominal, sample).clip(0) / self._gears
        log.set_items(self._model.actuator_forcelimited, self._ids, 1)
        log.set_items(self._model.actuator_forcerange, self._ids, np.outer(limits, [-1, 1]))


def _compute_ratios(after: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Return `after / before` as a column, with 1 where `before` is zero."""
    return np.divide(after, before, out=np.ones_like(after), where=before != 0)[:, None]


def _find_ids(model: mujoco.MjModel, parameter: Parameter) -> np.ndarray:
    """Return the ids of the model's elements that match the parameter's name pattern."""
    kind, pattern, _ = parameter.path
    counts = {"body": model.nbody, "geom": model.ngeom, "joint": model.njnt}
    # model.nu counts control inputs, and an actuator can have several.
    counts["actuator"] = len(model.actuator_gaintype)
    names = [getattr(model, kind)(i).name for i in range(counts[kind])]
    ids = np.flatnonzero([name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names])
    if kind == "body":
        ids = ids[model.body_mass[ids] > 0]
    if not len(ids):
        raise make_unknown_name_error(kind, pattern, filter(None, names))
    return ids


def _require_vertical_motion(model: mujoco.MjModel, parameter: Parameter) -> None:
    """Gravity does no work where all hinges are vertical and all slides are horizontal."""
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    is_vertical_hinge = (model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE) & ~data.xaxis[:, :2].any(1)
    is_horizontal_slide = (model.jnt_type == mujoco.mjtJoint.mjJNT_SLIDE) & (data.xaxis[:, 2] == 0)
    if (is_vertical_hinge | is_horizontal_slide).all() and not model.nsensor:
        parameter.reject_without_effect(
            "every joint moves in a horizontal plane. Randomise [body.NAME.mass] instead."
        )
