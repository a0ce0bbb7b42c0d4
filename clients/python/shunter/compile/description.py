"""What a user says about a @triton.jit kernel so that it can be called as a module."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Input:
    """A dense row-major tensor that the kernel only reads."""

    # "f32", "bf16", "i64", "bool" and so on.
    type: str
    # Numbers, or expressions over the dimensions.
    shape: Sequence[int | str]


@dataclasses.dataclass(frozen=True)
class Output:
    """A dense row-major tensor that the kernel writes."""

    type: str
    shape: Sequence[int | str]
    # Start as zeros, for a kernel that accumulates. Otherwise it must write every element.
    zeroed: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class TritonKernel:
    """One launch of a @triton.jit function."""

    function: Any
    # By parameter: an Input, an Output, a number, None, or an expression over the dimensions. A
    # tl.constexpr parameter takes its value.
    arguments: Mapping[str, object]
    # Numbers or expressions, for up to three axes.
    grid: Sequence[int | str]
    # The least and greatest value of each, by name.
    dimensions: Mapping[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    # Triton's launch options, such as num_warps and num_stages.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
