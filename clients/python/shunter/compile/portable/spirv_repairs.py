"""Changes IREE's SPIR-V where a driver would get it wrong."""

from typing import Any

from . import mlir


def repair(module: Any) -> None:
    """`module` is at the end of IREE's `executable-targets` phase.

    IREE gives a kernel's inputs and outputs one type of block. If one variable of a type is marked
    as not writable, NVIDIA's driver takes them all to be constant, and a kernel that sums in its
    output reads stale values. Other kernels keep the marks, which make them quicker.
    """
    for code in (op for op in mlir.within(module) if op.name == "spirv.module"):
        operations = list(mlir.within(code))
        buffers = [
            op
            for op in operations
            if op.name == "spirv.GlobalVariable" and "binding" in op.attributes
        ]
        inputs = [op for op in buffers if "non_writable" in op.attributes]
        outputs = set(map(mlir.symbol, buffers)) - set(map(mlir.symbol, inputs))
        pointers = [
            op.result
            for op in operations
            if op.name == "spirv.mlir.addressof" and op.attributes["variable"].value in outputs
        ]
        if not all(map(_is_only_stored_to, pointers)):
            for op in inputs:
                del op.attributes["non_writable"]


def _is_only_stored_to(pointer: Any) -> bool:
    users = (use.owner.operation for use in pointer.uses)
    return all(
        _is_only_stored_to(op.result)
        if op.name == "spirv.AccessChain"
        else op.name == "spirv.Store"
        for op in users
    )
