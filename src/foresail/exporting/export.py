"""Writing an ONNX file, once it has been shown to act as the policy does."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from foresail.backend.compile_cache import use_compile_cache
from foresail.core.errors import RunError, UsageError
from foresail.core.extras import import_extra, require_extra
from foresail.core.spaces import Leaf
from foresail.runs.files import write_atomically
from foresail.runs.policy import Policy
from foresail.runs.run import PolicySource, RunPath, get_policy

_BATCH_SIZE, _STEP_COUNT, _TOLERANCE = 32, 8, 1e-4


def export(
    policy: PolicySource,
    out: RunPath = "policy.onnx",
    *,
    sample: bool | None = None,
    probabilities: bool = False,
) -> Path:
    """Write a policy, or the one that a run delivers, as one ONNX file. It needs no environment.

    With `sample`, the file samples actions from an input `noise`. By default it does as the run
    recorded. With `probabilities`, it has a last output `action_probabilities`.
    """
    out = Path(out)
    if out.suffix.lower() != ".onnx":
        raise UsageError(f"The exported file's name must end in .onnx; got {out}.")
    policy = get_policy(policy).with_sampling(sample)
    if policy.notes.samples and not policy.agent.get_noise_size(policy.spec):
        raise UsageError(
            f"sample needs a stochastic policy, and this {policy.agent.name} has none."
        )
    runtime = import_extra("onnxruntime", "onnx")
    require_extra("jax2onnx", "onnx")
    from foresail.exporting import graph

    with use_compile_cache():  # On its first use, jax2onnx compiles dozens of its own examples.
        data = graph.build_model(policy, probabilities).SerializeToString()
    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    with jax.default_matmul_precision("highest"):  # A GPU otherwise multiplies in TF32.
        _verify_model(policy, functools.partial(session.run, None), probabilities)
    write_atomically(out, lambda file: file.write_bytes(data))
    return out


def _verify_model(
    policy: Policy, run_model: Callable[[dict], list[np.ndarray]], has_probabilities: bool = False
) -> None:
    """Compare on short episodes of random observations, distributed as those of training were."""
    from foresail.exporting import graph

    generator, actions = np.random.default_rng(0), policy.spec.actions
    signature, leaf_count = graph.get_inputs(policy), len(actions.leaves)
    apply_policy = jax.jit(functools.partial(graph.apply_policy, policy, has_probabilities))
    memory, mismatches = policy.initial_memory(_BATCH_SIZE), []
    for _ in range(_STEP_COUNT):
        inputs = {}
        for leaf, (name, (shape, dtype)) in itertools.zip_longest(policy.inputs, signature.items()):
            values: np.ndarray = generator.random((_BATCH_SIZE, *shape), np.float32)
            if dtype is np.bool_:
                values = values < 0.7
            elif leaf is not None:
                values = _sample_observations(policy, leaf, generator)
            inputs[name] = memory if (leaf, name) == (None, graph.MEMORY) else values.astype(dtype)
        actual, expected = run_model(inputs), jax.device_get(apply_policy(*inputs.values()))
        ours, theirs = (actions.unscale(actions.nest(x[:leaf_count])) for x in (expected, actual))
        is_close = (np.abs(ours - theirs) <= 2 * _TOLERANCE).all(axis=1)
        for pair in zip(actual[leaf_count:], expected[leaf_count:], strict=True):
            is_close &= np.isclose(*pair, atol=_TOLERANCE, equal_nan=True).all(axis=1)
        if policy.memory_width:
            memory = expected[leaf_count]
        mismatches.append(~is_close)
    # Rounding may break a near tie between discrete actions either way.
    is_discrete = any(leaf.is_integer for leaf in actions.leaves)
    if np.mean(mismatches) > 0.01 * is_discrete:
        raise RunError(
            f"The ONNX model differs from the policy on {np.mean(mismatches):.0%} of the test "
            "observations, so it was not written."
        )


def _sample_observations(policy: Policy, leaf: Leaf, generator: np.random.Generator) -> np.ndarray:
    shape = (_BATCH_SIZE, leaf.size)
    if leaf.kind == "categorical":
        return generator.integers(*leaf.bounds, shape, endpoint=True).reshape(-1, *leaf.shape)
    if leaf.kind == "image":
        low, high = np.clip(leaf.bounds, -255, 255)
        return generator.uniform(low, high, shape).reshape(-1, *leaf.shape)
    values = generator.standard_normal(shape, np.float32)
    if hasattr(policy.parameters, "normalizer"):
        values = policy.parameters.normalizer.restore(leaf, values)
    return np.asarray(values).reshape((-1, *leaf.shape))
