"""Named dimensions and their ranges."""

from collections.abc import Mapping

from .errors import CompileError
from .manifest import Message, check_name

# The least and greatest value of each dimension, by name.
Ranges = dict[str, tuple[int, int]]
# One value of each dimension.
Point = dict[str, int]

MAX_DIMENSIONS = 16
MAX_SIZE = 2**40


def check_ranges(dimensions: Mapping[str, tuple[int, int]]) -> Ranges:
    if len(dimensions) > MAX_DIMENSIONS:
        raise CompileError(f"there are {len(dimensions)} dimensions; the limit is {MAX_DIMENSIONS}")
    for name, bounds in dimensions.items():
        check_name("dimension", name)
        if bounds in ((0, 1), [0, 1]):
            raise CompileError(f"dimension {name!r} is (0, 1); one that varies must reach 2")
        match bounds:
            case (int(least), int(greatest)) if 0 <= least <= greatest <= MAX_SIZE and greatest:
                continue
        raise CompileError(
            f"dimension {name!r} is {bounds!r}; expected (min, max) with 0 <= min <= max "
            f"and 1 <= max <= {MAX_SIZE}"
        )
    return {name: (least, greatest) for name, (least, greatest) in dimensions.items()}


def check_point(point: Mapping[str, int], ranges: Ranges) -> None:
    """Checks values that the user gave for some of the dimensions."""
    for name, value in point.items():
        if name not in ranges:
            raise CompileError(f"cannot specialize {name!r}: the dimensions are {list(ranges)}")
        least, greatest = max(ranges[name][0], 1), ranges[name][1]
        if not isinstance(value, int) or not least <= value <= greatest:
            raise CompileError(f"cannot specialize {name}={value!r}: outside {least} to {greatest}")


def describe(ranges: Ranges) -> str:
    parts = [
        f"{n}={low}" if low == high else f"{n}={low}:{high}" for n, (low, high) in ranges.items()
    ]
    return ", ".join(parts) or "fixed shapes"


def to_messages(ranges: Ranges) -> list[Message]:
    return [{"name": name, "min": low, "max": high} for name, (low, high) in ranges.items()]
