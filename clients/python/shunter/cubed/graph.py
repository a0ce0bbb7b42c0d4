"""What one task computes, as a graph of few kinds of node. It holds no data, so equal graphs share
their kernels.

| `op`      | `detail`               | Is                                                          |
| input     | Its number             | Data from the host or a resident chunk                      |
| literal   | A number               | A scalar                                                    |
| position  |                        | 0, 1, 2 and so on                                           |
| view      | An Axis for each of the operand's | Where it strays outside the operand, any value   |
| reshape   |                        | The same elements in row-major order                        |
| reduce    | A Reduction            | Shaped [parts, *the other axes]                             |
| gemm      |                        | [g, m, k] @ [g, k, n]                                       |
| call      | A UserKernel's id      | Its output                                                  |
| any other |                        | A scalar operation on operands of its own shape             |
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .errors import Untraceable

# Kernels count in 32 bits, and round their grids up.
MAX_ELEMENTS = 2**31 - 2**20
MAX_NODES = 20_000

Shape = tuple[int, ...]
# An array's name, a block's coordinates, and a field or None.
Key = tuple[str, Shape, str | None]

TYPES = {np.dtype(bool): "bool"} | {
    np.dtype(code): f"{code[0]}{8 * int(code[1])}"
    for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8")
}


class Axis(NamedTuple):
    """The operand's index is `start + step * index[follows]`. With no step it follows nothing."""

    follows: int = 0
    step: int = 0
    start: int = 0


class Reduction(NamedTuple):
    """Each part combines `span` elements of `axes`, taken in row-major order."""

    combine: str
    axes: Shape
    span: int


class Node(NamedTuple):
    op: str
    dtype: np.dtype[Any]
    shape: Shape
    operands: tuple[int, ...] = ()
    detail: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Source(NamedTuple):
    """An input's data. Unless it is resident, `read` puts it in the array that it is given."""

    dtype: np.dtype[Any]
    shape: Shape
    read: Callable[..., object]
    # If it is a whole chunk, which may be resident.
    key: Key | None = None
    # What `read` takes after that array: an iterator over the data of these.
    parts: tuple["Source", ...] | None = None


class Graph:
    """Nodes come after their operands, and are known by their places."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.sources: list[Source] = []
        # Of arrays that the function made on the host, which last as long as this does.
        self.held_bytes = 0
        # Of the largest chunk that is read only to be sliced.
        self.read_bytes = 0
        # Results of argmax and argmin, not yet widened, each with the extent that it indexes.
        self.found: set[tuple[int, int]] = set()
        # Why a step could not be traced. A function that catches the error goes on down a path that
        # it would not take with real arrays.
        self.failure: str | None = None
        self._places: dict[Node, int] = {}
        self._chunks: dict[Key, int] = {}

    def add(self, node: Node) -> int:
        if node not in self._places:
            if node.size > MAX_ELEMENTS:
                raise Untraceable(f"a value has over {MAX_ELEMENTS} elements")
            if len(self.nodes) == MAX_NODES:
                raise Untraceable(f"it has over {MAX_NODES} steps")
            self._places[node] = len(self.nodes)
            self.nodes.append(node)
        return self._places[node]

    def input(self, source: Source) -> int:
        if source.key is not None and source.key in self._chunks:
            return self._chunks[source.key]
        place = self.add(Node("input", source.dtype, source.shape, (), len(self.sources)))
        self.sources.append(source)
        if source.key is not None:
            self._chunks[source.key] = place
        return place


def stored(nodes: Sequence[Node], place: int) -> int:
    """The node whose memory holds this one's elements."""
    return nodes[place].operands[0] if nodes[place].op == "reshape" else place


def without_units(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)
