"""Changes IREE's SPIR-V where a driver would get it wrong."""

from typing import Any

from . import mlir


def repair(module: Any) -> None:
    """`module` is at the end of IREE's `executable-targets` phase.

    IREE gives a kernel's inputs and outputs one type of block. If one variable of a type is marked
    as not writable, NVIDIA's driver takes them all to be constant, and a kernel that sums in its
    output reads stale values.
    """
    for op in mlir.within(module):
        if op.name == "spirv.GlobalVariable" and "non_writable" in op.attributes:
            del op.attributes["non_writable"]
