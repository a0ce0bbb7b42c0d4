"""MLIR's scalar operations, on Numbers.

An integer is held signed, but for i1, which is 0 or 1. A 64-bit one that would wrap fails the call
instead. A float is a NumPy scalar, so it cannot depend on the dimensions.
"""

import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from iree.compiler import ir

from . import arithmetic
from .arithmetic import Number, at_least, equal, negate, number, select

_FLOATS: dict[str, Any] = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
}
_FLOAT_OPERATIONS: dict[str, Callable[..., Any]] = {
    "arith.addf": operator.add,
    "arith.subf": operator.sub,
    "arith.mulf": operator.mul,
    "arith.divf": operator.truediv,
    "arith.negf": operator.neg,
    "arith.extf": float,
    "arith.truncf": float,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
    "math.sqrt": np.sqrt,
}


class NotArithmeticError(Exception):
    """The operation has no form in the module format's expressions."""


def width_of(kind: Any) -> int:
    """In bits."""
    return 64 if isinstance(kind, ir.IndexType) else int(kind.width)


def wrap(value: Number, width: int) -> Number:
    if width == 1:
        return value % 2
    if width == 64 and value.value is None:
        return value
    half = 1 << (width - 1)
    return value if -half <= value.low and value.high < half else (value + half) % (2 * half) - half


def bits_of(value: Any) -> Number:
    return value if isinstance(value, Number) else number(int(value.view(f"i{value.itemsize}")))


def from_bits(bits: Number, kind: Any) -> Any:
    if str(kind) not in _FLOATS:
        return wrap(bits, width_of(kind))
    signed = _known(wrap(bits, width_of(kind)))
    return np.array(signed, f"i{width_of(kind) // 8}").view(_FLOATS[str(kind)])[()]


def evaluate(op: Any, operands: list[Any], require: Callable[[Number], None]) -> Any:
    """The operation's one result. `require` is given what must hold for that to be right."""
    name, kind = op.name, op.results[0].type
    if name == "arith.constant":
        value = op.attributes["value"].value
        return _FLOATS[str(kind)](value) if str(kind) in _FLOATS else from_bits(number(value), kind)
    if name == "arith.bitcast":
        return from_bits(bits_of(operands[0]), kind)
    if name == "arith.select":
        flag, a, b = operands
        if isinstance(a, Number):
            return select(flag, a, b)
        return a if _known(flag) else b
    if name in _FLOAT_OPERATIONS:
        with np.errstate(all="ignore"):
            return _FLOATS[str(kind)](_FLOAT_OPERATIONS[name](*operands))
    if name == "arith.sitofp":
        return _FLOATS[str(kind)](_known(operands[0]))
    if name == "arith.fptosi" and np.isfinite(operands[0]):
        return wrap(number(int(operands[0])), width_of(kind))
    if not operands or not all(isinstance(each, Number) for each in operands):
        raise NotArithmeticError
    integers = _Integers(width_of(op.operands[0].type), require)
    if name == "arith.cmpi":
        return integers.compare(op.attributes["predicate"].value, *operands)
    if name not in integers.operations:
        raise NotArithmeticError
    return wrap(integers.operations[name](*operands), width_of(kind))


def _known(value: Number) -> int:
    if value.value is None:
        raise NotArithmeticError
    return value.value


class _Integers:
    """The operations on integers of one width."""

    def __init__(self, width: int, require: Callable[[Number], None]) -> None:
        self._width = width
        self._require = require
        signed, unsigned = self._signed, self._unsigned
        self.operations: dict[str, Callable[..., Number]] = {
            "arith.addi": operator.add,
            "arith.subi": operator.sub,
            "arith.muli": operator.mul,
            "arith.divsi": _truncated,
            "arith.divui": lambda a, b: unsigned(a) // unsigned(b),
            "arith.floordivsi": operator.floordiv,
            "arith.ceildivsi": _ceiling,
            "arith.ceildivui": lambda a, b: _ceiling(unsigned(a), unsigned(b)),
            "arith.remsi": lambda a, b: a % b if a.low >= 0 < b.low else a - _truncated(a, b) * b,
            "arith.remui": lambda a, b: unsigned(a) % unsigned(b),
            "arith.maxsi": arithmetic.maximum,
            "arith.minsi": arithmetic.minimum,
            "arith.maxui": lambda a, b: self._extreme(arithmetic.maximum, arithmetic.minimum, a, b),
            "arith.minui": lambda a, b: self._extreme(arithmetic.minimum, arithmetic.maximum, a, b),
            "arith.andi": self._and,
            "arith.ori": self._or,
            "arith.xori": lambda a, b: a + b - self._and(a, b) * 2,
            "arith.shli": lambda a, b: a * self._power(b),
            "arith.shrsi": lambda a, b: a // self._power(b),
            "arith.shrui": self._shift_right,
            "arith.trunci": number,
            "arith.extsi": signed,
            "arith.index_cast": signed,
            "arith.extui": unsigned,
            "arith.index_castui": lambda a: a if width == 64 else unsigned(a),
            "math.absi": lambda a: arithmetic.maximum(a, -a),
            "util.align": lambda a, b: _ceiling(a, b) * b,
        }

    def compare(self, predicate: int, a: Number, b: Number) -> Number:
        """In MLIR's order: eq, ne, and then lt, le, gt and ge, signed and unsigned."""
        if predicate < 2:
            return negate(equal(a, b)) if predicate else equal(a, b)
        if predicate < 6:
            a, b = self._signed(a), self._signed(b)
        larger, smaller = (a, b) if (predicate - 2) % 4 >= 2 else (b, a)
        holds = at_least(larger, smaller + (1 - predicate % 2))
        return holds if predicate < 6 else select(_same_sign(a, b), holds, at_least(smaller, 0))

    def _signed(self, a: Number) -> Number:
        return -a if self._width == 1 else a

    def _unsigned(self, a: Number) -> Number:
        if a.low >= 0:
            return a
        if self._width < 64 or a.value is not None:
            return a % (1 << self._width)
        self._require(at_least(a, 0))
        return a

    def _extreme(
        self, usual: Callable[..., Number], other: Callable[..., Number], a: Number, b: Number
    ) -> Number:
        return select(_same_sign(a, b), usual(a, b), other(a, b))

    def _power(self, exponent: Number) -> int:
        return 1 << (_known(exponent) % self._width)

    def _shift_right(self, a: Number, exponent: Number) -> Number:
        power = self._power(exponent)
        if a.low >= 0 or power < 4:
            return a if power == 1 else self._unsigned(a) // power
        return (a // power) % ((1 << self._width) // power)

    def _and(self, a: Number, b: Number) -> Number:
        if a.value is not None and b.value is not None:
            return number(a.value & b.value)
        if self._width == 1:
            return arithmetic.minimum(a, b)
        mask, other = (_known(b), a) if a.value is None else (a.value, b)
        # A run of ones picks out the bits between two powers of two.
        lowest = mask & -mask
        above = mask + lowest
        if above & (above - 1):
            raise NotArithmeticError
        return (other % above if above else other) - other % lowest if mask else number(0)

    def _or(self, a: Number, b: Number) -> Number:
        return arithmetic.maximum(a, b) if self._width == 1 else a + b - self._and(a, b)


def _same_sign(a: Number, b: Number) -> Number:
    return equal(at_least(a, 0), at_least(b, 0))


def _ceiling(a: Number, b: Number) -> Number:
    return (a + b - 1) // b if b.low > 0 else -(-a // b)


def _truncated(a: Number, b: Number) -> Number:
    return select(_same_sign(a, b), a // b, _ceiling(a, b))
