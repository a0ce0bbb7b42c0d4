"""Changes an ONNX model into one that IREE compiles rightly and well."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import onnx
import onnx.inliner
from onnx import TensorProto, helper

from ..errors import unsupported
from . import onnx_faults

Names = Callable[[], str]


def apply(model: Any) -> Any:
    """The result has its shapes inferred."""
    model = _infer(onnx.inliner.inline_local_functions(model) if model.functions else model)
    for node in nodes(model.graph):
        # Each becomes the location of what is made from the node, and so names it in errors.
        name = re.sub(r"[^\w/.:-]", "_", node.name, flags=re.ASCII)[:200]
        node.name = f"{node.op_type} at {name}" if name else node.op_type
    model = _use_definitions(model)
    names = (f"shunter rewrite {number}" for number in itertools.count())
    _rewrite(model.graph, {}, names.__next__)
    return _infer(model)


def nodes(graph: Any) -> Iterator[Any]:
    """At any depth."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def _use_definitions(model: Any) -> Any:
    kinds = sorted({n.op_type for n in nodes(model.graph) if onnx_faults.needs_definition(n)})
    if not kinds:
        return model
    own = {node.name for node in nodes(model.graph)}
    model = onnx.inliner.inline_selected_functions(model, [("", k) for k in kinds], False, True)
    for node in (each for each in nodes(model.graph) if each.name not in own):
        node.name = f"{node.op_type} within {' or '.join(kinds)}"
    return _infer(model)


def _infer(model: Any) -> Any:
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def _rewrite(graph: Any, outer: dict[str, Any], new_name: Names) -> None:
    types = outer | {
        weight.name: helper.make_tensor_type_proto(weight.data_type, weight.dims).tensor_type
        for weight in graph.initializer
    }
    types |= {v.name: v.type.tensor_type for v in (*graph.input, *graph.value_info, *graph.output)}
    rewritten = []
    for node in graph.node:
        if fault := onnx_faults.find(node, types):
            raise unsupported(node.name, f"IREE gets {fault} wrong")
        for attribute in (each for each in node.attribute if each.HasField("g")):
            _rewrite(attribute.g, types, new_name)
        operands = [types.get(name, onnx.TypeProto.Tensor()) for name in node.input]
        rewritten += _replace(node, operands, new_name)
    if len(rewritten) != len(graph.node):
        del graph.node[:]
        graph.node.extend(rewritten)


def _replace(node: Any, operands: list[Any], new_name: Names) -> list[Any]:
    match node.domain + node.op_type:
        case "MatMul" if len(operands[0].shape.dim) > len(operands[1].shape.dim) == 2:
            return _flatten_product(node, new_name)
        case "LpNormalization":
            return _keep_zeros(node, new_name)
        case "LRN" if operands[0].elem_type == TensorProto.FLOAT16:
            return _widen(node, new_name)
    return [node]


def _flatten_product(node: Any, new_name: Names) -> list[Any]:
    """IREE would copy the matrix for each item of the batch."""
    a, b = node.input
    rows, product, leading, columns, shape = (new_name() for _ in range(5))
    return [
        helper.make_node("Flatten", [a], [rows], node.name, axis=-1),
        helper.make_node("MatMul", [rows, b], [product], node.name),
        helper.make_node("Shape", [a], [leading], node.name, end=-1),
        helper.make_node("Shape", [b], [columns], node.name, start=1),
        helper.make_node("Concat", [leading, columns], [shape], node.name, axis=0),
        helper.make_node("Reshape", [product, shape], node.output, node.name),
    ]


def _keep_zeros(node: Any, new_name: Names) -> list[Any]:
    """IREE would divide a vector of zeros by its norm."""
    (x,), (y,), negated, is_zero = node.input, node.output, new_name(), new_name()
    node.output[0] = new_name()
    return [
        node,
        helper.make_node("Neg", [x], [negated], node.name),
        helper.make_node("Equal", [x, negated], [is_zero], node.name),
        helper.make_node("Where", [is_zero, x, node.output[0]], [y], node.name),
    ]


def _widen(node: Any, new_name: Names) -> list[Any]:
    """Its squares would overflow."""
    (x,), (y,) = node.input, node.output
    node.input[0], node.output[0] = new_name(), new_name()
    return [
        helper.make_node("Cast", [x], node.input, node.name, to=TensorProto.FLOAT),
        node,
        helper.make_node("Cast", node.output, [y], node.name, to=TensorProto.FLOAT16),
    ]
