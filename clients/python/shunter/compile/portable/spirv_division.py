"""Makes f32 division in IREE's SPIR-V round as it does on a CPU.

Vulkan lets a quotient be out by 2.5 units in the last place, and a GPU multiplies by a reciprocal.
A later `floor` or `round` turns that into an error of 1: 21 / 7 may fall short of 3.
"""

import math
from typing import Any

from iree.compiler import ir

from . import mlir
from .mlir import make

# Leaves 12 bits of 24, so that the product of two halves is exact. Vulkan's fma need not be.
_UPPER_HALF = -(1 << 12)
# Below this a term could be subnormal, which a device may flush.
_LEAST = 2.0**-76


def refine(module: Any) -> None:
    """`module` is at the end of IREE's `executable-targets` phase."""
    for op in list(mlir.within(module)):
        if op.name == "spirv.FDiv" and isinstance(_element(op.result.type), ir.F32Type):
            with op.context, op.location, ir.InsertionPoint(op):
                op.result.replace_all_uses_with(_divide(*op.operands))
            op.erase()


def _divide(a: Any, b: Any) -> Any:
    """Corrects the device's quotient by its exact remainder."""
    kind, flag = a.type, _shaped_like(a.type, ir.IntegerType.get_signless(1))
    quotient, remainder = _estimate(a, b), a
    halves = _halves(b)
    for left in _halves(quotient):
        for right in halves:
            remainder = _as_written("FSub", remainder, _as_written("FMul", left, right))
    refined = _as_written("FAdd", quotient, _estimate(remainder, b))

    def size(value: Any) -> Any:
        return make("spirv.GL.FAbs", kind, value)

    usable = make("spirv.FOrdLessThan", flag, size(refined), _constant(kind, math.inf))
    for value in (a, b, quotient):
        normal = make("spirv.FOrdGreaterThan", flag, size(value), _constant(kind, _LEAST))
        usable = make("spirv.LogicalAnd", flag, usable, normal)
    return make("spirv.Select", kind, usable, refined, quotient)


def _estimate(a: Any, b: Any) -> Any:
    return _as_written("FDiv", a, b)


def _halves(value: Any) -> tuple[Any, Any]:
    bits = _shaped_like(value.type, ir.IntegerType.get_signless(32))
    word = make("spirv.Bitcast", bits, value)
    masked = make("spirv.BitwiseAnd", bits, word, _constant(bits, _UPPER_HALF))
    upper = make("spirv.Bitcast", value.type, masked)
    return upper, _as_written("FSub", value, upper)


def _as_written(name: str, a: Any, b: Any) -> Any:
    """The driver may not regroup it."""
    return make(f"spirv.{name}", a.type, a, b, no_contraction=ir.UnitAttr.get())


def _element(kind: Any) -> Any:
    return kind.element_type if isinstance(kind, ir.VectorType) else kind


def _shaped_like(kind: Any, element: Any) -> Any:
    return ir.VectorType.get(kind.shape, element) if isinstance(kind, ir.VectorType) else element


def _constant(kind: Any, number: float) -> Any:
    scalar = (ir.FloatAttr if isinstance(number, float) else ir.IntegerAttr).get
    value = scalar(_element(kind), number)
    if isinstance(kind, ir.VectorType):
        value = ir.DenseElementsAttr.get_splat(kind, value)
    return make("spirv.Constant", kind, value=value)
