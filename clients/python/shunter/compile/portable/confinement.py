"""Keeps a caller's data from crashing the worker, or reading memory that is not the call's.

IREE trusts indices, divisors and sizes. These rewrites, at the end of its `input` phase, clamp
each index that comes from data, replace the divisors on which a processor traps, and make a
requirement of each agreement between sizes that an operation takes for granted.
"""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg

from . import mlir
from .mlir import make
from .refusal import FinalRefusalError

_DIVISIONS = {f"arith.{name}" for name in ("divsi", "remsi", "floordivsi", "ceildivsi")}
_UNSIGNED_DIVISIONS = {f"arith.{name}" for name in ("divui", "remui", "ceildivui")}


def confine(module: Any) -> None:
    for op in list(mlir.within(module)):
        with op.context, op.location, ir.InsertionPoint(op):
            if op.name in ("iree_linalg_ext.scatter", "iree_linalg_ext.gather"):
                _clamp_index_tensor(op)
            elif (kernel := _kernel_around(op)) is None:
                _check_sizes(op)
            elif op.name == "cf.assert" and "determinants" in op.attributes["msg"].value:
                # IREE would drop the check, and give a wrong result.
                raise FinalRefusalError(mlir.place(op.location), op.attributes["msg"].value)
            elif op.name == "tensor.extract":
                _clamp_indices(op, kernel)
            elif op.name in _DIVISIONS | _UNSIGNED_DIVISIONS and _comes_from_data(op.operands[1]):
                _guard_divisor(op)


def _kernel_around(op: Any) -> Any:
    """The outermost operation that will become a kernel, or None if `op` runs on the host."""
    kernel = None
    while (op := op.parent) is not None:
        if op.name.startswith(("linalg.", "iree_linalg_ext.", "tensor.generate")):
            kernel = op
    return kernel


def _check_sizes(op: Any) -> None:
    tensors = [
        each for each in (*op.operands, *op.results) if isinstance(each.type, ir.RankedTensorType)
    ]
    if all(each.type.has_static_shape for each in tensors):
        return
    if op.name.startswith("linalg.") and (maps := linalg.get_indexing_maps(op)) is not None:
        loops: dict[int, Any] = {}
        for operand, axes in zip(op.operands, maps, strict=True):
            for axis, loop in enumerate(axes.value.results):
                if isinstance(loop, ir.AffineDimExpr):
                    size = mlir.size(operand, axis)
                    _require_equal(loops.setdefault(loop.position, size), size)
    elif op.name == "tensor.cast":
        for axis, size in enumerate(op.result.type.shape):
            if size >= 0:
                _require_equal(mlir.size(op.operands[0], axis), mlir.index(size))
    elif op.name in ("tensor.reshape", "tensor.expand_shape"):
        with ir.InsertionPoint.after(op):
            _require_equal(_count(op.operands[0]), _count(op.result))


def _count(tensor: Any) -> Any:
    count = mlir.index(1)
    for axis in range(tensor.type.rank):
        count = make("arith.muli", count.type, count, mlir.size(tensor, axis))
    return count


def _require_equal(a: Any, b: Any) -> None:
    if a != b:
        mlir.require(mlir.compare("eq", a, b), "its operands' sizes do not agree")


def _comes_from_data(value: Any) -> bool:
    pending = [value]
    seen: set[Any] = set()
    while pending:
        if (op := mlir.producer(pending.pop())) is None or op.name == "tensor.extract":
            return True
        if op.regions:
            return True
        if op.name.startswith(("arith.", "math.", "affine.")):
            pending += set(op.operands) - seen
            seen.update(op.operands)
    return False


def _last(tensor: Any, axis: int, kernel: Any) -> Any:
    with ir.InsertionPoint(kernel):
        return make("arith.subi", ir.IndexType.get(), mlir.size(tensor, axis), mlir.index(1))


def _clamp(position: Any, last: Any) -> Any:
    """In 64 bits, since an index has 32 on some devices."""
    wide = ir.IntegerType.get_signless(64)
    if (cast := mlir.producer(position)) is not None and cast.name == "arith.index_cast":
        position = cast.operands[0]
    position, last = _convert(position, wide), _convert(last, wide)
    return make(
        "arith.maxsi", wide, make("arith.minsi", wide, position, last), mlir.integer(wide, 0)
    )


def _convert(value: Any, kind: Any) -> Any:
    if value.type == kind:
        return value
    if isinstance(value.type, ir.IndexType) or isinstance(kind, ir.IndexType):
        return make("arith.index_cast", kind, value)
    return make("arith.extsi" if value.type.width < kind.width else "arith.trunci", kind, value)


def _clamp_indices(extract: Any, kernel: Any) -> None:
    tensor, *positions = extract.operands
    for axis, position in enumerate(positions):
        if _comes_from_data(position):
            clamped = _clamp(position, _last(tensor, axis, kernel))
            extract.operands[axis + 1] = _convert(clamped, position.type)


def _clamp_index_tensor(op: Any) -> None:
    """Its last axis holds an index for each axis in the map, unless there is just one."""
    indices = op.operands[1]
    indexed = op.operands[len(op.operands) - 1] if op.name.endswith("scatter") else op.operands[0]
    kind, lasts = indices.type, []
    for axis in op.attributes["dimension_map"]:
        # A slice starts at each index, and reaches to the end along an axis that has none.
        lasts.append(_last(indexed, axis, op))
    identity = ir.AffineMap.get_identity(kind.rank)
    generic = mlir.generic(kind, [indices] * 2, [identity] * 2, ["parallel"] * kind.rank)
    body = generic.regions[0].blocks.append(kind.element_type, kind.element_type)
    with ir.InsertionPoint(body):
        last = lasts[0]
        for column, other in enumerate(lasts[1:], 1):
            axis = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), kind.rank - 1)
            here = mlir.compare("eq", make("linalg.index", last.type, dim=axis), mlir.index(column))
            last = make("arith.select", last.type, here, other, last)
        clamped = _convert(_clamp(body.arguments[0], last), kind.element_type)
        ir.Operation.create("linalg.yield", [], [clamped])
    op.operands[1] = generic.result


def _guard_divisor(op: Any) -> None:
    """Divides by 1 in place of 0, and where the least integer divided by -1 would overflow."""
    dividend, divisor = op.operands
    kind = divisor.type
    traps = mlir.compare("eq", divisor, mlir.integer(kind, 0))
    if op.name in _DIVISIONS and isinstance(kind, ir.IntegerType):
        least = mlir.compare("eq", dividend, mlir.integer(kind, -(1 << (kind.width - 1))))
        overflows = make(
            "arith.andi", traps.type, least, mlir.compare("eq", divisor, mlir.integer(kind, -1))
        )
        traps = make("arith.ori", traps.type, traps, overflows)
    op.operands[1] = make("arith.select", kind, traps, mlir.integer(kind, 1), divisor)
