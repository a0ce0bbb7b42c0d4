"""Keeps indices that come from data within their tensors.

PyTorch traps on a bad index. In the daemon that would end the work of every client of the device.
"""

from typing import Any

import torch

from .graph import aten, before, calls, replace

# Each takes a tensor, an axis and indices along that axis.
_ALONG_ONE_AXIS = (
    aten.gather.default,
    aten.index_select.default,
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter_add.default,
    aten.scatter_reduce.two,
)


def confine(graph: Any) -> None:
    for node in calls(graph, aten.embedding.default):
        replace(node, _embedding, *node.args[:2])
    for node in calls(graph, *_ALONG_ONE_AXIS):
        with before(node) as call:
            node.update_arg(2, call(_along_axis, *node.args[:3]))
    for node in calls(graph, aten.index.Tensor, aten.index_put.default):
        with before(node) as call:
            node.update_arg(1, call(_subscripts, *node.args[:2]))
    for node in calls(graph, aten._assert_async.default, aten._assert_async.msg):
        graph.erase_node(node)


def _embedding(table: Any, indices: Any) -> Any:
    """A bad index gives a row of NaN, if the type has one."""
    clamped = _along_axis(table, 0, indices)
    rows = aten.embedding.default(table, clamped)
    if not rows.is_floating_point():
        return rows
    return rows.masked_fill((clamped != indices).unsqueeze(-1), torch.nan)


def _along_axis(tensor: Any, axis: int, indices: Any) -> Any:
    return indices.clamp(0, tensor.shape[axis] - 1 if tensor.ndim else 0)


def _subscripts(tensor: Any, subscripts: list[Any]) -> list[Any]:
    """Those of `tensor[...]`, which may count from the end, be masks or be absent."""
    confined, axis = [], 0
    for indices in subscripts:
        is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
        if indices is not None and not is_mask:
            indices = indices.clamp(-tensor.shape[axis], tensor.shape[axis] - 1)
        confined.append(indices)
        axis += indices.ndim if is_mask else 1
    return confined
