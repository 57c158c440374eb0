"""Setting the sliding friction of the contacts of MuJoCo geoms.

A contact takes the friction of the geom with the higher priority, and the larger friction at equal
priorities. So changing one geom's coefficient does nothing while the other surface's is larger,
and raising its priority changes `condim`, `solref` and `solimp` too. This module solves for the
coefficients of all geoms that give each contact its target.
"""

import copy
import functools

import mujoco
import numpy as np

from foresail.envs.randomization.config import Parameter
from foresail.envs.randomization.parameter_setters import UndoLog


class FrictionSetter:
    def __init__(
        self, model: mujoco.MjModel, qpos: np.ndarray | None, parameter: Parameter, ids: np.ndarray
    ) -> None:
        self._model, self._parameter = model, parameter
        self._is_selected = np.isin(np.arange(model.ngeom), ids)
        self.nominal = model.geom_friction[ids, 0]
        explicit = np.stack([model.pair_geom1, model.pair_geom2], axis=1)
        is_changed = self._is_selected[explicit].any(axis=1) & (model.pair_dim > 1)
        self._explicit_ids, self._explicit_pairs = np.flatnonzero(is_changed), explicit[is_changed]
        self._pairs = pairs = _find_frictional_pairs(model, explicit)
        """[P, 2]: the geoms that can collide with friction, apart from explicit pairs."""
        self._is_changed = self._is_selected[pairs].any(axis=1)
        if not self._is_changed.any() and not is_changed.any():
            parameter.reject_without_effect(
                "the geom has no contact with friction. Name a geom that collides, or set condim=3 "
                "in the model."
            )
        else:
            contacts = _mix(model, pairs[self._is_changed], model.geom_friction[:, 0])
            parameter.require_nonzero(np.append(contacts, model.pair_friction[is_changed, 0]))
        self._supports = _find_supports(model, qpos, pairs, ids)

    def _compute_targets(
        self, pairs: np.ndarray, friction: np.ndarray, sample: float
    ) -> np.ndarray:
        """Return the new `friction` [P, K] of `pairs`, each of which has a selected geom."""
        if self._parameter.mode != "value":
            return self._parameter.apply(friction, sample).clip(0)
        # The value is the geom's own coefficient, and its contacts change in proportion.
        own = (self._model.geom_friction[pairs, 0] * self._is_selected[pairs]).max(1)[:, None]
        ratios = np.divide(friction, own, out=np.ones_like(friction), where=own > 0)
        return sample * ratios + friction * (own == 0)

    def apply(self, sample: float, log: UndoLog) -> None:
        model, pairs, is_changed = self._model, self._pairs, self._is_changed
        explicit = model.pair_friction[self._explicit_ids]
        explicit[:, :2] = self._compute_targets(self._explicit_pairs, explicit[:, :2], sample)
        log.set_items(model.pair_friction, self._explicit_ids, explicit)
        friction = model.geom_friction[:, 0]
        targets = _mix(model, pairs, friction)
        targets[is_changed, None] = self._compute_targets(
            pairs[is_changed], targets[is_changed, None], sample
        )
        # Where three geoms can all collide, there may be no solution. A priority gives all of a
        # geom's contacts one friction, so if their targets differ, it is better to solve only for
        # the contact with its support and for the contacts that must not change.
        solution = _solve_coefficients(model, pairs, targets)
        indices = list(self._supports.values())
        overrides = np.zeros(model.ngeom)
        overrides[list(self._supports)] = targets[indices]
        is_uniform = np.allclose(overrides[pairs[is_changed]].max(axis=1), targets[is_changed])
        if solution is None and not is_uniform:
            is_required = ~is_changed
            is_required[indices] = True
            solution = _solve_coefficients(model, pairs[is_required], targets[is_required])
        if solution is None:
            self._override_supports(targets, log)
        else:
            ids = np.flatnonzero(solution != friction)
            log.set_items(friction, ids, solution[ids])

    def _override_supports(self, targets: np.ndarray, log: UndoLog) -> None:
        """Give each selected geom priority, with the parameters of the contact with its support."""
        model, ids = self._model, np.array(list(self._supports))
        indices = list(self._supports.values())
        contacts = [_make_contact(model, pair) for pair in self._pairs[indices]]
        friction = np.array([contact.friction[1:4] for contact in contacts])
        friction[:, 0] = targets[indices]
        log.set_items(model.geom_friction, ids, friction)
        log.set_items(model.geom_condim, ids, [contact.dim for contact in contacts])
        log.set_items(model.geom_solref, ids, [contact.solref for contact in contacts])
        log.set_items(model.geom_solimp, ids, [contact.solimp for contact in contacts])
        log.set_items(model.geom_priority, ids, model.geom_priority.max() + 1)


