"""Writes the statements that give element `i` of a kernel's output `y`, from `x0`, `x1` and on.

Every index is a sum of multiples of the loops' indices, so views cost nothing and a dense walk
comes out as plain `x0[i]`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import scalars
from .errors import UnsuitedError
from .graph import TYPES, Node, Shape, without_units
from .schedule import Kernel

# Repeated shifts of one value, as in a stencil, multiply them.
MAX_STATEMENTS = 4096

# A factor for each axis of the loops, and then a constant.
Index = tuple[int, ...]


def write(kernel: Kernel, target: str) -> list[str]:
    root = kernel[-1]
    if root.op != "reduce":
        writer = _Writer(kernel, target, root.shape, {"i": range(len(root.shape))})
        result = writer.value(len(kernel) - 1, writer.whole)
        return [*writer.lines, _store(root, result)]

    combine, axes, span = root.detail
    shape = kernel[root.operands[0]].shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    parts, each, count = root.shape[0], math.prod(root.shape[1:]), math.prod(shape[a] for a in axes)
    writer = _Writer(kernel, target, shape, {"o": kept, "r": axes})
    term = writer.value(root.operands[0], writer.whole)
    joined = scalars.expression(combine, root.dtype, ["total", term], target)
    # A sum starts from 0, and anything else from its first term.
    if combine != "add":
        joined = f"r == first ? {term} : ({joined})"
    bounds = f"o = i, first = 0, end = {count}"
    if parts > 1:
        bounds = f"o = i % {each}, first = i / {each} * {span}, end = "
        bounds += f"first + {span} < {count} ? first + {span} : {count}"
    return [
        f"const index_t {bounds};",
        f"{_declared(root.dtype)} total = {_converted('0', root.dtype)};",
        "for (index_t r = first; r < end; ++r) {",
        *writer.lines,
        f"total = {joined};",
        "}",
        _store(root, "total"),
    ]


def in_memory(dtype: np.dtype[Any]) -> str:
    return "u8_t" if dtype.kind == "b" else f"{TYPES[dtype]}_t"


def _declared(dtype: np.dtype[Any]) -> str:
    return {"b": "bool", "f": f"precise {in_memory(dtype)}"}.get(dtype.kind, in_memory(dtype))


def _converted(text: str, dtype: np.dtype[Any]) -> str:
    return f"to_bool({text})" if dtype.kind == "b" else f"{TYPES[dtype]}({text})"


def _store(root: Node, result: str) -> str:
    return f"y[i] = u8({result});" if root.dtype.kind == "b" else f"y[i] = {result};"


class _Writer:
    def __init__(
        self, kernel: Kernel, target: str, shape: Shape, counters: dict[str, Sequence[int]]
    ) -> None:
        """Each of `counters` runs over its axes of `shape`, in row-major order."""
        self._kernel, self._target, self._shape, self._counters = kernel, target, shape, counters
        self._names: dict[tuple[int, tuple[Index, ...]], str] = {}
        self.lines: list[str] = []
        self.whole = tuple(
            tuple(int(axis == other and extent > 1) for other in range(len(shape) + 1))
            for axis, extent in enumerate(shape)
        )

    def value(self, place: int, at: tuple[Index, ...]) -> str:
        """The name of a variable that holds that element of the node."""
        node = self._kernel[place]
        if node.op == "view":
            moved = (self._sum([(at[f], step)] if step else [], s) for f, step, s in node.detail)
            return self.value(node.operands[0], tuple(moved))
        if node.op == "reshape":
            return self.value(node.operands[0], self._before_reshape(node, at))
        if (place, at) not in self._names:
            text = self._expression(node, at)
            if len(self.lines) == MAX_STATEMENTS:
                raise UnsuitedError(f"a kernel would have over {MAX_STATEMENTS} statements")
            name = self._names[place, at] = f"v{len(self._names)}"
            self.lines.append(f"{_declared(node.dtype)} {name} = {text};")
        return self._names[place, at]

    def _before_reshape(self, node: Node, at: tuple[Index, ...]) -> tuple[Index, ...]:
        shape, zero = self._kernel[node.operands[0]].shape, self._sum([])
        if without_units(shape) == without_units(node.shape):
            rest = (index for index, extent in zip(at, node.shape, strict=True) if extent != 1)
            return tuple(zero if extent == 1 else next(rest) for extent in shape)
        # The operand is in memory, where its last index can run on through all the elements.
        return (*[zero] * (len(shape) - 1), self._flat(node.shape, at))

    def _expression(self, node: Node, at: tuple[Index, ...]) -> str:
        if node.op == "input":
            address = self._flat(node.shape, at)
            ends = [factor * (n - 1) for factor, n in zip(address, self._shape, strict=False)]
            low, high = (address[-1] + sum(end(0, x) for x in ends) for end in (min, max))
            text = self._text(address)
            if low < 0 or high >= node.size:
                text = f"within({text}, {node.size - 1})"
            return _converted(f"x{node.detail}[{text}]", node.dtype)
        if node.op in ("literal", "position"):
            text = str(node.detail) if node.op == "literal" else self._text(at[0])
            return _converted(text, node.dtype)
        operands = [self.value(each, at) for each in node.operands]
        if node.op == "cast":
            return _converted(operands[0], node.dtype)
        if node.op == "where":
            return "{} ? {} : {}".format(*operands)
        dtype = self._kernel[node.operands[0]].dtype
        return scalars.expression(node.op, dtype, operands, self._target)

    def _sum(self, terms: Sequence[tuple[Index, int]], constant: int = 0) -> Index:
        total = [sum(index[i] * by for index, by in terms) for i in range(len(self._shape) + 1)]
        return (*total[:-1], total[-1] + constant)

    def _flat(self, shape: Shape, at: tuple[Index, ...]) -> Index:
        return self._sum([(index, math.prod(shape[i + 1 :])) for i, index in enumerate(at)])

    def _text(self, index: Index) -> str:
        terms = [str(index[-1])]
        for counter, axes in self._counters.items():
            # Adjacent axes that the index walks as one: their factor and extent, inmost first.
            runs: list[tuple[int, int]] = []
            for axis in (axis for axis in reversed(axes) if self._shape[axis] > 1):
                if runs and index[axis] == runs[-1][0] * runs[-1][1]:
                    runs[-1] = runs[-1][0], runs[-1][1] * self._shape[axis]
                else:
                    runs.append((index[axis], self._shape[axis]))
            inner = 1
            for number, (factor, extent) in enumerate(runs, 1):
                wrap = f" % {extent}" if number < len(runs) else ""
                if factor:
                    terms.append(f"{counter} / {inner}{wrap} * ({factor})")
                inner *= extent
        return " + ".join(terms)
