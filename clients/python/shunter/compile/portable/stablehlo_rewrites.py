"""Replaces StableHLO's operations on sizes that vary, which IREE lacks, with ones that it has."""

import re
from typing import Any

from iree.compiler import ir

from . import mlir

_INDEXING = ("stablehlo.gather", "stablehlo.dynamic_gather", "stablehlo.scatter")


def apply(module: Any) -> None:
    for op in list(mlir.within(module)):
        for hint in [name for name in op.attributes if name.startswith("sdy.")]:
            del op.attributes[hint]
        with op.context, op.location, ir.InsertionPoint(op):
            if op.name in _INDEXING:
                _make_indices_signed(op)
            if op.name == "stablehlo.dynamic_reshape":
                op.result.replace_all_uses_with(
                    mlir.make("tensor.reshape", op.result.type, *op.operands)
                )
            elif op.name == "stablehlo.concatenate" and _is_plain_and_varies(op.result.type):
                # Unlike IREE's own form, it gets a check of its sizes.
                axis = op.attributes["dimension"]
                op.result.replace_all_uses_with(
                    mlir.make("tensor.concat", op.result.type, *op.operands, dim=axis)
                )
            elif op.name == "stablehlo.dynamic_gather" and _is_slice(op):
                op.result.replace_all_uses_with(_as_slice(op))
            elif op.name == "stablehlo.custom_call" and _target_of(op) == "shape_assertion":
                holds = mlir.make("tensor.extract", ir.IntegerType.get_signless(1), op.operands[0])
                mlir.require(holds, "the shapes are not those that it was exported for")
            else:
                continue
        op.erase()


def _make_indices_signed(op: Any) -> None:
    """IREE would take a large unsigned one as negative."""
    place = len(op.results)
    indices = op.operands[place]
    if not (kind := indices.type.element_type).is_unsigned:
        return
    if kind.width == 64:
        bounds = [ir.Attribute.parse(f"dense<{each}> : tensor<ui64>") for each in (0, 2**63 - 1)]
        low, high = (mlir.make("stablehlo.constant", each.type, value=each) for each in bounds)
        indices = mlir.make("stablehlo.clamp", indices.type, low, indices, high)
    wide = ir.RankedTensorType.get(indices.type.shape, ir.IntegerType.get_signless(64))
    op.operands[place] = mlir.make("stablehlo.convert", wide, indices)


def _is_plain_and_varies(kind: Any) -> bool:
    return not kind.has_static_shape and not str(kind.element_type).startswith("ui")


def _target_of(call: Any) -> str:
    return str(call.attributes["call_target_name"].value)


def _is_slice(gather: Any) -> bool:
    """JAX slices an axis that varies with a gather of one block."""
    source, starts, _ = gather.operands
    return bool(starts.type.rank == 1 and gather.result.type.rank == source.type.rank) and (
        "index_vector_dim" not in str(gather.attributes["dimension_numbers"])
    )


def _as_slice(gather: Any) -> Any:
    source, starts, sizes = gather.operands
    index = ir.IndexType.get()

    def element(vector: Any, place: int) -> Any:
        value = mlir.make("tensor.extract", vector.type.element_type, vector, mlir.index(place))
        return mlir.make("arith.index_cast", index, value)

    found = re.search(r"start_index_map = \[(.*?)\]", str(gather.attributes["dimension_numbers"]))
    mapped = [int(axis) for axis in found[1].split(",")] if found else []
    offsets, extents = [], []
    for axis in range(source.type.rank):
        extents.append(element(sizes, axis))
        start = element(starts, mapped.index(axis)) if axis in mapped else mlir.index(0)
        room = mlir.make(
            "arith.subi",
            index,
            mlir.size(source, axis),
            extents[-1],
        )
        offsets.append(
            mlir.make(
                "arith.maxsi", index, mlir.make("arith.minsi", index, start, room), mlir.index(0)
            )
        )
    shape = gather.result.type.shape
    varying = [extent for extent, size in zip(extents, shape, strict=True) if size < 0]
    return mlir.make(
        "tensor.extract_slice",
        gather.result.type,
        source,
        *offsets,
        *varying,
        static_offsets=ir.DenseI64ArrayAttr.get([ir.ShapedType.get_dynamic_size()] * len(shape)),
        static_sizes=ir.DenseI64ArrayAttr.get(shape),
        static_strides=ir.DenseI64ArrayAttr.get([1] * len(shape)),
        operandSegmentSizes=ir.DenseI32ArrayAttr.get([1, len(offsets), len(varying), 0]),
    )
