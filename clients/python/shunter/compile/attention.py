"""Turns scaled_dot_product_attention into the fused library call where there is one."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from . import expression, library
from .capture import Model
from .dimensions import Point
from .errors import unsupported
from .graph import WEIGHT, arguments, aten, before, calls, replace, run, value

_FUSED_TYPES = (torch.float16, torch.bfloat16)
_DEPTH_MULTIPLE = 8
_MAX_DEPTH = 128
# A mask that can be larger than this is computed on every call, without being examined.
_MAX_EXAMINED_ELEMENTS = 2**28
_SAMPLES = 16


def use_fused_attention(model: Model) -> None:
    patterns: dict[Any, str | None] = {}
    biases: dict[tuple[Any, Any], Any] = {}
    for node in calls(model.graph, aten.scaled_dot_product_attention.default):
        given = arguments(node)
        if given["dropout_p"]:
            raise unsupported(node.target, "it has dropout (call .eval() on the model)")
        tensors = [given[name] for name in ("query", "key", "value")]
        mask, causal = given["attn_mask"], bool(given["is_causal"])
        if isinstance(given["scale"], torch.fx.Node):
            raise unsupported(node.target, "its scale depends on a dimension")
        if mask is not None:
            if mask not in patterns:
                patterns[mask] = _recognize(model, mask)
            # A mask with one row or column is broadcast, which a triangle's test does not see.
            whole = model.shape(mask)[-2:] == [model.shape(t)[-2] for t in tensors[:2]]
            if patterns[mask] == "all" or (patterns[mask] == "causal" and whole):
                mask, causal = None, causal or patterns[mask] == "causal"
        if not _is_fusable(model, *tensors):
            replace(node, _unfused, *tensors, mask, given["scale"], causal, given["enable_gqa"])
            continue
        if mask is not None:
            key = mask, value(node).dtype
            if key not in biases:
                with before(node) as call:
                    biases[key] = call(_to_bias, *key)
            mask = biases[key]
        replace(node, _fused, *tensors, mask, given["scale"], causal)


def _is_fusable(model: Model, query: Any, key: Any, values: Any) -> bool:
    shapes = [model.shape(node) for node in (query, key, values)]
    if value(query).dtype not in _FUSED_TYPES or any(len(shape) != 4 for shape in shapes):
        return False
    fixed = [shape[axis] for shape in shapes for axis in (1, 3)]
    return (
        all(size.isdigit() for size in fixed)
        and all(int(s[3]) % _DEPTH_MULTIPLE == 0 and int(s[3]) <= _MAX_DEPTH for s in shapes)
        and shapes[0][0] == shapes[1][0]
        and shapes[1][:3] == shapes[2][:3]
        and int(shapes[0][1]) % int(shapes[1][1]) == 0
    )


def _to_bias(mask: Any, dtype: Any) -> Any:
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf)
    return mask.to(dtype)


def _fused(query: Any, key: Any, values: Any, bias: Any, scale: float | None, causal: bool) -> Any:
    if bias is not None:
        bias = bias.expand(*[1] * (4 - max(bias.ndim, 1)), *bias.shape[:-1], key.shape[2])
    return library.attention(query, key, values, bias, scale, causal)


def _unfused(
    query: Any, key: Any, values: Any, mask: Any, scale: float | None, causal: bool, grouped: bool
) -> Any:
    """Two products and a softmax, in at least f32 as in PyTorch."""
    dtype = query.dtype
    wide = torch.promote_types(dtype, torch.float32)
    query, key, values = (tensor.to(wide) for tensor in (query, key, values))
    if grouped:
        key, values = (
            t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, values)
        )
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        scores = scores.masked_fill(~seen, -math.inf)
    if mask is not None:
        scores = scores + _to_bias(mask, wide)
    return (aten._safe_softmax.default(scores, -1) @ values).to(dtype)


def _recognize(model: Model, mask: Any) -> str | None:
    """Says "all" or "causal" of a mask that follows from shapes alone and has that pattern.

    Libraries build such masks under tracing, where they cannot see that none is needed.
    """
    steps = _shape_only_steps(mask)
    if steps is None or value(mask).dtype != torch.bool or value(mask).ndim < 2:
        return None
    largest = {name: high for name, (_, high) in model.ranges.items()}
    if (
        math.prod(expression.evaluate(s, largest) for s in model.shape(mask))
        > _MAX_EXAMINED_ELEMENTS
    ):
        return None
    patterns = {"all", "causal"}
    for point in _samples(model):
        values: dict[Any, Any] = {}
        for node in steps:
            if isinstance(value(node), torch.SymInt):
                text = expression.write(value(node).node.expr, model.names)
                values[node] = int(expression.evaluate(text, point))
            else:
                values[node] = (
                    node.meta[WEIGHT] if WEIGHT in node.meta else run(node, values, "cpu")
                )
        seen = values[mask]
        if not seen.all():
            patterns.discard("all")
        if not torch.equal(
            seen, torch.ones(seen.shape[-2:], dtype=torch.bool).tril().expand_as(seen)
        ):
            patterns.discard("causal")
        if not patterns:
            return None
    return min(patterns)


def _shape_only_steps(mask: Any) -> list[Any] | None:
    """The nodes that compute the mask, in order, if no input's data reaches it."""
    found, pending = set(), [mask]
    while pending:
        node = pending.pop()
        if node in found:
            continue
        found.add(node)
        if "val" not in node.meta or (node.op == "placeholder" and WEIGHT not in node.meta):
            return None
        if isinstance(value(node), torch.SymInt):
            continue
        # Arithmetic with a size could single out one that is not sampled.
        if torch.Tag.pointwise in getattr(node.target, "tags", ()) and any(
            not isinstance(source.meta.get("val"), torch.Tensor) for source in node.all_input_nodes
        ):
            return None
        if node.op == "call_function" and getattr(node.target, "namespace", "") != "aten":
            return None
        pending += node.all_input_nodes
    return sorted(found)


def _samples(model: Model) -> Iterator[Point]:
    """Each dimension's first values and a spread of the rest, then the corners of the ranges."""
    ranges = {name: (max(low, 1), high) for name, (low, high) in model.ranges.items()}
    small = {name: min(low + 1, high) for name, (low, high) in ranges.items()}
    for name, (low, high) in ranges.items():
        spread = range(low, high, (high - low) // _SAMPLES + 1)
        for size in sorted({*range(low, min(low + _SAMPLES, high)), *spread}):
            yield small | {name: size}
    for corner in itertools.product(*ranges.values()):
        yield dict(zip(ranges, corner, strict=True))
