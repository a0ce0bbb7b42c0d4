"""The tensors of a program that a Builder is recording."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .errors import CompileError
from .manifest import ALIGNMENT, TYPE_SIZES, Message

# A number, or an expression over the dimensions and variables.
Size = int | str
# An expression that must hold, and what is wrong if it does not.
Check = tuple[str, str]

MAX_EXPRESSION_LENGTH = 4096
MAX_ALIGNMENT = 256


def to_size(size: object) -> Size:
    if isinstance(size, str):
        if len(size) > MAX_EXPRESSION_LENGTH:
            raise CompileError(f"an expression is over {MAX_EXPRESSION_LENGTH} characters long")
        return int(size) if size.isascii() and size.isdigit() else size
    if isinstance(size, bool) or not hasattr(size, "__index__") or size.__index__() < 0:
        raise CompileError(f"{size!r} is neither an expression nor a whole number of 0 or more")
    return int(size.__index__())


def to_shape(shape: Sequence[Size]) -> tuple[Size, ...]:
    if not isinstance(shape, tuple | list):
        raise CompileError(f"the shape is {shape!r}; expected a list of sizes")
    return tuple(map(to_size, shape))


def substitute(text: str, sizes: Mapping[str, Size]) -> Size:
    """The expression with `sizes` in place of their names."""
    if text in sizes:
        return sizes[text]
    names = r"\b[A-Za-z_]\w*\b(?!\s*\()"
    return to_size(re.sub(names, lambda name: _operand(sizes[name[0]]), text))


def _operand(size: Size) -> str:
    return str(size) if isinstance(size, int) or size.isidentifier() else f"({size})"


def _split(factors: Iterable[Size]) -> tuple[int, list[str]]:
    """The product of the numbers, and the other factors."""
    factors = list(factors)
    number = math.prod(factor for factor in factors if isinstance(factor, int))
    return number, [_operand(factor) for factor in factors if isinstance(factor, str)]


def _product(factors: Iterable[Size]) -> Size:
    number, rest = _split(factors)
    return " * ".join([str(number), *rest]) if number and rest else number


def same_sizes(first: Sequence[Size], second: Sequence[Size], problem: str) -> list[Check]:
    """Raises `problem` if they differ. Gives a check for what only a call can tell."""
    pairs = [(a, b) for a, b in zip(first, second, strict=False) if a != b]
    if len(first) != len(second) or any(type(a) is type(b) is int for a, b in pairs):
        raise CompileError(problem)
    return [(f"{_operand(a)} == {_operand(b)}", problem) for a, b in pairs]


def _in_order(sizes: Sequence[Size], problem: str) -> list[Check]:
    """As same_sizes, for sizes that must not fall."""
    numbers = [size for size in sizes if isinstance(size, int)]
    if numbers != sorted(numbers):
        raise CompileError(problem)
    holds = " && ".join(f"{_operand(a)} <= {_operand(b)}" for a, b in itertools.pairwise(sizes))
    return [] if len(numbers) == len(sizes) else [(holds, problem)]


def count_bytes(type_name: str, shape: Sequence[Size]) -> Size:
    if not isinstance(type_name, str) or type_name not in TYPE_SIZES:
        raise CompileError(f"the type is {type_name!r}; expected one of {', '.join(TYPE_SIZES)}")
    return _product([TYPE_SIZES[type_name], *shape])


@dataclasses.dataclass(eq=False)
class Block:
    """A list of commands."""

    # What the user wrote to open it.
    kind: str
    storage: list["Storage"] = dataclasses.field(default_factory=list)
    commands: list[Message] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Storage:
    """A buffer. Scratch may later become an output, and so change its name."""

    name: str
    # "scratch", "input", "output", "constant", or a hook's "read" or "write".
    kind: str
    block: Block
    type: str
    size: Size
    alignment: int = ALIGNMENT
    # What else the signature says of an output.
    traits: Message = dataclasses.field(default_factory=dict)
    # For a hook's tensor: the buffers that the callee was given, any of which may hold it.
    within: set["Storage"] = dataclasses.field(default_factory=set)

    def may_overlap(self, other: "Storage") -> bool:
        """Where one of them is written."""
        if self.block is other.block:
            return self is other
        return not {self, *self.within}.isdisjoint({other, *other.within})


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A dense tensor in a program. It has no contents until the program runs."""

    type: str
    shape: tuple[Size, ...]
    _storage: Storage = dataclasses.field(repr=False)
    # In bytes, as terms of a sum.
    _offset: tuple[Size, ...] = dataclasses.field(default=(), repr=False)
    # The offset is known to be a multiple of this.
    _granule: int = dataclasses.field(default=MAX_ALIGNMENT, repr=False)
    _checks: tuple[Check, ...] = dataclasses.field(default=(), repr=False)

    # Without this, a loop over a value would index it for ever.
    __iter__ = None

    def __getitem__(self, index: Size | slice) -> "Value":
        """A row, or `start:stop` rows, of the first axis. It shares this value's memory."""
        if not self.shape or (isinstance(index, slice) and index.step is not None):
            raise CompileError(f"cannot take {index!r} of {self}: only rows that lie together")
        rows, *rest = self.shape
        if isinstance(index, slice):
            start = to_size(index.start or 0)
            stop = rows if index.stop is None else to_size(index.stop)
        else:
            start = to_size(index)
            stop = start + 1 if isinstance(start, int) else f"{_operand(start)} + 1"
        checks = _in_order([0, start, stop, rows], f"rows {start} up to {stop} lie outside {self}")
        shape = (_difference(stop, start), *rest) if isinstance(index, slice) else tuple(rest)
        factors = [TYPE_SIZES[self.type], start, *rest]
        return dataclasses.replace(
            self,
            shape=shape,
            _offset=(*self._offset, _product(factors)),
            _granule=math.gcd(self._granule, _split(factors)[0]),
            _checks=(*self._checks, *checks),
        )

    def reshape(self, shape: Sequence[Size]) -> "Value":
        """The same memory, with another shape of as many elements."""
        new = dataclasses.replace(self, shape=to_shape(shape))
        check = same_sizes([_product(new.shape)], [_product(self.shape)], f"{self} cannot be {new}")
        return dataclasses.replace(new, _checks=(*self._checks, *check))

    def __str__(self) -> str:
        return f"{self.type}[{','.join(map(str, self.shape))}]"


