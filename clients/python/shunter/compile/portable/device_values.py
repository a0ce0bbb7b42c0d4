"""Keeps on the device the scalars that come from a tensor's values, such as a quantiser's scale.

Front ends read these on the host and pass them to the next kernel, which a module cannot do. So the
read, and the arithmetic after it, move into that kernel. This runs after `host_values`, which has
replaced every read that needs no data.
"""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from . import mlir

_QUANTISERS = ("iree_linalg_ext.quantize_affine", "iree_linalg_ext.dequantize_affine")


def keep_on_device(module: Any) -> None:
    from_data: set[Any] = set()
    for op in [op for op in mlir.within(module) if op.parent.name in mlir.HOST_PARENTS]:
        with op.context, op.location, ir.InsertionPoint(op):
            for inner in mlir.within(op) if op.name == "linalg.generic" else ():
                with ir.InsertionPoint(inner):
                    for place, value in enumerate(list(inner.operands)):
                        inner.operands[place] = _repeat(value, from_data, {})
            places = [place for place, value in enumerate(op.operands) if value in from_data]
            if _reads_data(op) or (places and _is_scalar_arithmetic(op)):
                from_data.update(op.results)
            elif places:
                _take_as_tensors(op, places, from_data)


def _reads_data(op: Any) -> bool:
    if op.name != "tensor.extract":
        return False
    source = mlir.producer(op.operands[0])
    return source is None or source.name != "arith.constant"


def _is_scalar_arithmetic(op: Any) -> bool:
    tensors = any(isinstance(each.type, ir.RankedTensorType) for each in op.results)
    return op.name.startswith(("arith.", "math.")) and not tensors


def _repeat(value: Any, from_data: set[Any], copies: dict[Any, Any]) -> Any:
    """Computes `value` again, at the current insertion point."""
    if value in from_data and value not in copies:
        op = mlir.producer(value)
        operands = [_repeat(each, from_data, copies) for each in op.operands]
        copy = op.clone()
        for place, operand in enumerate(operands):
            copy.operands[place] = operand
        copies.update(zip(op.results, copy.results, strict=True))
    return copies.get(value, value)


def _as_tensor(value: Any, shape: list[int], from_data: set[Any]) -> Any:
    empty = tensor.empty(shape, value.type)
    identity = ir.AffineMap.get_identity(len(shape))
    generic = mlir.generic(empty.type, [empty], [identity], ["parallel"] * len(shape))
    with ir.InsertionPoint(generic.regions[0].blocks.append(value.type)):
        ir.Operation.create("linalg.yield", [], [_repeat(value, from_data, {})])
    return generic.result


def _take_as_tensors(op: Any, places: list[int], from_data: set[Any]) -> None:
    """Any other user, such as a slice, still needs the value on the host, and will be refused."""
    if op.name == "tensor.from_elements" and len(op.operands) == 1:
        op.result.replace_all_uses_with(_as_tensor(op.operands[0], op.result.type.shape, from_data))
    elif op.name in _QUANTISERS or linalg.get_indexing_maps(op) is not None:
        for place in places:
            op.operands[place] = _as_tensor(op.operands[place], [], from_data)
        if op.name not in (*_QUANTISERS, "linalg.generic"):
            # IREE expects a named operation's scalars to be scalars.
            mlir.make_generic(op, [each.value for each in linalg.get_indexing_maps(op)])
