"""Orders a program so that no kernel uses a value that has been read until all have been checked.

IREE starts a kernel as soon as it has its arguments, whatever assertions are still to come.
"""

from collections.abc import Iterator

from .arithmetic import Number
from .recording import Command, Dispatch, Range, Read, Recording, Require, accesses
from .refusal import DependsOnDataError


def order(way: Recording) -> list[Command]:
    """The reads and requirements, with whatever they need, and then the rest."""
    early: list[Command] = []
    late: list[Command] = []
    used: list[tuple[Range, bool]] = []
    for command in reversed(way.commands):
        own = accesses(command)
        needed = any((a or b) and _may_overlap(x, y) for x, a in own for y, b in used)
        if not needed and not isinstance(command, Read | Require):
            late.append(command)
            continue
        if isinstance(command, Dispatch) and any(map(way.depends_on_data, _numbers(command))):
            raise DependsOnDataError("")
        early.append(command)
        used += own
    return early[::-1] + late[::-1]


def _may_overlap(a: Range, b: Range) -> bool:
    return a.buffer is b.buffer and all(
        (x.offset - y.offset - y.size).low < 0 for x, y in ((a, b), (b, a))
    )


def _numbers(dispatch: Dispatch) -> Iterator[Number]:
    yield from (*dispatch.grid, *dispatch.constants)
    for part, _ in dispatch.bindings:
        yield from (part.offset, part.size)
