"""The commands that a call makes, with sizes that are still symbolic."""

import dataclasses
from collections.abc import Iterator

from .arithmetic import Number, maximum, minimum, number

# The module format's limit on any size.
_MAX_BYTES = 2**48
# How much of a constant pattern is stored.
_PATTERN_BYTES = 16384


@dataclasses.dataclass(eq=False)
class Buffer:
    size: Number
    # That of an input or an output.
    name: str = ""
    # That of a weight.
    content: bytes | None = None


@dataclasses.dataclass(frozen=True)
class Range:
    buffer: Buffer
    offset: Number
    size: Number

    @staticmethod
    def whole(buffer: Buffer) -> "Range":
        return Range(buffer, number(0), buffer.size)

    @staticmethod
    def holding(content: bytes) -> "Range":
        return Range.whole(Buffer(number(len(content)), content=content))

    def part(self, offset: Number | int, size: Number | int) -> "Range":
        """A size of -1 means the rest."""
        rest = number(size).value == -1
        return Range(
            self.buffer, self.offset + offset, self.size - offset if rest else number(size)
        )


@dataclasses.dataclass(frozen=True)
class Dispatch:
    export: str
    grid: list[Number]
    # Each with whether the kernel may write it.
    bindings: list[tuple[Range, bool]]
    constants: list[Number]


@dataclasses.dataclass(frozen=True)
class Copy:
    source: Range
    target: Range


@dataclasses.dataclass(frozen=True)
class Fill:
    target: Range
    byte: int


Command = Dispatch | Copy | Fill


@dataclasses.dataclass(frozen=True)
class View:
    """A dense tensor."""

    range: Range
    shape: list[Number]
    element_bytes: int


@dataclasses.dataclass
class Recording:
    """One way through the host program."""

    commands: list[Command] = dataclasses.field(default_factory=list)
    # What holds at the sizes that take this way.
    conditions: list[Number] = dataclasses.field(default_factory=list)
    # What must hold for the result to be right, and what to say if it does not.
    requirements: dict[Number, str] = dataclasses.field(default_factory=dict)
    results: list[View] = dataclasses.field(default_factory=list)


def accesses(command: Command) -> list[tuple[Range, bool]]:
    """Each range, and whether the command may write it."""
    if isinstance(command, Dispatch):
        return command.bindings
    return [(command.target, True)] + (
        [(command.source, False)] if isinstance(command, Copy) else []
    )


_EVERY_BYTE = Range.holding(bytes(range(256)))


def repeat(pattern: Number, width: int, target: Range) -> Iterator[Command]:
    """Fills `target` with an integer of `width` bytes. The format's fill takes only a constant
    byte, so anything else is written once and then doubled by copying."""
    if pattern.value is None:
        done = width
        for place in range(width):
            byte = _EVERY_BYTE.part((pattern // 256**place) % 256, _reach(target, place, 1))
            yield Copy(byte, target.part(place, byte.size))
    else:
        element = (pattern.value % 256**width).to_bytes(width, "little")
        if len(set(element)) == 1:
            yield Fill(target, element[0])
            return
        done = max(min(target.size.high, _PATTERN_BYTES), width)
        first = Range.holding(element * (done // width)).part(0, _reach(target, 0, done))
        yield Copy(first, target.part(0, first.size))
    while done < min(target.size.high, _MAX_BYTES):
        size = _reach(target, done, done)
        yield Copy(target.part(0, size), target.part(done, size))
        done *= 2


def _reach(target: Range, offset: int, most: int) -> Number:
    return minimum(maximum(target.size - offset, number(0)), number(most))
