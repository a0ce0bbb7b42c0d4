"""Cuts a graph into kernels, puts them in order, and gives each value its place in one arena."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .graph import Node, stored, without_units

ALIGNMENT = 256
# A kernel ends at the first value that passes either. They keep it within any device's bindings.
_MOST_INPUTS = 10
_MOST_DEPTH = 100

# The last node is what it writes. Its inputs are numbered from 0.
Kernel = tuple[Node, ...]


class Step(NamedTuple):
    """Puts the node at `place` in the arena: by a kernel that reads `inputs`, or from its source.

    The first `after` kernels must have ended before that memory is free.
    """

    place: int
    offset: int
    after: int
    kernel: Kernel | None
    inputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Program:
    nodes: tuple[Node, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    arena_bytes: int
    # Of the largest input or output.
    transfer_bytes: int

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if step.kernel is not None]


@functools.lru_cache(maxsize=1024)
def schedule(nodes: tuple[Node, ...], results: tuple[int, ...]) -> Program:
    """An input is read just before its first use, so a reduction holds one block at a time."""
    outputs = tuple(stored(nodes, place) for place in results)
    in_memory = _choose_in_memory(nodes, outputs)
    order: dict[int, tuple[Kernel | None, tuple[int, ...]]] = {}
    for place in sorted(in_memory):
        if nodes[place].op != "input":
            kernel, inputs = _extract(nodes, place, in_memory)
            order |= {each: (None, ()) for each in inputs if each not in order}
            order[place] = kernel, inputs
    order |= {each: (None, ()) for each in outputs if each not in order}

    last_use = {each: place for place, (_, inputs) in order.items() for each in inputs}
    live: dict[int, range] = {}
    freed: list[tuple[range, int]] = []
    steps, launched, arena = [], 0, 0
    for place, (code, inputs) in order.items():
        room = live[place] = _first_fit(list(live.values()), nodes[place].nbytes)
        overlaps = (at for old, at in freed if old.start < room.stop and room.start < old.stop)
        steps.append(Step(place, room.start, max(overlaps, default=0), code, inputs))
        arena = max(arena, room.stop)
        launched += code is not None
        ended = {each for each in inputs if last_use[each] == place} - set(outputs)
        freed += [(live.pop(each), launched) for each in ended]
    moved = [*outputs, *(step.place for step in steps if step.kernel is None)]
    largest = max((nodes[place].nbytes for place in moved), default=0)
    return Program(nodes, tuple(steps), outputs, arena, largest)


def _choose_in_memory(nodes: Sequence[Node], outputs: Sequence[int]) -> set[int]:
    """The others are worked out inside each kernel that needs them."""
    needed, chosen = set(outputs), set(outputs)
    for place in reversed(range(len(nodes))):
        node = nodes[place]
        if place not in needed:
            continue
        needed.update(node.operands)
        if node.op in ("input", "reduce", "gemm", "call"):
            chosen.add(place)
        if node.op in ("gemm", "call") or (node.op == "reshape" and _regroups(nodes, node)):
            chosen.update(stored(nodes, each) for each in node.operands)
    inputs: dict[int, set[int]] = {}
    depth: dict[int, int] = {}
    for place in sorted(needed):
        operands = nodes[place].operands
        inputs[place] = set().union(*(inputs[each] for each in operands))
        depth[place] = 1 + max((depth[each] for each in operands), default=0)
        too_large = len(inputs[place]) > _MOST_INPUTS or depth[place] > _MOST_DEPTH
        if too_large and nodes[place].op not in ("view", "reshape"):
            chosen.add(place)
        if place in chosen:
            inputs[place], depth[place] = {place}, 0
    return chosen


def _regroups(nodes: Sequence[Node], reshape: Node) -> bool:
    return without_units(reshape.shape) != without_units(nodes[reshape.operands[0]].shape)


def _extract(
    nodes: Sequence[Node], root: int, in_memory: set[int]
) -> tuple[Kernel, tuple[int, ...]]:
    """The kernel for `root`, and the places of its inputs."""
    if nodes[root].op in ("gemm", "call"):
        operands = nodes[root].operands
        given = [Node("input", *nodes[each][1:3], (), i) for i, each in enumerate(operands)]
        last = nodes[root]._replace(operands=tuple(range(len(given))))
        return (*given, last), tuple(stored(nodes, each) for each in operands)
    kernel: list[Node] = []
    inputs: list[int] = []

    @functools.cache
    def visit(place: int) -> int:
        node = nodes[place]
        if place in in_memory and place != root:
            kernel.append(Node("input", node.dtype, node.shape, (), len(inputs)))
            inputs.append(place)
        else:
            kernel.append(node._replace(operands=tuple(visit(each) for each in node.operands)))
        return len(kernel) - 1

    visit(root)
    return tuple(kernel), tuple(inputs)


def _first_fit(taken: Sequence[range], size: int) -> range:
    size, start = -(-size // ALIGNMENT) * ALIGNMENT, 0
    for other in sorted(taken, key=lambda each: each.start):
        if start + size <= other.start:
            break
        start = max(start, other.stop)
    return range(start, start + size)
