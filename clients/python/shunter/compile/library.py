"""The module format's library calls as PyTorch operators, and their lowering in Inductor.

Inductor generates kernels for everything around them, and meets the layouts that they ask for.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch._inductor.virtualized import V

from .hook_operator import hook
from .manifest import ALIGNMENT, Message

_LIBRARY = torch.library.Library("shunter", "FRAGMENT")
_LIBRARY.define("gemm(Tensor a, Tensor b, Tensor? bias, Tensor? addend, str activation) -> Tensor")
_LIBRARY.define(
    "convolution(Tensor input, Tensor filter, Tensor? bias, Tensor? addend, str activation, "
    "int[] stride, int[] padding, int[] dilation, int groups) -> Tensor"
)
_LIBRARY.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? bias, float? scale, bool causal) "
    "-> Tensor"
)
_LIBRARY.define(
    "matvec(Tensor a, Tensor b, Tensor? bias, Tensor? addend, str activation, Tensor? gain, "
    "Tensor? shift, float epsilon) -> Tensor"
)
gemm = torch.ops.shunter.gemm.default
convolution = torch.ops.shunter.convolution.default
attention = torch.ops.shunter.attention.default
# Not a command: it becomes a dispatch of the kernel in matvec.py.
matvec = torch.ops.shunter.matvec.default

# Attention's result has heads inside queries, which is how the next product wants it.
_ATTENTION_ORDER = (0, 2, 1, 3)


@dataclasses.dataclass(frozen=True)
class Operand:
    """A tensor in memory, with the strides to declare for it."""

    node: Any
    strides: Sequence[Any]


class LibraryCall(ir.ExternKernelOut):  # type: ignore[misc]
    """One command. `operands` and `settings` are named after the fields of its message."""

    def __init__(
        self,
        command: str,
        operands: dict[str, Operand | None],
        shape: Sequence[Any],
        order: Sequence[int],
        settings: Message,
    ) -> None:
        self.command = command
        self.operands = {name: operand for name, operand in operands.items() if operand}
        self.settings = settings
        inputs = [operand.node for operand in self.operands.values()]
        layout = ir.FixedLayout(
            inputs[0].get_device(), inputs[0].get_dtype(), shape, dense_strides(shape, order)
        )
        super().__init__(layout, inputs, python_kernel_name=f"shunter.{command}")


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """The strides that pack `shape` with its axes in `order`, outermost first."""
    strides: list[Any] = [1] * len(shape)
    for outer, inner in reversed(list(itertools.pairwise(order))):
        strides[outer] = strides[inner] * shape[inner]
    return strides


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _fake(like: Any, shape: Sequence[Any], order: Sequence[int]) -> Any:
    return like.new_empty_strided(shape, dense_strides(shape, order))


def _fake_gemm(a: Any, b: Any, *_: Any) -> Any:
    return a.new_empty([*a.shape[:-1], b.shape[-1]])


def _fake_convolution(image: Any, weights: Any, *rest: Any) -> Any:
    stride, padding, dilation = rest[3:6]
    spatial = [
        (image.shape[i + 2] + 2 * padding[i] - dilation[i] * (weights.shape[i + 2] - 1) - 1)
        // stride[i]
        + 1
        for i in range(len(stride))
    ]
    return _fake(image, [image.shape[0], weights.shape[0], *spatial], channels_last(image.ndim))


def _fake_attention(query: Any, _: Any, value: Any, *__: Any) -> Any:
    return _fake(query, [*query.shape[:-1], value.shape[-1]], _ATTENTION_ORDER)


def _known(condition: Any) -> bool:
    return bool(V.graph.sizevars.statically_known_true(condition))


def _is_one(size: Any) -> bool:
    return _known(sympy.Eq(size, 1))


def _stored(tensor: Any, order: Sequence[int]) -> Any:
    """The tensor in memory. If its layout is still open, it becomes dense in `order`."""
    node = ir.ExternKernel.realize_input(tensor)
    if isinstance(node.get_layout(), ir.FlexibleLayout):
        strides = dense_strides(node.get_size(), order)
        ir.as_storage_and_layout(node, freeze=True, exact_strides=strides)
    return node


def _copied(node: Any, strides: Sequence[Any]) -> Operand:
    copy = ir.ExternKernel.copy_input(node)
    ir.as_storage_and_layout(copy, freeze=True, exact_strides=strides)
    return Operand(copy, strides)


def _is_aligned(node: Any, *strides: Any) -> bool:
    layout = V.graph.get_buffer(node.get_name()).get_layout()
    if isinstance(layout, ir.NonOwningLayout) and not layout.maybe_guard_aligned():
        return False
    return all(
        V.graph.sizevars.statically_known_multiple_of(count * node.get_dtype().itemsize, ALIGNMENT)
        for count in (node.get_layout().offset, *strides)
    )


def _with_strides(tensor: Any, strides: Sequence[Any], order: Sequence[int]) -> Operand:
    node = _stored(tensor, order)
    axes = zip(node.get_size(), node.get_stride(), strides, strict=True)
    same = all(_is_one(size) or _known(sympy.Eq(has, wants)) for size, has, wants in axes)
    return Operand(node, strides) if same and _is_aligned(node) else _copied(node, strides)


def _dense(tensor: Any, order: Sequence[int]) -> Operand | None:
    if tensor is None:
        return None
    return _with_strides(tensor, dense_strides(tensor.get_size(), order), order)


def _matrix(tensor: Any) -> Operand:
    """Row-major or column-major, with any gap between rows and any batch stride."""
    order = range(len(tensor.get_size()))
    node = _stored(tensor, order)
    shape = node.get_size()
    for inner, outer in ((-1, -2), (-2, -1)):
        strides = list(node.get_stride())
        if _is_one(shape[inner]):
            strides[inner] = 1
        if _is_one(shape[outer]):
            strides[outer] = shape[inner]
        if _is_one(strides[inner]) and _known(sympy.Ge(strides[outer], shape[inner])):
            return Operand(node, strides)
    return _copied(node, dense_strides(shape, order))


def _heads(tensor: Any) -> Operand:
    """Any layout whose rows are dense, aligned and distinct."""
    node = _stored(tensor, _ATTENTION_ORDER)
    dense = dense_strides(node.get_size(), _ATTENTION_ORDER)
    axes = zip(node.get_size(), node.get_stride(), dense, strict=True)
    strides = [wants if _is_one(size) else has for size, has, wants in axes]
    usable = _is_one(strides[-1]) and _is_aligned(node, *strides[:-1]) and 0 not in strides
    return Operand(node, strides) if usable else _copied(node, dense)


def _attention_bias(tensor: Any) -> Operand | None:
    """Rows start on aligned addresses, whatever the number of keys."""
    if tensor is None:
        return None
    *outer, keys = tensor.get_size()
    step = ALIGNMENT // tensor.get_dtype().itemsize
    strides = dense_strides([*outer, ir.FloorDiv(keys + step - 1, step) * step], range(4))
    node = ir.ExternKernel.realize_input(tensor)
    if isinstance(node.get_layout(), ir.FlexibleLayout):
        ir.as_storage_and_layout(node, freeze=True, exact_strides=strides)
    return _with_strides(node, strides, range(4))


def _lower_gemm(a: Any, b: Any, bias: Any, addend: Any, activation: str) -> Any:
    shape = [*a.get_size()[:-1], b.get_size()[-1]]
    order = range(len(shape))
    operands = {
        "a": _matrix(a),
        "b": _matrix(b),
        "bias": _dense(bias, [0]),
        "addend": _dense(addend, order),
    }
    return ir.TensorBox.create(
        LibraryCall("gemm", operands, shape, order, {"activation": activation})
    )


def _lower_matvec(a: Any, b: Any, bias: Any, addend: Any, *rest: Any) -> Any:
    activation, gain, shift, epsilon = rest
    operands = {
        "a": _dense(a, [0, 1]),
        "b": _dense(b, [1, 0]),
        "bias": _dense(bias, [0]),
        "addend": _dense(addend, [0, 1]),
        "gain": _dense(gain, [0]),
        "shift": _dense(shift, [0]),
    }
    settings = {"activation": activation, "epsilon": epsilon}
    shape = [a.get_size()[0], b.get_size()[1]]
    return ir.TensorBox.create(LibraryCall("matvec", operands, shape, [0, 1], settings))


def _lower_convolution(image: Any, weights: Any, bias: Any, addend: Any, *rest: Any) -> Any:
    order = channels_last(len(image.get_size()))
    operands = {
        "input": _dense(image, order),
        "filter": _dense(weights, order),
        "bias": _dense(bias, [0]),
        "addend": _dense(addend, order),
    }
    fields = ("activation", "stride", "padding", "dilation", "groups")
    settings = dict(zip(fields, rest, strict=True))
    shape = ir.convert_shape_to_inductor(V.graph.current_node.meta["val"].shape)
    return ir.TensorBox.create(LibraryCall("convolution", operands, shape, order, settings))


def _lower_attention(
    query: Any, key: Any, value: Any, bias: Any, scale: float | None, causal: bool
) -> Any:
    operands = {
        "query": _heads(query),
        "key": _heads(key),
        "value": _heads(value),
        "bias": _attention_bias(bias),
    }
    shape = [*query.get_size()[:-1], value.get_size()[-1]]
    settings = {"scale": scale, "causal": causal}
    return ir.TensorBox.create(
        LibraryCall("attention", operands, shape, _ATTENTION_ORDER, settings)
    )


def _lower_hook(tensor: Any, name: str) -> Any:
    """Nothing else reads the copy, so the result can lie in the same memory."""
    shape = tensor.get_size()
    order = range(len(shape))
    operands: dict[str, Operand | None] = {"write": _copied(tensor, dense_strides(shape, order))}
    return ir.TensorBox.create(LibraryCall("hook", operands, shape, order, {"name": name}))


for _operator, _shape, _lowering in (
    (hook, lambda tensor, _: tensor.new_empty(tensor.shape), _lower_hook),
    (gemm, _fake_gemm, _lower_gemm),
    (matvec, _fake_gemm, _lower_matvec),
    (convolution, _fake_convolution, _lower_convolution),
    (attention, _fake_attention, _lower_attention),
):
    torch.library.register_fake(_operator, _shape, lib=_LIBRARY)
    register_lowering(_operator, type_promotion_kind=None)(_lowering)
    torch._inductor.lowering.add_layout_constraint(_operator, None)
