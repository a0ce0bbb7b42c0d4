"""Finds GELU where a model spells it out."""

import math
from typing import Any

import torch
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher

from .graph import aten, replace, value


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