def _difference(stop: Size, start: Size) -> Size:
    if isinstance(stop, int) and isinstance(start, int):
        return stop - start
    return stop if start == 0 else f"{_operand(stop)} - {_operand(start)}"


def check_apart(written: Sequence[Value]) -> None:
    """Refuses values that are known to overlap. Only a call can tell for sizes that vary."""

    def span(value: Value) -> range:
        size, terms = count_bytes(value.type, value.shape), value._offset
        if not isinstance(size, int) or not all(isinstance(term, int) for term in terms):
            return range(0)
        start = sum(map(int, terms))
        return range(start, start + size)

    for (i, first), (j, second) in itertools.combinations(enumerate(written), 2):
        one, other = span(first), span(second)
        shared = range(max(one.start, other.start), min(one.stop, other.stop))
        if shared and first._storage is second._storage:
            raise CompileError(f"`write` values {i} and {j}, {first} and {second}, overlap")


def as_range(value: Value) -> Message:
    """It names the buffer by its Storage, for `resolve`."""
    offset = " + ".join(str(term) for term in value._offset if term != 0)
    size = str(count_bytes(value.type, value.shape))
    return {"buffer": value._storage, "offset": offset or None, "size": size}


def as_view(value: Value) -> Message:
    return as_range(value) | {"size": None, "type": value.type, "shape": [*map(str, value.shape)]}


def as_parameter(value: Value) -> Message:
    storage, shape = value._storage, [*map(str, value.shape)]
    return {
        "name": storage.name,
        "type": value.type,
        "shape": shape,
        "alignment": storage.alignment,
        **storage.traits,
    }


def scratch_of(block: Block) -> list[Message]:
    kept = (storage for storage in block.storage if storage.kind == "scratch")
    return [{"name": each.name, "size": str(each.size), "type": each.type} for each in kept]


def resolve(part: Any) -> Any:
    """A message with each buffer's final name, and each Block as its commands."""
    if isinstance(part, Storage):
        return part.name
    if isinstance(part, Block):
        return resolve(part.commands)
    if isinstance(part, dict):
        return {field: resolve(each) for field, each in part.items()}
    return [resolve(each) for each in part] if isinstance(part, list) else part
