"""Reducing a converted graph to the plain operators that embedded toolchains take.

The converter computes every shape from the batch size, and broadcasts explicitly. Running the graph
with two batch sizes shows which of that is constant or has no effect.
"""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common
import onnxruntime

_BATCH_SIZES = (2, 3)
_BROADCASTING_OPERATORS = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Where", "And", "Or"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}
_END = np.iinfo(np.int64).max

type Samples = dict[str | None, list[np.ndarray]]
"""For each value by name, the array that it holds with each batch size."""


def simplify_model(model: onnx.ModelProto) -> onnx.ModelProto:
    graph_model, samples = ir.from_proto(model), _sample_values(model)
    for node in list(graph_model.graph):
        if node.op_type in ("Reshape", "Slice"):
            _fix_shape_inputs(node, samples)
        is_redundant = _has_no_effect(node, samples) or _is_implicit_broadcast(node, samples)
        if is_redundant and (source := node.inputs[0]) is not None:
            node.outputs[0].replace_all_uses_with(source)
        elif node.op_type == "Einsum" and _is_matrix_product(
            node.attributes["equation"].as_string()
        ):
            node.op_type = "MatMul"
            node.attributes.clear()
    onnx_ir.passes.common.RemoveUnusedNodesPass()(graph_model)
    return _fold_constants(ir.to_proto(graph_model))


def _make_session(
    model: onnx.ModelProto, level: onnxruntime.GraphOptimizationLevel, out: str = ""
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, out
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _sample_values(model: onnx.ModelProto) -> Samples:
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    names = [name for node in model.graph.node for name in node.output if name]
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = _make_session(exposed, onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL)
    constants = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    runs = []
    for size in _BATCH_SIZES:
        inputs = {
            x.name: np.zeros(
                (size, *(axis.dim_value for axis in x.type.tensor_type.shape.dim[1:])),
                onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type),
            )
            for x in model.graph.input
        }
        runs.append(constants | inputs | dict(zip(names, session.run(names, inputs), strict=True)))
    return {name: [run[name] for run in runs] for name in runs[0]}


def _get_shapes(value: ir.Value | None, samples: Samples) -> Sequence[tuple[int, ...]]:
    return [array.shape for array in samples[getattr(value, "name", None)]]


def _fix_shape_inputs(node: ir.Node, samples: Samples) -> None:
    """Replace the batch size with a placeholder in a shape, and with the axis's end in a slice."""
    index, placeholder = (1, -1) if node.op_type == "Reshape" else (2, _END)
    value = node.inputs[index]
    assert value is not None and node.graph is not None
    first, second = samples[value.name]
    varies = first != second
    is_batch_size = (first[varies] == _BATCH_SIZES[0]).all() and (
        second[varies] == _BATCH_SIZES[1]
    ).all()
    if varies.sum() > 1 or (node.op_type == "Slice" and not is_batch_size):
        return
    name, array = f"{node.outputs[0].name}_shape", np.where(varies, placeholder, first)
    if node.op_type == "Reshape" and 0 not in first:
        node.attributes.pop("allowzero", None)
        leading = [
            [x[:1] for x in _get_shapes(y, samples)] for y in (node.inputs[0], *node.outputs)
        ]
        if varies[:1].any() and leading[0] == leading[1]:
            array[0] = 0  # It copies the input's axis, whose name shape inference then keeps.
    constant = ir.val(name, const_value=ir.tensor(array, name=name))
    node.graph.register_initializer(constant)
    node.replace_input_with(index, constant)


def _has_no_effect(node: ir.Node, samples: Samples) -> bool:
    is_reshaping = node.op_type in ("Reshape", "Expand") and not node.outputs[0].is_graph_output()
    return is_reshaping and _get_shapes(node.inputs[0], samples) == _get_shapes(
        node.outputs[0], samples
    )


def _is_implicit_broadcast(node: ir.Node, samples: Samples) -> bool:
    """Whether `node` is an Expand whose consumers give the same shapes without it."""
    if node.op_type != "Expand" or node.outputs[0].is_graph_output():
        return False
    for consumer in node.outputs[0].consumers():
        if consumer.op_type not in _BROADCASTING_OPERATORS or consumer.graph is not node.graph:
            return False
        operands = [node.inputs[0] if x is node.outputs[0] else x for x in consumer.inputs]
        shapes = zip(*(_get_shapes(x, samples) for x in operands), strict=True)
        if [np.broadcast_shapes(*x) for x in shapes] != _get_shapes(consumer.outputs[0], samples):
            return False
    return True


def _is_matrix_product(equation: str) -> bool:
    return bool(re.fullmatch(r"(\w+)(\w),\2(\w)->\1\3", equation))


def _fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime's basic level uses only standard operators."""
    del model.graph.value_info[:]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        _make_session(model, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC, str(path))
        folded = onnx.load(path)
    folded.ClearField("opset_import")  # It lists all of ONNX Runtime's own domains.
    folded.opset_import.extend(model.opset_import)
    folded.ir_version = model.ir_version
    return folded
