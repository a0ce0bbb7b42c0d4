"""Keeps IREE from taking on trust a declared shape that an input's values could contradict.

Given the shape of a `Reshape`'s result, it never looks at the sizes that the caller passes. So
where a rule is known, those operands become further outputs, which each call checks against the
declared shape. Elsewhere the declaration is taken away, and IREE has to work the shape out.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from onnx import TensorProto, helper

from ..errors import unsupported
from . import onnx_rewrites
from .arithmetic import Number
from .onnx_shape_rules import RULES, SHAPING, Use
from .source import Guard

_MAX_ELEMENTS = 16
_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_REALS = (TensorProto.FLOAT, TensorProto.DOUBLE)


def guard(graph: Any) -> list[Guard]:
    """The graph has its shapes inferred. Each guard's operands are added to its outputs."""
    values = {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
    values |= {
        weight.name: helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        for weight in graph.initializer
    }
    # The tensors whose elements, and those whose shapes, depend on the inputs' elements.
    data, unsized = {value.name for value in graph.input}, set[str]()
    guards = []
    pending = list(reversed(graph.node))
    del graph.node[:]
    while pending:
        node = pending.pop()
        if node.op_type == "Range" and _is_shaped_by(node, data) and _is_real(node, values):
            pending += reversed(_count_in_integers(node))
            continue
        graph.node.append(node)
        inner = [each for held in node.attribute for each in onnx_rewrites.nodes(held.g)]
        for each in inner:
            if _is_shaped_by(each, data):
                raise unsupported(each.name, "within a graph, its shape depends on data")
            _follow(each, each.input, data, unsized)
        operands = [name for each in (node, *inner) for name in each.input]
        _follow(node, operands, data, unsized)
        if not unsized.isdisjoint(operands) and node.op_type not in ("Shape", "Size"):
            unsized.update(node.output)
        elif _is_shaped_by(node, data):
            if found := _make_guard(graph, node, values):
                guards.append(found)
            else:
                unsized.update(node.output)
    for value in (*graph.value_info, *graph.output):
        for axis in value.type.tensor_type.shape.dim if value.name in unsized else ():
            axis.Clear()
    return guards


def _follow(node: Any, operands: Sequence[str], data: set[str], unsized: set[str]) -> None:
    sources = unsized if node.op_type in ("Shape", "Size") else data
    if not sources.isdisjoint(operands):
        data.update(node.output)


def _shaping(node: Any) -> list[str]:
    """An absent operand has an empty name."""
    places = () if node.domain else SHAPING.get(node.op_type, ())
    return [node.input[place] if place < len(node.input) else "" for place in places]


def _is_shaped_by(node: Any, data: set[str]) -> bool:
    return not data.isdisjoint(filter(None, _shaping(node)))


def _is_real(node: Any, values: dict[str, Any]) -> bool:
    result = values.get(node.output[0])
    return result is not None and result.type.tensor_type.elem_type in _REALS


def _count_in_integers(node: Any) -> list[Any]:
    """In place of a `Range`, since a module works out sizes from integers alone."""
    (start, limit, step), nodes = node.input, list[Any]()

    def add(kind: str, *operands: str, **attributes: Any) -> str:
        name = f"shunter range {len(nodes)} {node.output[0]}"
        nodes.append(helper.make_node(kind, operands, [name], node.name, **attributes))
        return name

    zero, one = add("Constant", value_int=0), add("Constant", value_int=1)
    count = add(
        "Cast", add("Ceil", add("Div", add("Sub", limit, start), step)), to=TensorProto.INT64
    )
    places = add("CastLike", add("Range", zero, add("Max", count, zero), one), start)
    distances = add("Mul", places, step)
    return [*nodes, helper.make_node("Add", [distances, start], node.output, node.name)]


def _fixed_shape(value: Any) -> list[int] | None:
    if value is None or not value.type.tensor_type.HasField("shape"):
        return None
    axes = value.type.tensor_type.shape.dim
    return [axis.dim_value for axis in axes] if all(a.HasField("dim_value") for a in axes) else None


def _make_guard(graph: Any, node: Any, values: dict[str, Any]) -> Guard | None:
    before, after = (_fixed_shape(values.get(names[0])) for names in (node.input, node.output))
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    stretches = attributes.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    if node.op_type not in RULES or before is None or after is None or not stretches:
        return None
    counts, operands = [], []
    for name in _shaping(node):
        shape = _fixed_shape(values.get(name)) if name else [0]
        if shape is None or math.prod(shape) > _MAX_ELEMENTS:
            return None
        counts.append(math.prod(shape))
        if counts[-1] > 0:
            if values[name].type.tensor_type.elem_type not in _INTEGERS:
                return None
            operands.append(values[name])
    for operand in operands:
        output = graph.output.add()
        output.CopyFrom(operand)
        output.name = f"shunter operand {len(graph.output)}"
        graph.node.append(helper.make_node("Identity", [operand.name], [output.name], node.name))
    rule = functools.partial(RULES[node.op_type], Use(attributes, before, after))

    def check(elements: Sequence[list[Number]]) -> Iterable[Number]:
        rest = iter(elements)
        return rule(*(next(rest) if count else [] for count in counts))

    return Guard(len(operands), check, f"{node.name}: it cannot give the declared shape {after}")
