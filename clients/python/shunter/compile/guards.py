"""Proves that every shape in the declared ranges has a program that is valid for it.

While it compiles, Inductor makes choices from the example's sizes (32-bit indices, say) and records
each as a guard. torch.compile compiles again when a guard fails at run time. A module cannot, so
the compiler looks for such shapes beforehand.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from . import expression
from .dimensions import Point, Ranges, describe
from .errors import CompileError

# Ranges with no more points than this are tried point by point, and larger ones are halved.
_ENUMERATED_POINTS = 2**20
_MAX_PIECES = 2048


@dataclasses.dataclass(frozen=True)
class Condition:
    """SymPy guards, all of which must hold, over the symbols in `names`."""

    guards: Sequence[Any]
    names: Mapping[Any, str]

    def within(self, ranges: Ranges) -> "Condition":
        """Without the guards that interval arithmetic proves throughout `ranges`."""
        bounds = {symbol: ValueRanges(*ranges[name]) for symbol, name in self.names.items()}
        unproved = [guard for guard in self.guards if not bound_sympy(guard, bounds).lower]
        return Condition(unproved, self.names)

    def text(self) -> str:
        return " && ".join(expression.write(guard, self.names) for guard in self.guards)


def find_uncovered(conditions: Sequence[Condition], ranges: Ranges) -> Point | None:
    """A point of `ranges` at which none of the conditions holds, if there is one."""
    pieces = [ranges]
    for _ in range(_MAX_PIECES):
        if not pieces:
            return None
        piece = pieces.pop()
        open_conditions = [condition.within(piece) for condition in conditions]
        if not all(condition.guards for condition in open_conditions):
            continue
        used = {c.names[s] for c in open_conditions for g in c.guards for s in g.free_symbols}
        counts = {name: high - low + 1 for name, (low, high) in piece.items() if name in used}
        if math.prod(counts.values()) > _ENUMERATED_POINTS:
            name = max(counts, key=counts.__getitem__)
            low, high = piece[name]
            middle = (low + high) // 2
            pieces += [piece | {name: (low, middle)}, piece | {name: (middle + 1, high)}]
        elif (point := _enumerate(open_conditions, piece, used)) is not None:
            return point
    raise CompileError(
        f"cannot check the guards {conditions[-1].text()} over {describe(ranges)}; "
        "narrow the ranges"
    )


def _enumerate(conditions: Sequence[Condition], ranges: Ranges, used: set[str]) -> Point | None:
    # Greatest values first: a program made from a size of 1 tends to serve only that size.
    axes = [
        np.arange(high, (low if name in used else high) - 1, -1)
        for name, (low, high) in ranges.items()
    ]
    grid = dict(zip(ranges, np.meshgrid(*axes, indexing="ij", sparse=True), strict=True))
    covered = np.zeros([len(axis) for axis in axes], dtype=bool)
    for condition in conditions:
        covered |= expression.evaluate(condition.text(), grid) != 0
    if covered.all():
        return None
    index = np.unravel_index(covered.argmin(), covered.shape)
    return {name: int(axis[i]) for name, axis, i in zip(ranges, axes, index, strict=True)}
