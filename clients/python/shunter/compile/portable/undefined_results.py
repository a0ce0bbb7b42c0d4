"""Gives a result to the arithmetic that IREE leaves to the hardware, so that all targets agree."""

import math
from typing import Any

from iree.compiler import ir

from . import mlir
from .mlir import make

_ORDERED_LESS, _ORDERED_EQUAL = 4, 1


def define(module: Any) -> None:
    for op in list(mlir.within(module)):
        if op.parent.name != "linalg.generic":
            continue
        with op.context, op.location:
            if op.name in _REPAIRS:
                with ir.InsertionPoint.after(op):
                    special, value = _REPAIRS[op.name](op)
                    chosen = make("arith.select", value.type, special, value, op.result)
                op.result.replace_all_uses_except(chosen, chosen.owner.operation)
            elif op.name == "arith.fptosi" and 1 < op.result.type.width < 32:
                _convert_widely(op)


def _convert_widely(op: Any) -> None:
    """ONNX's unsigned types come this way too. A GPU may clamp 200 to a signed byte's 127."""
    with ir.InsertionPoint(op):
        wide = make(op.name, ir.IntegerType.get_signless(32), op.operands[0])
        op.result.replace_all_uses_with(make("arith.trunci", op.result.type, wide))
    op.erase()


def _shift(op: Any) -> tuple[Any, Any]:
    """By the width or more, or by a negative amount, every bit is shifted out."""
    value, amount = op.operands
    kind = value.type
    last = mlir.integer(kind, (64 if isinstance(kind, ir.IndexType) else kind.width) - 1)
    signed = op.name == "arith.shrsi"
    rest = make(op.name, kind, value, last) if signed else mlir.integer(kind, 0)
    return mlir.compare("ugt", amount, last), rest


def _remainder(op: Any) -> tuple[Any, Any]:
    """SPIR-V's has no result for an infinite divisor."""
    kind, flag = op.result.type, ir.IntegerType.get_signless(1)
    infinity = make("arith.constant", kind, value=ir.FloatAttr.get(kind, math.inf))
    tests = []
    for operand, code in zip(op.operands, (_ORDERED_LESS, _ORDERED_EQUAL), strict=True):
        predicate = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), code)
        size = make("math.absf", kind, operand)
        tests.append(make("arith.cmpf", flag, size, infinity, predicate=predicate))
    return make("arith.andi", flag, *tests), op.operands[0]


_REPAIRS = dict.fromkeys(("arith.shli", "arith.shrsi", "arith.shrui"), _shift)
_REPAIRS["arith.remf"] = _remainder
