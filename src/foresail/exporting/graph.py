"""From a policy to an ONNX model whose inputs and outputs all have a free batch axis."""

import functools
import json
from typing import Any

import jax
import numpy as np
import onnx
from jax.interpreters.partial_eval import dce_jaxpr
from jax2onnx import to_onnx

from foresail.backend.runtime import take
from foresail.exporting.simplification import simplify_model
from foresail.runs.policy import Policy

MEMORY, MASK, NOISE, NEXT_MEMORY = "memory", "action_mask", "noise", "next_memory"
PROBABILITIES = "action_probabilities"
OPSET = 20

Signature = dict[str, tuple[tuple[int, ...], Any]]
"""For each input or output by name, its shape without the batch axis, and its type."""


def get_inputs(policy: Policy) -> Signature:
    """The observation's leaves come first, in the order of `policy.inputs`."""
    leaves: Signature = {}
    for leaf in policy.inputs:
        dtype = np.int64 if leaf.kind == "categorical" else leaf.stored_dtype
        leaves[leaf.name] = (
            leaf.shape,
            np.bool_ if leaf.name in policy.spec.mask_leaves else dtype,
        )
    extras: Signature = {}
    if policy.memory_width:
        extras[MEMORY] = ((policy.memory_width,), np.float32)
    if policy.requires_mask:
        extras[MASK] = ((policy.spec.actions.mask_size,), np.bool_)
    if policy.notes.samples:
        extras[NOISE] = ((policy.agent.get_noise_size(policy.spec),), np.float32)
    reserved = extras.keys() | get_outputs(policy, True).keys()
    return {f"observation/{x}" if x in reserved else x: form for x, form in leaves.items()} | extras


def apply_policy(policy: Policy, has_probabilities: bool, *inputs: jax.Array) -> list[jax.Array]:
    """The function that the file computes, from `get_inputs` to `get_outputs`."""
    observation = {
        leaf.name: values.astype(leaf.stored_dtype)
        for leaf, values in zip(policy.inputs, inputs, strict=False)
    }
    extras = dict(list(zip(get_inputs(policy), inputs, strict=True))[len(observation) :])
    arguments = (observation, extras.get(MEMORY), extras.get(MASK))
    action, memory = policy.compute_actions(*arguments, noise=extras.get(NOISE))
    outputs = policy.spec.actions.arrays(action) + [memory] * bool(policy.memory_width)
    return [*outputs, policy.compute_probabilities(*arguments)] if has_probabilities else outputs


def get_outputs(policy: Policy, has_probabilities: bool) -> Signature:
    outputs: Signature = {
        f"action/{leaf.name}" if leaf.path else "action": (leaf.shape, np.dtype(leaf.dtype).type)
        for leaf in policy.spec.actions.leaves
    }
    if policy.memory_width:
        outputs[NEXT_MEMORY] = ((policy.memory_width,), np.float32)
    if has_probabilities:
        outputs[PROBABILITIES] = ((policy.spec.actions.mask_size,), np.float32)
    return outputs


def build_model(policy: Policy, has_probabilities: bool = False) -> onnx.ModelProto:
    inputs, outputs = get_inputs(policy), get_outputs(policy, has_probabilities)

    def apply_to_one_row(*values: jax.Array) -> list[jax.Array]:
        return take(apply_policy(policy, has_probabilities, *take(values, None)), 0)

    # Traced first, so that the converter meets only JAX's own primitives and fixed shapes.
    examples = [
        jax.ShapeDtypeStruct(s, jax.dtypes.canonicalize_dtype(t)) for s, t in inputs.values()
    ]
    shapes = [jax.ShapeDtypeStruct(("batch", *x.shape), x.dtype) for x in examples]
    traced = jax.make_jaxpr(apply_to_one_row)(*examples)
    # Unused results include empty arrays, whose ONNX nodes are invalid.
    jaxpr, _ = dce_jaxpr(traced.jaxpr, [True] * len(outputs), instantiate=True)
    model = to_onnx(
        jax.vmap(functools.partial(jax.core.eval_jaxpr, jaxpr, traced.consts)),
        shapes,
        opset=OPSET,
        model_name="policy",
    )
    _declare_interface(model.graph, inputs, outputs)
    model = simplify_model(model)
    metadata = {
        "foresail": policy.run_config.to_json()["versions"]["foresail"],
        "agent": policy.agent.name,
        "inputs": json.dumps(list(inputs)),
        "outputs": json.dumps(list(outputs)),
        "action_repeat": str(policy.action_repeat),
        "observation_space": json.dumps([leaf.to_json() for leaf in policy.inputs]),
        "action_space": json.dumps([leaf.to_json() for leaf in policy.spec.actions.leaves]),
        "preprocessing": json.dumps(policy.run_config.preprocessing),
    }
    onnx.helper.set_model_props(model, metadata)
    onnx.checker.check_model(model)
    return model


def _declare_interface(graph: onnx.GraphProto, inputs: Signature, outputs: Signature) -> None:
    """Give the inputs and outputs their public names and types, through a cast on each."""

    def make_value_info(name: str, shape: tuple[int, ...], dtype: Any) -> onnx.ValueInfoProto:
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return onnx.helper.make_tensor_value_info(name, kind, ["batch", *shape])

    for end, (name, form) in zip(graph.input, inputs.items(), strict=True):
        to = end.type.tensor_type.elem_type
        graph.node.insert(0, onnx.helper.make_node("Cast", [name], [end.name], to=to))
        end.CopyFrom(make_value_info(name, *form))
    for end, (name, form) in zip(graph.output, outputs.items(), strict=True):
        inner = end.name
        end.CopyFrom(make_value_info(name, *form))
        to = end.type.tensor_type.elem_type
        graph.node.append(onnx.helper.make_node("Cast", [inner], [name], to=to))
