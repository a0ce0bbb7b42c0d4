"""Puts convolutions' channels last, the only layout for which IREE has quick kernels.

Its own pass for this fails on sizes that vary. It does remove the transposes between neighbours.
"""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from . import mlir

_KEPT_ATTRIBUTES = ("strides", "dilations", "operandSegmentSizes")


def convert(module: Any) -> None:
    for op in list(mlir.within(module)):
        if op.name == "linalg.conv_2d_nchw_fchw":
            with op.context, op.location, ir.InsertionPoint(op):
                _convert(op)


def _convert(op: Any) -> None:
    orders = [0, 2, 3, 1], [2, 3, 1, 0], [0, 2, 3, 1]
    operands = list(map(_transpose, op.operands, orders))
    attributes = {name: op.attributes[name] for name in _KEPT_ATTRIBUTES if name in op.attributes}
    new = ir.Operation.create(
        "linalg.conv_2d_nhwc_hwcf", [operands[-1].type], operands, attributes, regions=1
    )
    op.regions[0].blocks[0].append_to(new.regions[0])
    op.result.replace_all_uses_with(_transpose(new.result, [0, 3, 1, 2]))
    op.erase()


def _transpose(value: Any, order: list[int]) -> Any:
    shape = value.type.shape
    sizes = [shape[axis] if shape[axis] >= 0 else mlir.size(value, axis) for axis in order]
    empty = tensor.empty(sizes, value.type.element_type)
    return linalg.transpose(value, outs=[empty], permutation=order).results[0]
