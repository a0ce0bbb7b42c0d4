"""The commands that a call makes, with sizes that are still symbolic."""

import dataclasses
from collections.abc import Iterator

from .arithmetic import Number, dimension, maximum, minimum, number
from .refusal import DependsOnDataError

# The module format's limit on any size.
_MAX_BYTES = 2**48
# And on a program's variables.
_MAX_READS = 256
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


@dataclasses.dataclass(frozen=True)
class Read:
    variable: str
    source: Range
    type: str


@dataclasses.dataclass(frozen=True)
class Require:
    holds: Number
    message: str


Command = Dispatch | Copy | Fill | Read | Require


@dataclasses.dataclass(frozen=True)
class View:
    """A dense tensor."""

    range: Range
    shape: list[Number]
    element_bytes: int


@dataclasses.dataclass
class Recording:
    """One way through the host program."""

    # The name of each variable that it reads starts with this, and no dimension's has it.
    stem: str
    commands: list[Command] = dataclasses.field(default_factory=list)
    # What holds at the sizes that take this way.
    conditions: list[Number] = dataclasses.field(default_factory=list)
    # What must hold for the result to be right, and what to say if it does not.
    requirements: dict[Number, str] = dataclasses.field(default_factory=dict)
    results: list[View] = dataclasses.field(default_factory=list)
    reads: int = 0

    def read(self, source: Range, bits: int, place: str) -> Number:
        """The signed integer, or the flag, that is there when the commands so far have run."""
        content, offset = source.buffer.content, source.offset.value
        if content is not None and offset is not None:
            element = content[offset : offset + source.size.low]
            return number(int.from_bytes(element, "little", signed=True))
        if content is not None or self.reads == _MAX_READS:
            raise DependsOnDataError(place)
        name = f"{self.stem}{self.reads}"
        self.reads += 1
        self.commands.append(Read(name, source, "bool" if bits == 1 else f"i{bits}"))
        half = 1 << (bits - 1)
        return dimension(name, 0, 1) if bits == 1 else dimension(name, -half, half - 1)

    def depends_on_data(self, value: Number) -> bool:
        return value.mentions(self.stem)

    def require(self, holds: Number, message: str) -> None:
        if holds.value == 1 or holds in self.requirements:
            return
        self.requirements[holds] = message
        if self.depends_on_data(holds):
            self.commands.append(Require(holds, message))


def accesses(command: Command) -> list[tuple[Range, bool]]:
    """Each range, and whether the command may write it."""
    if isinstance(command, Dispatch):
        return command.bindings
    if isinstance(command, Read | Require):
        return [(command.source, False)] if isinstance(command, Read) else []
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
