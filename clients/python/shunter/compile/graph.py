"""Editing a captured graph, and doing its weight-only work ahead of time."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .errors import unsupported

aten = torch.ops.aten

# The key in a placeholder's `meta` under which a weight's value is kept, on the CPU.
WEIGHT = "shunter_weight"

_IDENTITIES = (aten.clone.default, aten.alias.default, aten.detach.default)


def value(node: Any) -> Any:
    """The fake tensor that gives the node's shape and type."""
    return node.meta["val"]


def calls(graph: Any, *targets: Any) -> list[Any]:
    return [node for node in graph.nodes if node.op == "call_function" and node.target in targets]


def arguments(node: Any) -> dict[str, Any]:
    """An operator's arguments by name, with the defaults filled in."""
    schema = node.target._schema.arguments
    positional = dict(zip((argument.name for argument in schema), node.args, strict=False))
    defaults = {argument.name: argument.default_value for argument in schema}
    return {**defaults, **positional, **node.kwargs}


def add_weight(graph: Any, tensor: Any) -> Any:
    with graph.inserting_before(None):
        node = graph.placeholder("folded")
    node.target = node.name
    node.meta[WEIGHT] = node.meta["val"] = tensor.contiguous()
    return node


def replace(node: Any, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Puts a call, with a result of the same shape and type, in the node's place."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, args, kwargs)
    new.meta["val"] = value(node)
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)
    return new


def is_view(node: Any) -> bool:
    return node.op == "call_function" and bool(getattr(node.target, "is_view", False))


def constant(node: Any) -> Any:
    """The value of a weight or of a view of one, else None."""
    if not isinstance(node, torch.fx.Node):
        return None
    if is_view(node) and len(node.all_input_nodes) == 1:
        base = constant(node.args[0])
        result = None if base is None else run(node, {node.args[0]: base}, "cpu")
        return result if isinstance(result, torch.Tensor) else None
    return node.meta.get(WEIGHT)


def run(node: Any, values: Mapping[Any, Any], device: Any) -> Any:
    """Calls the node on `device`, whichever the model was exported on."""
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if isinstance(node.target, torch._ops.OpOverload) and "device" in arguments(node):
        kwargs = {**kwargs, "device": torch.device(device)}
    return node.target(*args, **kwargs)


@contextmanager
def before(node: Any) -> Iterator[Callable[..., Any]]:
    """Gives a function that adds a call just before `node`."""
    with node.graph.inserting_before(node):
        yield lambda target, *args, **kwargs: node.graph.call_function(target, args, kwargs)


def remove_unused(graph: Any) -> None:
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="placeholder"):
        if WEIGHT in node.meta and not node.users:
            graph.erase_node(node)


def forget_strides(graph: Any) -> None:
    """Makes the graph mean the same whatever strides its tensors have, so layouts can change."""
    for node in calls(graph, aten.as_strided.default, aten.as_strided_scatter.default):
        source = value(node.args[0])
        if not torch._prims_common.is_non_overlapping_and_dense_or_false(source) or (
            source.storage_offset() != 0
        ):
            raise unsupported(node.target, "its input is part of a larger tensor")
        if node.target == aten.as_strided_scatter.default and not source.is_contiguous():
            raise unsupported(node.target, "its input is not row-major")
        with before(node) as call:
            node.update_arg(0, call(_in_memory_order, node.args[0], list(source.dim_order())))
    for node in calls(graph, aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default
    for node in calls(graph, aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    for node in calls(graph, *_IDENTITIES, aten._to_copy.default):
        if node.target in _IDENTITIES or value(node).dtype == value(node.args[0]).dtype:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _in_memory_order(tensor: Any, order: list[int]) -> Any:
    return tensor.permute(order).clone(memory_format=torch.contiguous_format)


def merge_repeats(graph: Any) -> None:
    """Computes equal expressions once."""
    seen: dict[tuple[Any, str], Any] = {}
    for node in list(graph.nodes):
        if node.op == "call_function" and not _is_random(node):
            first = seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def fold_constants(graph: Any) -> None:
    """Replaces work on weights alone by its result, unless that is larger than they are."""
    for node in list(graph.nodes):
        result = node.meta.get("val")
        if node.op != "call_function" or not isinstance(result, torch.Tensor):
            continue
        if is_view(node) or _is_random(node) or node.target == operator.getitem:
            continue
        if not all(isinstance(size, int) for size in result.shape):
            continue
        inputs = {source: constant(source) for source in node.all_input_nodes}
        if not inputs or any(tensor is None for tensor in inputs.values()):
            continue
        stored = sum(t.untyped_storage().nbytes() // t.itemsize for t in pytree.tree_leaves(inputs))
        if result.numel() <= stored and getattr(node.target, "namespace", "") == "aten":
            node.replace_all_uses_with(add_weight(graph, run(node, inputs, "cpu")))
            graph.erase_node(node)
    remove_unused(graph)


def _is_random(node: Any) -> bool:
    # Attention carries the tag for its dropout, which is refused separately.
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def refuse_random(graph: Any) -> None:
    for node in graph.nodes:
        if _is_random(node):
            raise unsupported(node.target, "it draws random numbers (for dropout, call .eval())")
