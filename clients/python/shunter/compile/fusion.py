"""Turns products and convolutions into library calls, and moves neighbouring work into them."""

import collections
import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from . import library, matvec
from .errors import unsupported
from .graph import add_weight, arguments, aten, before, calls, constant, replace, value

# Where the operators of library.py take these.
BIAS, ADDEND, ACTIVATION = 2, 3, 4

# Tensor cores want rows of a multiple of this many 16-bit elements.
_VECTOR = 8
# Below this many weights, a slow product costs less than the copy that padding brings.
_MIN_PADDED_WEIGHTS = 2**20


def use_library_calls(graph: Any) -> None:
    for node in calls(graph, aten.mm.default, aten.bmm.default):
        _require_float(node)
        replace(node, library.gemm, *node.args, None, None, "identity")
    for node in calls(graph, aten.addmm.default):
        _require_float(node)
        given = arguments(node)
        offset, a, b = node.args
        if given["alpha"] == given["beta"] == 1 and _has_shape(offset, value(node).shape[-1:]):
            replace(node, library.gemm, a, b, offset, None, "identity")
        else:
            replace(node, add_product, offset, a, b, beta=given["beta"], alpha=given["alpha"])
    for node in calls(graph, aten.convolution.default):
        _require_float(node)
        image, weights, bias, stride, padding, dilation, transposed, _, groups = node.args
        if transposed:
            raise unsupported(node.target, "transposed convolutions have no library call")
        rank = value(image).ndim - 2
        geometry = [list(v) * (rank // len(v)) for v in (stride, padding, dilation)]
        replace(
            node, library.convolution, image, weights, bias, None, "identity", *geometry, groups
        )


def product(a: Any, b: Any) -> Any:
    if not a.is_floating_point():
        raise unsupported("aten.mm.default", f"it takes floating-point types, not {a.dtype}")
    return library.gemm(a, b, None, None, "identity")


def add_product(offset: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    # As in PyTorch, a beta of 0 also discards NaN.
    return alpha * product(a, b) + beta * offset if beta else alpha * product(a, b)


def _require_float(node: Any) -> None:
    if not value(node).is_floating_point():
        raise unsupported(node.target, f"it takes floating-point types, not {value(node).dtype}")


def _has_shape(node: Any, shape: Any) -> bool:
    return bool(statically_known_true(sym_eq(tuple(value(node).shape), tuple(shape))))


def fold_batch_norms(graph: Any) -> None:
    for node in calls(graph, aten._native_batch_norm_legit_no_training.default):
        source, *statistics, _, epsilon = node.args
        if source.target != library.convolution or len(source.users) > 1:
            continue
        needed = [source.args[1], source.args[BIAS], *statistics]
        if any(n is not None and constant(n) is None for n in needed):
            continue
        if any(user.target != operator.getitem or user.args[1] for user in node.users):
            continue
        defaults: list[Any] = [None, 0, 1, 0, None, None]
        weights, bias, gain, shift, mean, variance = (
            missing if n is None else constant(n).double()
            for n, missing in zip(needed, defaults, strict=True)
        )
        scale = gain * torch.rsqrt(variance + epsilon)
        scaled = weights * scale.view(-1, *[1] * (weights.ndim - 1))
        dtype = value(source).dtype
        source.update_arg(1, add_weight(graph, scaled.to(dtype)))
        source.update_arg(BIAS, add_weight(graph, ((bias - mean) * scale + shift).to(dtype)))
        for user in list(node.users):
            user.replace_all_uses_with(source)
            graph.erase_node(user)
        graph.erase_node(node)


def fuse_epilogues(graph: Any) -> None:
    for node in calls(graph, library.gemm, library.convolution):
        while _fuse_sum(node):
            pass
        _fuse_activation(node)


def _sole_consumer(node: Any) -> tuple[list[Any], Any]:
    """The node with any reshapes that follow it, and the one call that then uses it, or None."""
    chain = [node]
    while len(chain[-1].users) == 1:
        (user,) = chain[-1].users
        if user.target != aten.reshape.default or node.target != library.gemm:
            return chain, user
        chain.append(user)
    return chain, None


def _fuse_sum(node: Any) -> bool:
    chain, user = _sole_consumer(node)
    if user is None or user.target != aten.add.Tensor or arguments(user)["alpha"] != 1:
        return False
    others = [term for term in user.args if term is not chain[-1]]
    if len(others) != 1 or not isinstance(others[0], torch.fx.Node):
        return False
    other, result = others[0], value(chain[-1])
    if getattr(other.meta.get("val"), "dtype", None) != result.dtype:
        return False
    columns = value(node).shape[-1:]
    is_bias = (
        node.target == library.gemm
        and _has_shape(other, columns)
        and statically_known_true(result.shape[-1] == columns[0])
    )
    slot = BIAS if is_bias else ADDEND
    if node.args[slot] is not None or not (is_bias or _has_shape(other, result.shape)):
        return False
    if not is_bias and len(chain) > 1:
        with before(user) as call:
            other = call(_shaped_like_product, other, *node.args[:2])
    # The other term may be computed after the product was.
    for link in chain:
        user.prepend(link)
    node.update_arg(slot, other)
    user.replace_all_uses_with(chain[-1])
    node.graph.erase_node(user)
    return True


def _shaped_like_product(tensor: Any, a: Any, b: Any) -> Any:
    return tensor.reshape(*a.shape[:-1], b.shape[-1])


def _fuse_activation(node: Any) -> None:
    chain, user = _sole_consumer(node)
    if user is None:
        return
    if user.target == aten.relu.default:
        activation = "relu"
    elif user.target == aten.gelu.default:
        activation = "gelu_tanh" if arguments(user)["approximate"] == "tanh" else "gelu"
    else:
        return
    node.update_arg(ACTIVATION, activation)
    user.replace_all_uses_with(chain[-1])
    node.graph.erase_node(user)


def arrange_gemm_weights(graph: Any) -> None:
    """Stores each matrix of weights by output, merged with its siblings and padded."""
    groups = collections.defaultdict(list)
    for node in calls(graph, library.gemm):
        a, b, bias, addend, activation = node.args
        if value(node).ndim != 2 or constant(b) is None:
            continue
        if addend is not None or (bias is not None and constant(bias) is None):
            node.update_arg(1, _transposed_weight(node, constant(b).T))
        elif value(node).shape[1] % _VECTOR == 0:
            groups[a, activation].append(node)
        else:
            groups[node, activation].append(node)
    for (_, activation), nodes in groups.items():
        _merge(nodes, activation)


def _transposed_weight(user: Any, rows: Any) -> Any:
    weight = add_weight(user.graph, rows)
    with before(user) as call:
        return call(aten.permute.default, weight, [1, 0])


def _merge(nodes: list[Any], activation: str) -> None:
    first = nodes[0]
    matrices = [constant(node.args[1]).T for node in nodes]
    rows = torch.cat(matrices)
    is_padded = rows.numel() >= _MIN_PADDED_WEIGHTS and not matvec.suits(first)
    padding = -len(rows) % _VECTOR if is_padded else 0
    b = _transposed_weight(first, torch.nn.functional.pad(rows, (0, 0, 0, padding)))
    bias = None
    if any(node.args[BIAS] is not None for node in nodes):
        parts = [
            matrix.new_zeros(len(matrix)) if node.args[BIAS] is None else constant(node.args[BIAS])
            for node, matrix in zip(nodes, matrices, strict=True)
        ]
        bias = add_weight(first.graph, torch.cat([*parts, rows.new_zeros(padding)]))
    with before(first) as call:
        merged = call(library.gemm, first.args[0], b, bias, None, activation)
    start = 0
    for node, matrix in zip(nodes, matrices, strict=True):
        replace(node, aten.slice.Tensor, merged, 1, start, start + len(matrix))
        start += len(matrix)
