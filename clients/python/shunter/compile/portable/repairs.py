"""Rewrites, at the end of IREE's `input` phase, what it would otherwise compile wrongly."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg

from . import mlir


def repair(module: Any) -> None:
    for op in list(mlir.within(module)):
        if op.name.startswith("linalg.") and len(op.results) == 1 and op.regions:
            with op.context, op.location, ir.InsertionPoint(op):
                _order_loops(op)


def _order_loops(op: Any) -> None:
    """Numbers a reduction's loops in the order of its result's axes.

    On Vulkan, threads are dealt out by loop. In any other order, as a depthwise convolution has,
    one thread zeroes an element while another is adding to it.
    """
    if (attribute := linalg.get_indexing_maps(op)) is None:
        return
    maps = [each.value for each in attribute]
    kept = [axis.position for axis in maps[-1].results if isinstance(axis, ir.AffineDimExpr)]
    count = maps[-1].n_dims
    order = kept + [loop for loop in range(count) if loop not in kept]
    if len(kept) == count or kept == sorted(kept):
        return
    renaming = ir.AffineMap.get(
        count, 0, [ir.AffineDimExpr.get(order.index(i)) for i in range(count)]
    )
    maps = [ir.AffineMap.get(count, 0, [x.compose(renaming) for x in m.results]) for m in maps]
    kinds = ["parallel" if loop in kept else "reduction" for loop in order]
    generic = mlir.generic(op.result.type, list(op.operands), maps, kinds)
    op.regions[0].blocks[0].append_to(generic.regions[0])
    for inner in mlir.within(generic):
        if inner.name == "linalg.index":
            loop = inner.attributes["dim"]
            inner.attributes["dim"] = ir.IntegerAttr.get(loop.type, order.index(loop.value))
    op.result.replace_all_uses_with(generic.result)
    op.erase()
