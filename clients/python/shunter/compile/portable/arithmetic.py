"""Whole numbers that depend on the dimensions, in a normal form that keeps their text short."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable

from .refusal import FinalRefusalError

# The module format's limit.
MAX_TEXT = 4096


@dataclasses.dataclass(frozen=True, order=True)
class _Atom:
    """What a polynomial cannot open: a dimension, a quotient, a comparison and so on."""

    text: str
    low: int = dataclasses.field(compare=False)
    high: int = dataclasses.field(compare=False)
    kind: str = dataclasses.field(compare=False)
    operands: tuple[Number, ...] = dataclasses.field(compare=False)


_Product = tuple[_Atom, ...]


class Number:
    """A polynomial with known bounds. Equal text means equal value."""

    def __init__(self, terms: Iterable[tuple[_Product, int]]) -> None:
        sums: dict[_Product, int] = {}
        for product, factor in terms:
            sums[product] = sums.get(product, 0) + factor
        # The constant goes last.
        order = sorted(sums, key=lambda product: (not product, product))
        self.terms = tuple((product, sums[product]) for product in order if sums[product])
        self.low = self.high = 0
        for product, factor in self.terms:
            ends = [factor, factor]
            for atom in product:
                ends = [end * bound for end in ends for bound in (atom.low, atom.high)]
                ends = [min(ends), max(ends)]
            self.low, self.high = self.low + ends[0], self.high + ends[1]

    @property
    def value(self) -> int | None:
        """None unless it is the same in every call."""
        return self.low if self.low == self.high else None

    def mentions(self, text: str) -> bool:
        """Whether that is part of a name in it."""
        return any(text in atom.text for product, _ in self.terms for atom in product)

    def __str__(self) -> str:
        text = ""
        for product, factor in self.terms:
            parts = [atom.text for atom in product]
            if abs(factor) != 1 or not parts:
                parts.append(str(abs(factor)))
            text += (" - " if factor < 0 else " + ") + " * ".join(parts)
        if len(text) > MAX_TEXT:
            raise FinalRefusalError(
                "",
                f"a size takes over {MAX_TEXT} characters to work out; narrow the dimensions' "
                "ranges, or fix some of them (--constant fixes an ONNX input's value)",
            )
        return text[3:] if text[1:2] == "+" else f"-{text[3:]}" if text else "0"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Number) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __add__(self, other: Number | int) -> Number:
        return Number(self.terms + number(other).terms)

    def __neg__(self) -> Number:
        return self * -1

    def __sub__(self, other: Number | int) -> Number:
        return self + other * -1

    def __mul__(self, other: Number | int) -> Number:
        sides = [self, number(other)]
        if all(side.value is None for side in sides):
            sides = list(map(_bracket_comparisons, sides))
        ours, theirs = (side.terms for side in sides)
        return Number((tuple(sorted(a + b)), x * y) for a, x in ours for b, y in theirs)

    def __floordiv__(self, other: Number | int) -> Number:
        return _divide(self, number(other))

    def __mod__(self, other: Number | int) -> Number:
        divisor = number(other)
        quotient = self // divisor
        rest = self - quotient * divisor
        if divisor.low <= 0 or (rest.low >= 0 and rest.high < divisor.high):
            return rest
        text = f"({_operand(self)} % {_operand(divisor)})"
        return _atom(text, 0, divisor.high - 1, "%", self, divisor)


def number(value: Number | int) -> Number:
    return value if isinstance(value, Number) else Number([((), value)])


def dimension(name: str, low: int, high: int) -> Number:
    return _atom(name, low, high, "dimension")


def product_of(factors: Iterable[Number]) -> Number:
    result = number(1)
    for factor in factors:
        result *= factor
    return result


def at_least(a: Number, b: Number | int) -> Number:
    """1 or 0."""
    gap = a - b
    if gap.low >= 0 or gap.high < 0:
        return number(int(gap.low >= 0))
    if gap.terms[0][1] < 0:
        return negate(at_least(-gap, 1))
    gap //= math.gcd(*(factor for product, factor in gap.terms if product))
    if _is_flag(gap + 1):
        return gap + 1
    return _atom("({} >= {})".format(*_sides(gap)), 0, 1, ">=", gap)


def equal(a: Number, b: Number | int) -> Number:
    """1 or 0."""
    gap = a - b
    if gap.low >= 0 or gap.high <= 0:
        return at_least(-gap if gap.low >= 0 else gap, 0)
    gap = gap if gap.terms[0][1] > 0 else -gap
    return _atom("({} == {})".format(*_sides(gap)), 0, 1, "==", gap)


def negate(flag: Number) -> Number:
    return -flag + 1


def maximum(a: Number, b: Number) -> Number:
    if (a - b).low >= 0 or (a - b).high <= 0:
        return a if (a - b).low >= 0 else b
    a, b = sorted((a, b), key=str)
    return _atom(f"max({a}, {b})", max(a.low, b.low), max(a.high, b.high), "max", a, b)


def minimum(a: Number, b: Number) -> Number:
    if (a - b).low >= 0 or (a - b).high <= 0:
        return b if (a - b).low >= 0 else a
    a, b = sorted((a, b), key=str)
    return _atom(f"min({a}, {b})", min(a.low, b.low), min(a.high, b.high), "min", a, b)


def select(flag: Number, a: Number, b: Number) -> Number:
    if flag.value is not None:
        return a if flag.value else b
    if _alone(negate(flag)):
        return select(negate(flag), b, a)
    a, b = _given(a, flag, 1), _given(b, flag, 2)
    if a == b:
        return a
    low, high = [a.low, b.low], [a.high, b.high]
    if (test := _alone(flag)) and test.kind == ">=":
        # Each side has a floor or a ceiling if it is the tested number, moved or mirrored.
        for side, (chosen, slack) in enumerate(((a, test.operands[0]), (b, -test.operands[0] - 1))):
            if (floor := (chosen - slack).value) is not None:
                low[side] = max(low[side], floor)
            if (ceiling := (chosen + slack).value) is not None:
                high[side] = min(high[side], ceiling)
    return _atom(f"select({flag}, {a}, {b})", min(low), max(high), "select", flag, a, b)


def _bracket_comparisons(value: Number) -> Number:
    """Nothing cancels in a product of such sums, and multiplied out it would double with each."""
    compares = any(atom.kind in (">=", "==") for product, _ in value.terms for atom in product)
    if len(value.terms) < 2 or not compares:
        return value
    return _atom(f"({value})", value.low, value.high, "()", value)


def _given(value: Number, flag: Number, side: int) -> Number:
    """`value`, with each choice that `flag` makes replaced by that operand."""
    total = number(0)
    for product, factor in value.terms:
        term = number(factor)
        for atom in product:
            decided = atom.kind == "select" and atom.operands[0] == flag
            term *= atom.operands[side] if decided else Number([((atom,), 1)])
        total += term
    return total


def _divide(a: Number, b: Number) -> Number:
    if b.value is not None and b.value != 0:
        return _divide_by_constant(a, b.value) if b.value > 0 else (-a) // -b.value
    if len(b.terms) == 1 and b.low > 0:
        ((common, factor),) = b.terms
        if all(product.count(x) >= common.count(x) for product, _ in a.terms for x in common):
            return Number((_without(product, common), each) for product, each in a.terms) // factor
    if b.low > 0:
        ends = [x // y for x in (a.low, a.high) for y in (b.low, b.high)]
    else:
        most = max(-a.low, a.high)
        ends = [0 if a.low >= 0 and b.low >= 0 else -most, most]
    return _atom(f"({_operand(a)} / {_operand(b)})", min(ends), max(ends), "/", a, b)


def _divide_by_constant(a: Number, divisor: int) -> Number:
    if a.low // divisor == a.high // divisor:
        return number(a.low // divisor)
    whole = Number((p, f // divisor) for p, f in a.terms if f % divisor == 0 or not p)
    if whole.terms:
        return whole + (a - whole * divisor) // divisor
    if a.terms[0][1] < 0:
        return -((-a + divisor - 1) // divisor)
    if (common := math.gcd(divisor, *(factor for product, factor in a.terms if product))) > 1:
        return Number((p, f // common) for p, f in a.terms) // (divisor // common)
    constant = dict(a.terms).get((), 0)
    if (inner := _alone(a - constant)) and inner.kind == "select":
        flag, x, y = inner.operands
        chosen = select(flag, (x + constant) // divisor, (y + constant) // divisor)
        return _within(chosen, a.low // divisor, a.high // divisor)
    if inner and inner.kind == "/" and (first := inner.operands[1].value):
        return (inner.operands[0] + constant * first) // (first * divisor)
    text = f"({_operand(a)} / {divisor})"
    return _atom(text, a.low // divisor, a.high // divisor, "/", a, number(divisor))


def _within(value: Number, low: int, high: int) -> Number:
    if (atom := _alone(value)) is None:
        return value
    return _atom(atom.text, max(atom.low, low), min(atom.high, high), atom.kind, *atom.operands)


def _without(product: _Product, taken: _Product) -> _Product:
    rest = list(product)
    for atom in taken:
        rest.remove(atom)
    return tuple(rest)


def _atom(text: str, low: int, high: int, kind: str, *operands: Number) -> Number:
    return number(low) if low == high else Number([((_Atom(text, low, high, kind, operands),), 1)])


def _alone(value: Number) -> _Atom | None:
    match value.terms:
        case (((atom,), 1),):
            return atom
    return None


def _is_flag(value: Number) -> bool:
    return (value.low, value.high) == (0, 1)


def _operand(value: Number) -> str:
    bare = _alone(value) or (value.value is not None and value.value >= 0)
    return str(value) if bare else f"({value})"


def _sides(gap: Number) -> tuple[Number, Number]:
    left = Number(term for term in gap.terms if term[1] > 0)
    return left, left - gap
