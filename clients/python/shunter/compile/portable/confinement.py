"""Keeps a caller's data from crashing the worker, or reading memory that is not the call's.

IREE trusts indices, divisors and sizes. These rewrites, at the end of its `input` phase, clamp
each read's index, drop each write that would stray, and replace the divisors on which a processor
traps. `size_checks` sees to the sizes.
"""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import tensor as tensors

from . import mlir, size_checks
from .mlir import make
from .refusal import FinalRefusalError

_DIVISIONS = {f"arith.{name}" for name in ("divsi", "remsi", "floordivsi", "ceildivsi")}
_UNSIGNED_DIVISIONS = {f"arith.{name}" for name in ("divui", "remui", "ceildivui")}


def confine(module: Any) -> None:
    for op in list(mlir.within(module)):
        with op.context, op.location, ir.InsertionPoint(op):
            if op.name in ("iree_linalg_ext.scatter", "iree_linalg_ext.gather"):
                size_checks.add(op)
                indices = op.operands[1]
                _clamp_index_tensor(op)
                if op.name.endswith("scatter"):
                    _drop_strays(op, indices)
            elif (kernel := _kernel_around(op)) is None:
                size_checks.add(op)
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
    varies = size_checks.varies(kernel) or size_checks.varies(extract)
    for axis, position in enumerate(positions):
        source = mlir.producer(position)
        counted = source is not None and source.name == "linalg.index"
        if varies and counted and source.parent == extract.parent == kernel:
            with ir.InsertionPoint(kernel):
                size_checks.require_within(kernel, source.attributes["dim"].value, tensor, axis)
        elif varies or _comes_from_data(position):
            clamped = _clamp(position, _last(tensor, axis, kernel))
            extract.operands[axis + 1] = _convert(clamped, position.type)


def _clamp_index_tensor(op: Any) -> None:
    """Its last axis holds an index for each axis in the map, unless there is just one."""
    indices = op.operands[1]
    indexed = op.operands[len(op.operands) - 1] if op.name.endswith("scatter") else op.operands[0]
    kind, lasts = indices.type, []
    for axis in op.attributes["dimension_map"]:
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


def _drop_strays(scatter: Any, original: Any) -> None:
    """Masks each update whose indices have been clamped. JAX's own functions rely on this."""
    updates, clamped, *masks, whole = scatter.operands
    depth = len(scatter.attributes["dimension_map"])
    rank = updates.type.rank - whole.type.rank + depth
    flag, identity = ir.IntegerType.get_signless(1), ir.AffineMap.get_identity(rank)
    columns = [
        ir.AffineMap.get(rank, 0, [*identity.results, ir.AffineConstantExpr.get(column)])
        if original.type.rank > rank
        else identity
        for column in range(depth)
    ]
    shape = updates.type.shape[:rank]
    empty = tensors.empty(
        [n if n >= 0 else mlir.size(updates, a) for a, n in enumerate(shape)], flag
    )
    operands = [*[original] * depth, *[clamped] * depth, *masks, empty]
    maps = [*columns, *columns, *[identity] * (len(masks) + 1)]
    mask = mlir.generic(empty.type, operands, maps, ["parallel"] * rank)
    body = mask.regions[0].blocks.append(*(each.type.element_type for each in operands))
    with ir.InsertionPoint(body):
        values = list(body.arguments)
        kept = values[2 * depth] if masks else mlir.integer(flag, 1)
        for before, after in zip(values[:depth], values[depth : 2 * depth], strict=True):
            kept = make("arith.andi", flag, kept, mlir.compare("eq", before, after))
        ir.Operation.create("linalg.yield", [], [kept])
    attributes = {name: scatter.attributes[name] for name in scatter.attributes}
    operands = [updates, clamped, mask.result, whole]
    masked = ir.Operation.create(scatter.name, [whole.type], operands, attributes, regions=1)
    scatter.regions[0].blocks[0].append_to(masked.regions[0])
    scatter.result.replace_all_uses_with(masked.result)
    scatter.erase()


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