@functools.cache
def _compile_two_spheres() -> mujoco.MjModel:
    sphere = '<geom size="1"/>'
    bodies = f'<worldbody>{sphere}<body pos="0 0 1"><freejoint/>{sphere}</body></worldbody>'
    return mujoco.MjModel.from_xml_string(f'<mujoco><size memory="100K"/>{bodies}</mujoco>')


def _make_contact(model: mujoco.MjModel, pair: np.ndarray) -> mujoco.MjContact:
    """Let MuJoCo mix the parameters of two geoms, because its rules differ between releases."""
    spheres = copy.copy(_compile_two_spheres())
    for name in ("friction", "condim", "solref", "solimp", "solmix", "priority"):
        if hasattr(model, f"geom_{name}"):
            getattr(spheres, f"geom_{name}")[:] = getattr(model, f"geom_{name}")[pair]
    if hasattr(model.opt, "solmix"):
        spheres.opt.solmix = model.opt.solmix
    data = mujoco.MjData(spheres)
    mujoco.mj_fwdPosition(spheres, data)
    return copy.copy(data.contact[0])


def _find_deciders(model: mujoco.MjModel, pairs: np.ndarray) -> np.ndarray:
    """Return [P, 2]: whether each geom's priority is at least its partner's."""
    return model.geom_priority[pairs] >= model.geom_priority[pairs[:, ::-1]]


def _mix(model: mujoco.MjModel, pairs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each pair's friction or `condim`, from the `values` of all geoms."""
    return (values[pairs] * _find_deciders(model, pairs)).max(axis=1)


def _solve_coefficients(
    model: mujoco.MjModel, pairs: np.ndarray, targets: np.ndarray
) -> np.ndarray | None:
    """Return coefficients, close to the model's, that give `pairs` their `targets`, if any do."""
    is_decider, limits = _find_deciders(model, pairs), np.full(model.ngeom, np.inf)
    np.minimum.at(limits, pairs, np.where(is_decider, targets[:, None], np.inf))
    solution = np.minimum(model.geom_friction[:, 0], limits)
    is_too_low = _mix(model, pairs, solution) < targets
    raised = pairs[is_too_low[:, None] & is_decider & (limits[pairs] == targets[:, None])]
    solution[raised] = limits[raised]
    return solution if np.allclose(_mix(model, pairs, solution), targets) else None


def _find_frictional_pairs(model: mujoco.MjModel, explicit: np.ndarray) -> np.ndarray:
    can_collide = (model.geom_contype[:, None] & model.geom_conaffinity) != 0
    can_collide |= can_collide.T
    can_collide[*explicit.T] = can_collide[*explicit.T[::-1]] = False
    bodies = model.body_weldid[model.geom_bodyid]
    pairs = np.argwhere(can_collide & (bodies[:, None] < bodies))
    return pairs[_mix(model, pairs, model.geom_condim) > 1]


def _find_supports(
    model: mujoco.MjModel, qpos: np.ndarray | None, pairs: np.ndarray, ids: np.ndarray
) -> dict[int, int]:
    """Map each geom to the index of its pair with the nearest geom, a static one if possible."""
    data = mujoco.MjData(model)
    data.qpos = model.qpos0 if qpos is None else qpos
    mujoco.mj_kinematics(model, data)
    is_moving = model.body_dofnum[model.body_weldid[model.geom_bodyid]] > 0

    def rank_pair(index: int) -> tuple[bool, float]:
        distance = mujoco.mj_geomDistance(model, data, *pairs[index], 10.0, None)
        return is_moving[pairs[index]].all(), distance

    candidates = {int(geom): np.flatnonzero((pairs == geom).any(axis=1)) for geom in ids}
    return {geom: min(x.tolist(), key=rank_pair) for geom, x in candidates.items() if len(x)}
