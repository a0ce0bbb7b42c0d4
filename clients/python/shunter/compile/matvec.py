"""The product of one f32 row with a matrix of weights, as in each layer of a decoder at batch 1.

Its time goes on fetching the weights and on the launch. So this kernel fetches them while the
commands before it still run, which a library's cannot, and takes in a layer norm of the row.
"""

import dataclasses
import operator
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import library
from .graph import arguments, aten, calls, constant, value
from .kernels import EARLY_LAUNCH_CAPABILITY, Kernel

# A block holds this many weights in its registers, and at least those of one output.
_BLOCK_WEIGHTS = 8192
_WARPS = 8
# Fewer would leave some of a large card idle.
_LEAST_BLOCKS = 160


def suits(gemm: Any) -> bool:
    _, b, bias = gemm.args[:3]
    weights, a = constant(b), gemm.args[0].meta.get("val")
    if a is None or weights is None or (bias is not None and constant(bias) is None):
        return False
    fixed = all(isinstance(size, int) for size in a.shape)
    one_row = fixed and a.ndim == 2 and a.shape[0] == 1 and a.shape[1] <= _BLOCK_WEIGHTS
    return one_row and a.dtype == torch.float32 and weights.numel() > 0


def use_kernel(graph: Any) -> None:
    """The weights must already be stored by output."""
    for node in filter(suits, calls(graph, library.gemm)):
        a, *rest = node.args
        norm = _layer_norm_behind(a)
        node.target, node.args = library.matvec, (a, *rest, None, None, 0.0)
        if norm is not None:
            with graph.inserting_before(node):
                a = graph.call_function(aten.reshape.default, (norm["input"], [1, -1]))
            node.args = (a, *rest, norm["weight"], norm["bias"], norm["eps"])


def _layer_norm_behind(row: Any) -> dict[str, Any] | None:
    """Its arguments, if it is over the whole row and has a gain and a shift that are weights."""
    terms = value(row).shape[1]
    while row.target == aten.reshape.default:
        row = row.args[0]
    if row.target != operator.getitem or row.args[1] != 0:
        return None
    if row.args[0].target != aten.native_layer_norm.default:
        return None
    norm = arguments(row.args[0])
    if any(constant(norm[name]) is None for name in ("weight", "bias")):
        return None
    return norm if list(norm["normalized_shape"]) == [terms] else None


@dataclasses.dataclass(frozen=True)
class Product:
    # Those of library.matvec that it has, in order.
    operands: tuple[str, ...]
    terms: int
    outputs: int
    activation: str
    epsilon: float

    @property
    def blocks(self) -> int:
        return -(-self.outputs // self._rows)

    @property
    def _width(self) -> int:
        return 1 << (self.terms - 1).bit_length()

    @property
    def _rows(self) -> int:
        rows = max(_BLOCK_WEIGHTS // self._width, 1)
        while rows > 1 and self.outputs < rows * _LEAST_BLOCKS:
            rows //= 2
        return rows

    def compile(self, capability: int) -> Any:
        early = capability >= EARLY_LAUNCH_CAPABILITY
        pointers = frozenset([*self.operands, "out"])
        signature = {n: "*fp32" if n in pointers else "constexpr" for n in _KERNEL.arg_names}
        constants = dict.fromkeys(name for name in signature if name not in pointers) | {
            "terms": self.terms,
            "outputs": self.outputs,
            "activation": self.activation,
            "epsilon": self.epsilon,
            "rows": self._rows,
            "width": self._width,
            "early": early,
        }
        warps = min(max(self._rows * self._width // 256, 1), _WARPS)
        options = {"num_warps": warps, "launch_pdl": early}
        return Kernel(_KERNEL, signature, constants, pointers, options).compile(capability)


def matvec(
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    terms: tl.constexpr,
    outputs: tl.constexpr,
    activation: tl.constexpr,
    epsilon: tl.constexpr,
    rows: tl.constexpr,
    width: tl.constexpr,
    early: tl.constexpr,
) -> None:
    if early:
        tl.extra.cuda.gdc_launch_dependents()
    row = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)
    column = tl.arange(0, width)[None, :]
    is_row, is_column = row < outputs, column < terms
    # Each is used once in a call, so it should not push anything else out of the cache.
    weights = tl.load(
        b + row[:, None] * terms + column,
        is_row[:, None] & is_column,
        0.0,
        eviction_policy="evict_first",
    )
    y = tl.zeros([rows], tl.float32)
    if bias is not None:
        y = tl.load(bias + row, is_row, 0.0)
    if gain is not None:
        gains = tl.load(gain + column, is_column, 0.0)
        shifts = tl.load(shift + column, is_column, 0.0)

    if early:
        tl.extra.cuda.gdc_wait()
    x = tl.load(a + column, is_column, 0.0)
    if addend is not None:
        y += tl.load(addend + row, is_row, 0.0)
    if gain is not None:
        x = tl.where(is_column, x - tl.sum(x, 1, keep_dims=True) / terms, 0.0)
        variance = tl.sum(x * x, 1, keep_dims=True) / terms
        x = x * libdevice.rsqrt(variance + epsilon) * gains + shifts
    y += tl.sum(weights * x, 1)
    if activation == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif activation == "gelu":
        y = 0.5 * y * (1 + libdevice.erf(0.7071067811865476 * y))
    elif activation == "gelu_tanh":
        y = 0.5 * y * (1 + libdevice.tanh(0.7978845608028654 * (y + 0.044715 * y * y * y)))
    tl.store(out + row, y, is_row)


_KERNEL = triton.jit(matvec)
