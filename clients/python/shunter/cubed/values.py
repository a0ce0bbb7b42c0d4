"""Builds a graph from whole-array steps. NumPy's rules for types are left to the caller."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .errors import Untraceable
from .graph import TYPES, Axis, Graph, Node, Reduction, Shape, Source, stored

# The most elements that one thread combines. A longer reduction takes several passes, which keeps
# sums accurate, a GPU busy, and loops within lavapipe's limit.
SPAN = 256


class Value(NamedTuple):
    graph: Graph
    place: int

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.place]

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.node.dtype


def make(
    op: str, dtype: DTypeLike, shape: Sequence[int], operands: Sequence[Value], detail: Any = None
) -> Value:
    graph = operands[0].graph
    if any(each.graph is not graph for each in operands):
        raise Untraceable("it keeps a block from one task to the next")
    places = tuple(each.place for each in operands)
    node = Node(op, np.dtype(dtype), tuple(map(int, shape)), places, detail)
    for each in (node, *(operand.node for operand in operands)):
        if each.dtype not in TYPES and op != "call":
            raise Untraceable(f"kernels have no {each.dtype}")
    return Value(graph, graph.add(node))


def from_host(graph: Graph, array: NDArray[Any]) -> Value:
    """It becomes an input, so that no kernel depends on its values."""
    repeats = tuple(slice(None) if stride else slice(1) for stride in array.strides)
    # A copy, since the function may go on to change it.
    data = np.array(array[(*repeats, ...)])
    graph.held_bytes += data.nbytes
    source = Source(data.dtype, data.shape, lambda out: np.copyto(out, data))
    return broadcast(Value(graph, graph.input(source)), array.shape)


def literal(graph: Graph, number: int, dtype: DTypeLike) -> Value:
    return Value(graph, graph.add(Node("literal", np.dtype(dtype), (), (), number)))


def positions(graph: Graph, shape: Shape, axis: int) -> Value:
    """Each element's index along `axis`. Lavapipe would miscompare it if it were widened."""
    line = Value(graph, graph.add(Node("position", np.dtype(np.int32), (shape[axis],))))
    return view(line, shape, [Axis(axis, 1)])


def view(value: Value, shape: Sequence[int], axes: Sequence[Axis]) -> Value:
    if tuple(shape) == value.shape and list(axes) == [Axis(i, 1) for i in range(len(shape))]:
        return value
    return make("view", value.dtype, shape, [value], tuple(axes))


def broadcast(value: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    if value.shape == shape:
        return value
    if np.broadcast_shapes(value.shape, shape) != shape:
        raise ValueError(f"cannot broadcast {value.shape} to {shape}")
    added = len(shape) - len(value.shape)
    return view(
        value, shape, [Axis() if n == 1 else Axis(added + i, 1) for i, n in enumerate(value.shape)]
    )


def reshape(value: Value, shape: Sequence[int]) -> Value:
    whole = Value(value.graph, stored(value.graph.nodes, value.place))
    return whole if whole.shape == tuple(shape) else make("reshape", value.dtype, shape, [whole])


def transpose(value: Value, order: Sequence[int]) -> Value:
    axes = [Axis(list(order).index(i), 1) for i in range(len(value.shape))]
    return view(value, [value.shape[i] for i in order], axes)


def along(value: Value, axis: int, start: int, extent: int) -> Value:
    """That range of one axis, which may reach outside the value."""
    shape = [extent if i == axis else n for i, n in enumerate(value.shape)]
    axes = [Axis(i, 1, start * (i == axis)) for i in range(len(shape))]
    if value.shape[axis] == 1:
        axes[axis] = Axis()
    return view(value, shape, axes)


def scalar(op: str, dtype: DTypeLike, *operands: Value) -> Value:
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    return make(op, dtype, shape, [broadcast(each, shape) for each in operands])


def cast(value: Value, dtype: DTypeLike) -> Value:
    return value if value.dtype == dtype else scalar("cast", dtype, value)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    """The parts have one type, and agree on the other axes."""
    result, *others = [part for part in parts if part.shape[axis]] or parts[:1]
    for part in others:
        start = result.shape[axis]
        total = start + part.shape[axis]
        before, after = along(result, axis, 0, total), along(part, axis, -start, total)
        index = positions(part.graph, before.shape, axis)
        early = scalar("less", bool, index, literal(part.graph, start, np.int32))
        result = scalar("where", part.dtype, early, before, after)
    return result


def reduce(combine: str, value: Value, axes: Sequence[int]) -> Value:
    """Leaves an extent of 1 on each of `axes`."""
    result = [1 if i in axes else n for i, n in enumerate(value.shape)]
    axes = sorted(axis for axis in axes if value.shape[axis] != 1)
    count = math.prod(value.shape[axis] for axis in axes)
    if count == 0:
        identity = getattr(np, combine).identity
        if identity is None:
            raise ValueError(f"there is no {combine} of nothing")
        # As a literal, a Vulkan driver would fold 0 / 0 to 0.
        return broadcast(from_host(value.graph, np.array(identity).astype(value.dtype)), result)
    if count == 2:  # As when Cubed joins two partial results. This way needs no kernel of its own.
        return scalar(combine, value.dtype, *(along(value, axes[0], i, 1) for i in (0, 1)))
    kept = [n for i, n in enumerate(value.shape) if i not in axes]
    while count > 1:
        detail = Reduction(combine, tuple(axes), min(count, SPAN))
        count = -(-count // SPAN)
        value, axes = make("reduce", value.dtype, [count, *kept], [value], detail), [0]
    return reshape(value, result)


def product(a: Value, b: Value) -> Value:
    """[g, m, k] @ [g, k, n], in one type."""
    (g, m, k), n = a.shape, b.shape[2]
    if a.dtype.kind == "f" and k:
        return make("gemm", a.dtype, [g, m, n], [a, b])
    terms = scalar("multiply", a.dtype, reshape(a, [g, m, k, 1]), reshape(b, [g, 1, k, n]))
    return reshape(reduce("add", terms, [2]), [g, m, n])
