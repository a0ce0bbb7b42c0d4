"""Parts the operations that IREE would put in one Vulkan kernel, and get wrong.

It deals out a kernel's threads for each operation by itself, with no barrier between them. Unless
both deal alike, one thread uses an element that another has yet to write.
"""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg

from . import mlir
from .refusal import FinalRefusalError


def prevent(module: Any) -> None:
    for op in list(mlir.within(module)):
        with op.context, op.location, ir.InsertionPoint(op):
            if op.name == "iree_linalg_ext.fft":
                raise FinalRefusalError(mlir.place(op.location), "IREE's threads race in an FFT")
            if op.name == "iree_linalg_ext.arg_compare":
                for place in range(len(op.operands) - len(op.results), len(op.operands)):
                    op.operands[place] = _barrier(op.operands[place])
            elif op.name.startswith("linalg.") and op.regions and op.results:
                _part_reduction(op)


def _barrier(value: Any) -> Any:
    sizes = [mlir.size(value, axis) for axis, size in enumerate(value.type.shape) if size < 0]
    hidden = mlir.make("util.optimization_barrier", value.type, value)
    return mlir.make("flow.tensor.tie_shape", value.type, hidden, *sizes) if sizes else hidden


def _part_reduction(op: Any) -> None:
    if (attribute := linalg.get_indexing_maps(op)) is None:
        return
    maps = [each.value for each in attribute]
    kept = mlir.loops_in(maps[-1])
    if len(kept) == maps[-1].n_dims:
        return
    # What widens a product's operand would join its kernel.
    if (inputs := len(maps) - len(op.results)) > 1:
        for place in range(inputs):
            value = op.operands[place]
            made = (source := mlir.producer(value)) is not None and source.name != "arith.constant"
            if made and isinstance(value.type, ir.RankedTensorType):
                op.operands[place] = _barrier(value)
    # IREE fuses a matrix product only with what takes its elements one for one.
    if len(kept) < 2 or not (linalg.isa_contraction_op(op) or "conv" in op.name):
        for result in op.results:
            uses = [(use.owner, use.operand_number) for use in result.uses]
            with ir.InsertionPoint.after(op):
                parted = _barrier(result)
            for user, place in uses:
                user.operands[place] = parted
    if kept != sorted(kept) and len(op.results) == 1:
        _order_loops(op, maps, kept)


def _order_loops(op: Any, maps: list[Any], kept: list[int]) -> None:
    """Numbers the loops in the order of the result's axes, as the fill before it has them."""
    count = maps[-1].n_dims
    order = kept + [loop for loop in range(count) if loop not in kept]
    renaming = [ir.AffineDimExpr.get(order.index(loop)) for loop in range(count)]
    renamed = ir.AffineMap.get(count, 0, renaming)
    maps = [ir.AffineMap.get(count, 0, [x.compose(renamed) for x in m.results]) for m in maps]
    for inner in mlir.within(mlir.make_generic(op, maps)):
        if inner.name == "linalg.index":
            loop = inner.attributes["dim"]
            inner.attributes["dim"] = ir.IntegerAttr.get(loop.type, order.index(loop.value))
