"""Changes an ONNX graph, whose shapes have been inferred, into one that IREE compiles well."""

import itertools
from collections.abc import Callable
from typing import Any

import onnx
from onnx import helper


def apply(model: Any) -> Any:
    graph = model.graph
    ranks = {weight.name: len(weight.dims) for weight in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.HasField("shape"):
            ranks[value.name] = len(value.type.tensor_type.shape.dim)
    names = (f"shunter rewrite {number}" for number in itertools.count())
    nodes = []
    for node in graph.node:
        flat = node.op_type == "MatMul" and ranks.get(node.input[1]) == 2 < ranks.get(
            node.input[0], 0
        )
        nodes += _flatten_product(node, names.__next__) if flat else [node]
    if len(nodes) == len(graph.node):
        return model
    del graph.node[:]
    graph.node.extend(nodes)
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def _flatten_product(node: Any, new_name: Callable[[], str]) -> list[Any]:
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
