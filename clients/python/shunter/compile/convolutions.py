"""Rewrites convolutions into the forms that tensor cores run fastest."""

from typing import Any

import torch
from torch.nn.functional import pad

from . import library
from .graph import add_weight, aten, before, calls, constant, replace, value

# Tensor cores take 16-bit channels in multiples of this.
_CHANNEL_MULTIPLE = 8
# What the channels of one pixel are padded to before four pixels become one.
_BLOCK_CHANNELS = 4


def arrange_convolutions(graph: Any) -> None:
    for node in calls(graph, library.convolution):
        weights = constant(node.args[1])
        stride, _, dilation, groups = node.args[5:]
        if weights is not None:
            plain = groups == 1 and set(dilation) == {1}
            if plain and weights.itemsize == 2 and weights.shape[1] % _CHANNEL_MULTIPLE:
                weights = _widen_channels(node, weights)
            _store_channels_last(node, weights)
        if len(stride) == 1:
            replace(node, _one_axis, *node.args)


def _store_channels_last(node: Any, weights: Any) -> None:
    stored = add_weight(node.graph, weights.movedim(1, -1))
    with before(node) as call:
        order = [0, weights.ndim - 1, *range(1, weights.ndim - 1)]
        node.update_arg(1, call(aten.permute.default, stored, order))


def _widen_channels(node: Any, weights: Any) -> Any:
    """Changes the node's input, and returns the weights to go with it."""
    image, stride, padding = node.args[0], node.args[5], node.args[6]
    channels, window = weights.shape[1], weights.shape[2:]
    sizes = value(node).shape[2:]
    halves = list(stride) == [2, 2] and min(window) > 2 and channels <= _BLOCK_CHANNELS
    if halves and all(isinstance(size, int) for size in sizes):
        even = [size + size % 2 for size in window]
        extents = [2 * (size - 1) + span for size, span in zip(sizes, even, strict=True)]
        with before(node) as call:
            node.update_arg(0, call(_to_blocks, image, padding, extents))
        node.update_arg(5, [1, 1])
        node.update_arg(6, [0, 0])
        return _to_blocks(weights, [0, 0], even)
    with before(node) as call:
        node.update_arg(0, call(_pad_channels, image))
    return _pad_channels(weights)


def _pad_channels(tensor: Any) -> Any:
    return pad(tensor.movedim(1, -1), (0, -tensor.shape[1] % _CHANNEL_MULTIPLE)).movedim(-1, 1)


def _to_blocks(tensor: Any, padding: list[int], extents: list[int]) -> Any:
    """Pads to `extents`, starting with `padding`, then moves each 2x2 block into the channels."""
    count, channels, height, width = tensor.shape
    (top, left), (rows, columns) = padding, extents
    margins = (
        0,
        _BLOCK_CHANNELS - channels,
        left,
        columns - width - left,
        top,
        rows - height - top,
    )
    blocks = pad(tensor.movedim(1, -1), margins).reshape(count, rows // 2, 2, columns // 2, -1)
    blocks = blocks.transpose(2, 3).clone(memory_format=torch.contiguous_format)
    return blocks.flatten(3).movedim(-1, 1)


def _one_axis(image: Any, weights: Any, bias: Any, addend: Any, *rest: Any) -> Any:
    activation, stride, padding, dilation, groups = rest
    image, weights, addend = (t if t is None else t.unsqueeze(2) for t in (image, weights, addend))
    geometry = [1, *stride], [0, *padding], [1, *dilation]
    result = library.convolution(image, weights, bias, addend, activation, *geometry, groups)
    return result.squeeze(2)
