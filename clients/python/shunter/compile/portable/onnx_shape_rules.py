"""For ONNX's operators that take sizes or axes as tensors: which values give a certain shape."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .arithmetic import Number, at_least, equal, maximum, minimum, negate, number, select


@dataclasses.dataclass(frozen=True)
class Use:
    """A node, with the shapes of its first operand and its first result."""

    attributes: dict[str, Any]
    before: list[int]
    after: list[int]


# Takes the elements of the operands that SHAPING lists, of which an absent one has none. Gives
# flags that are all 1 if the result then has the shape `after`.
Rule = Callable[..., Iterable[Number]]

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_WINDOWS = ("BlackmanWindow", "HammingWindow", "HannWindow")

# The operands whose values can change the shape of a result.
SHAPING: dict[str, tuple[int, ...]] = {
    **dict.fromkeys((*_WINDOWS, "ConstantOfShape", "NonZero", "Unique"), (0,)),
    **dict.fromkeys((f"Reduce{name}" for name in _REDUCTIONS.split()), (1,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Compress", "Expand", "OneHot"), (1,)),
    **dict.fromkeys(("Reshape", "Split", "Squeeze", "Tile", "TopK", "Unsqueeze"), (1,)),
    "Col2Im": (1, 2),
    "DFT": (1, 2),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
}


def _equals(values: Sequence[Number], sizes: Sequence[int]) -> Iterator[Number]:
    yield number(int(len(values) == len(sizes)))
    yield from map(equal, values, sizes)


def _names(axis: Number, place: int, rank: int) -> Number:
    return maximum(equal(axis, place), equal(axis, place - rank))


def _chosen(axes: Sequence[Number], rank: int) -> list[Number]:
    """For each axis, whether it is among `axes`."""
    return [
        functools.reduce(maximum, (_names(axis, place, rank) for axis in axes), number(0))
        for place in range(rank)
    ]


def _drops(axes: Sequence[Number], long: list[int], short: list[int]) -> Iterator[Number]:
    chosen = _chosen(axes, len(long))
    yield equal(sum(chosen, number(0)), len(long) - len(short))
    for place, size in enumerate(long):
        dropped = sum(chosen[:place], number(0))
        fits = (equal(dropped, place - at) for at, kept in enumerate(short) if kept == size)
        yield functools.reduce(maximum, fits, chosen[place])


def _squeezes(axes: Sequence[Number], long: list[int], short: list[int]) -> Iterator[Number]:
    yield from _drops(axes, long, short)
    for chosen, size in zip(_chosen(axes, len(long)), long, strict=True):
        yield number(1) if size == 1 else negate(chosen)


def _reduce(use: Use, axes: list[Number]) -> Iterator[Number]:
    if not axes:
        return
    rank = len(use.before)
    for axis in axes:
        yield minimum(at_least(axis, -rank), negate(at_least(axis, rank)))
    if not use.attributes.get("keepdims", 1):
        yield from _drops(axes, use.before, use.after)
        return
    sizes = zip(_chosen(axes, rank), use.before, strict=True)
    yield from _equals([select(c, number(1), number(size)) for c, size in sizes], use.after)


def _reshape(use: Use, shape: list[Number]) -> Iterator[Number]:
    yield at_least(number(1), sum((equal(size, -1) for size in shape), number(0)))
    copied = [] if use.attributes.get("allowzero") else use.before
    sizes = []
    for place, (size, after) in enumerate(zip(shape, use.after, strict=False)):
        if place < len(copied):
            size = select(equal(size, 0), number(copied[place]), size)
        sizes.append(select(equal(shape[place], -1), number(after), size))
    yield from _equals(sizes, use.after)


def _expand(use: Use, shape: list[Number]) -> Iterator[Number]:
    before = [1] * (len(shape) - len(use.before)) + use.before
    wanted = [number(1)] * (len(before) - len(shape)) + shape
    pairs = zip(wanted, before, strict=True)
    yield from _equals(
        [select(equal(size, 1), number(old), size) for size, old in pairs], use.after
    )


def _sizes_along_axes(use: Use, sizes: list[Number]) -> Iterator[Number]:
    return _equals(sizes, [use.after[a] for a in use.attributes.get("axes", range(len(use.after)))])


def _resize(use: Use, scales: list[Number], sizes: list[Number]) -> Iterator[Number]:
    return _sizes_along_axes(use, sizes)


def _pad(use: Use, pads: list[Number], axes: list[Number]) -> Iterator[Number]:
    rank, half = len(use.before), len(pads) // 2
    sizes = list(map(number, use.before))
    for at, axis in enumerate(axes or map(number, range(half))):
        for place in range(rank):
            sizes[place] += _names(axis, place, rank) * (pads[at] + pads[half + at])
    yield equal(sum(_chosen(axes, rank), number(0)), len(axes))
    yield from _equals(sizes, use.after)


def _range(use: Use, *operands: list[Number]) -> Iterator[Number]:
    (start,), (limit,), (step,) = operands
    yield negate(equal(step, 0))
    yield from _equals([maximum(-((start - limit) // step), number(0))], use.after)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*_WINDOWS, "ConstantOfShape"), lambda use, sizes: _equals(sizes, use.after)),
    **dict.fromkeys((f"Reduce{name}" for name in _REDUCTIONS.split()), _reduce),
    "CenterCropPad": _sizes_along_axes,
    "Expand": _expand,
    "MelWeightMatrix": lambda use, bins, size: _equals([size[0] // 2 + 1, *bins], use.after),
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Squeeze": lambda use, axes: _squeezes(axes, use.before, use.after),
    "TopK": lambda use, k: _equals(k, [use.after[use.attributes.get("axis", -1)]]),
    "Unsqueeze": lambda use, axes: _squeezes(axes, use.after, use.before),
}
