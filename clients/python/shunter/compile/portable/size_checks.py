"""Makes a requirement of each agreement between sizes that one of IREE's operations assumes."""

from collections.abc import Iterator
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg

from . import mlir
from .mlir import make, size


def add(op: Any) -> None:
    """`op` is directly in the host program, and the insertion point is before it."""
    if op.name in ("tensor.extract_slice", "tensor.insert_slice"):
        _check_slice(op)
    elif op.name == "tensor.pad":
        _check_padding(op)
    elif not varies(op):
        return
    elif op.name.startswith("linalg.") and (maps := linalg.get_indexing_maps(op)) is not None:
        loops: dict[int, Any] = {}
        for loop, extent in _extents(op, maps):
            _require_equal(loops.setdefault(loop, extent), extent)
    elif op.name == "tensor.cast":
        for axis, fixed in enumerate(op.result.type.shape):
            if fixed >= 0:
                _require_equal(size(op.operands[0], axis), mlir.index(fixed))
    elif op.name in ("tensor.reshape", "tensor.expand_shape"):
        with ir.InsertionPoint.after(op):
            _require_equal(_count(op.operands[0]), _count(op.result))
    elif op.name == "tensor.concat":
        first, *others = op.operands
        for axis in set(range(first.type.rank)) - {op.attributes["dim"].value}:
            for other in others:
                _require_equal(size(first, axis), size(other, axis))
    elif op.name in ("iree_linalg_ext.scatter", "iree_linalg_ext.gather"):
        _check_indexing(op)


def varies(op: Any) -> bool:
    kinds = [each.type for each in (*op.operands, *op.results)]
    return any(isinstance(k, ir.RankedTensorType) and not k.has_static_shape for k in kinds)


def require_within(kernel: Any, loop: int, tensor: Any, axis: int) -> None:
    """The kernel reads along that axis by that loop's counter."""
    extent = dict(_extents(kernel, linalg.get_indexing_maps(kernel)))[loop]
    mlir.require(mlir.compare("sle", extent, size(tensor, axis)), "it reads past an operand's end")


def _extents(op: Any, maps: Any) -> Iterator[tuple[int, Any]]:
    for operand, axes in zip(op.operands, maps, strict=True):
        for axis, loop in enumerate(axes.value.results):
            if isinstance(loop, ir.AffineDimExpr):
                yield loop.position, size(operand, axis)


def _check_slice(op: Any) -> None:
    place = int(op.name == "tensor.insert_slice")
    whole, *given = list(op.operands)[place:]
    if not given and whole.type.has_static_shape:
        return
    rest, unknown = iter(given), ir.ShapedType.get_dynamic_size()
    parts = [
        [next(rest) if x == unknown else mlir.index(x) for x in op.attributes[f"static_{name}"]]
        for name in ("offsets", "sizes", "strides")
    ]
    zero, index, flag = mlir.index(0), ir.IndexType.get(), ir.IntegerType.get_signless(1)
    for axis, (first, count, stride) in enumerate(zip(*parts, strict=True)):
        span = make("arith.muli", index, make("arith.subi", index, count, mlir.index(1)), stride)
        empty = mlir.compare("eq", count, zero)
        for holds in (
            mlir.compare("sge", make("arith.minsi", index, first, span), zero),
            mlir.compare("slt", make("arith.addi", index, first, span), size(whole, axis)),
        ):
            mlir.require(
                make("arith.ori", flag, empty, holds), "its slice is not within the tensor"
            )


def _check_padding(op: Any) -> None:
    """The amounts may come from a tensor, whatever the types say of the sizes."""
    source, *given = op.operands
    if not given:
        return
    for amount in given:
        mlir.require(mlir.compare("sge", amount, mlir.index(0)), "its padding is negative")
    rest, unknown, index = iter(given), ir.ShapedType.get_dynamic_size(), ir.IndexType.get()
    lows, highs = (
        [next(rest) if x == unknown else mlir.index(x) for x in op.attributes[f"static_{name}"]]
        for name in ("low", "high")
    )
    for axis, (fixed, low, high) in enumerate(zip(op.result.type.shape, lows, highs, strict=True)):
        if fixed >= 0:
            added = make("arith.addi", index, low, high)
            _require_equal(make("arith.addi", index, size(source, axis), added), mlir.index(fixed))


def _check_indexing(op: Any) -> None:
    """The pieces have the indices' leading axes, and then the whole tensor's trailing ones."""
    first, indices, *_, last = op.operands
    pieces, whole = (first, last) if op.name.endswith("scatter") else (last, first)
    trailing = whole.type.rank - len(op.attributes["dimension_map"])
    for axis in range(pieces.type.rank - trailing):
        _require_equal(size(pieces, axis), size(indices, axis))
    for back in range(1, trailing + 1):
        _require_equal(size(pieces, pieces.type.rank - back), size(whole, whole.type.rank - back))


def _count(tensor: Any) -> Any:
    count = mlir.index(1)
    for axis in range(tensor.type.rank):
        count = make("arith.muli", count.type, count, size(tensor, axis))
    return count


def _require_equal(a: Any, b: Any) -> None:
    if a != b:
        mlir.require(mlir.compare("eq", a, b), "its operands' sizes do not agree")
