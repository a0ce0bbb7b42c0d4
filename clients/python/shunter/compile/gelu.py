"""GELU, which is most of the element-wise work in a transformer."""

import math
from typing import Any

import torch
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher

from .graph import arguments, aten, calls, replace, value

# The minimax polynomial for log2(Phi(-t)) from 0 to _LAST, highest power first. Phi comes out
# within 4e-6 of its value, a hundredth of f16's rounding error.
_LOG_TAIL = (
    -1.8348113e-06,
    6.1598286e-05,
    -9.3052474e-04,
    8.5078903e-03,
    -5.3960067e-02,
    -4.5846440e-01,
    -1.1512510,
    -9.9999529e-01,
)
# Beyond this, the tail is below the smallest f16.
_LAST = 6.0


def recognize_tanh_form(graph: Any) -> None:
    """Finds the tanh approximation written out, as in GPT-2, so that it can be fused."""
    pattern = torch.fx.Graph()
    x = torch.fx.Proxy(pattern.placeholder("x"))
    cubic = aten.add.Tensor(x, aten.mul.Tensor(aten.pow.Tensor_Scalar(x, 3.0), 0.044715))
    gate = aten.add.Tensor(aten.tanh.default(aten.mul.Tensor(cubic, math.sqrt(2 / math.pi))), 1.0)
    pattern.output(aten.mul.Tensor(aten.mul.Tensor(x, 0.5), gate).node)
    # Later ones first, since one's result may be another's input.
    matches = SubgraphMatcher(pattern).match(graph)
    for match in sorted(matches, key=lambda match: match.returning_nodes[0], reverse=True):
        (source,), (result,) = match.placeholder_nodes, match.returning_nodes
        plain = not any(node.kwargs for node in match.nodes_map.values() if node is not source)
        if plain and value(source).is_floating_point():
            replace(result, aten.gelu.default, source, approximate="tanh")
    graph.eliminate_dead_code()


def shorten_exact_form(graph: Any) -> None:
    """For 16-bit types, computes exact GELU with a third of the instructions of f32's erf."""
    for node in calls(graph, aten.gelu.default):
        if arguments(node)["approximate"] == "none" and value(node).itemsize == 2:
            replace(node, exact_form, node.args[0])


def exact_form(tensor: Any) -> Any:
    x = tensor.float()
    distance = x.abs()
    distance = torch.where(distance < _LAST, distance, _LAST)
    logarithm = _LOG_TAIL[0]
    for coefficient in _LOG_TAIL[1:]:
        logarithm = logarithm * distance + coefficient
    return (torch.where(x < 0, 0.0, x) - distance * torch.exp2(logarithm)).to(tensor.dtype)
