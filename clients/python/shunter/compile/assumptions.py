"""Refuses a model whose export took for granted what the declared ranges do not promise."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from . import expression
from .dimensions import Point, Ranges
from .errors import CompileError, unsupported
from .graph import aten, calls, value

# Each dimension is tried at this many of its first values, and at the corners of the ranges.
_MOST_VALUES = 2048


def check(program: Any, names: Mapping[Any, str], ranges: Ranges, example: Point) -> None:
    """`program` is as it was exported, and `names` gives the dimension of each of its symbols."""
    _check_squeezes(program.graph, names, ranges)
    _check_assertions(program.graph, names, ranges, example)
    if program._guards_code:
        _check_guards(program, names, ranges, example)


def _size(size: Any, names: Mapping[Any, str], point: Point) -> int:
    if isinstance(size, int):
        return size
    return int(expression.evaluate(expression.write(size.node.expr, names), point))


def _check_squeezes(graph: Any, names: Mapping[Any, str], ranges: Ranges) -> None:
    least = {name: max(low, 1) for name, (low, _) in ranges.items()}
    for node in calls(graph, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims):
        shape = value(node.args[0]).shape
        axes = node.args[1] if len(node.args) > 1 else range(len(shape))
        for axis in ([axes] if isinstance(axes, int) else axes) if shape else ():
            size = shape[axis]
            varies = isinstance(size, torch.SymInt) and size.node.expr.free_symbols
            if varies and _size(size, names, least) == 1:
                raise unsupported(
                    node.target,
                    f"it drops axis {axis} only when {expression.write(size.node.expr, names)} is "
                    "1, and a module's ranks are fixed. Name the other axes, or use flatten",
                )


def _check_assertions(graph: Any, names: Mapping[Any, str], ranges: Ranges, example: Point) -> None:
    claims = [value(node.args[0]) for node in calls(graph, aten._assert_scalar.default)]
    for text in {expression.write(c.node.expr, names) for c in claims if c is not True}:
        for point in _points(ranges, example):
            if not expression.evaluate(text, point):
                raise _other_shapes(point, f"it needs {text}")


def _other_shapes(point: Point, why: object) -> CompileError:
    where = ", ".join(f"{name}={size}" for name, size in point.items())
    return CompileError(f"the model was exported for other shapes than {where}: {why}")


def _check_guards(program: Any, names: Mapping[Any, str], ranges: Ranges, example: Point) -> None:
    guards = program.module()._guards_fn
    nodes = program.graph.find_nodes(op="placeholder")
    specs = zip(nodes, program.graph_signature.input_specs, strict=True)
    inputs = [value(node) for node, spec in specs if spec.kind == InputKind.USER_INPUT]

    def sized(given: Any, point: Point) -> Any:
        if not isinstance(given, torch.Tensor):
            return given
        return torch.empty([_size(size, names, point) for size in given.shape], device="meta")

    for point in _points(ranges, example):
        try:
            guards(*(sized(given, point) for given in inputs))
        except AssertionError as error:
            raise _other_shapes(point, error) from error


def _points(ranges: Ranges, example: Point) -> Iterator[Point]:
    # An export always assumes that sizes are at least 2.
    bounds = {name: (min(max(low, 2), high), high) for name, (low, high) in ranges.items()}
    for name, (low, high) in bounds.items():
        for size in range(low, min(high + 1, low + _MOST_VALUES)):
            yield example | {name: size}
    for corner in itertools.islice(itertools.product(*bounds.values()), _MOST_VALUES):
        yield dict(zip(bounds, corner, strict=True))
