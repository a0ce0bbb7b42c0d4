"""Reads what the executors need from Cubed's plan."""

import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

from cubed.core.plan import FinalizedPlan
from cubed.primitive.blockwise import apply_blockwise
from cubed.storage.zarr import LazyZarrArray

from .graph import Shape
from .operation import Operation
from .residents import Chunk
from .worker import Costs


def is_blockwise(node: Any) -> bool:
    return node["pipeline"].function is apply_blockwise


def label_of(node: Any) -> str:
    return f"{node['name']} ({node['func_name']})"


def costs_of(node: Any) -> Costs:
    return Costs(node["primitive_op"].projected_mem, node["primitive_op"].reserved_mem)


def blocks_of(node: Any) -> Iterator[Shape]:
    return (tuple(map(int, block)) for block in node["pipeline"].mappable)


def survey(node: Any, operation: Operation, readers: Counter[Chunk]) -> list[Shape]:
    """Adds the operation's tasks to `readers`, and gives the first with each set of shapes."""
    firsts: dict[object, Shape] = {}
    for block in blocks_of(node):
        with operation.naming(block):
            chunks = operation.chunks(block)
            shapes = [(name, operation.reads[name].shape(at)) for name, at in chunks]
            shapes += [(name, stored.shape(block)) for name, stored in operation.writes.items()]
        readers.update(chunks)
        firsts.setdefault(tuple(shapes), block)
    return list(firsts.values())


def requested_arrays() -> set[str] | None:
    """Cubed does not tell an executor which arrays the user will read, but its caller knows."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is FinalizedPlan.execute.__code__:
            return set(frame.f_locals["self"].array_names)
        frame = frame.f_back
    return None


def is_temporary(dag: Any, name: str, operation: Operation) -> bool:
    """Whether it is in Cubed's own store, and tasks read it only in the blocks that wrote it."""
    stored = operation.writes[name]
    if not isinstance(stored.array, LazyZarrArray) or stored.array.path != name:
        return False
    if tuple(stored.array.chunks) != tuple(stored.chunks):
        return False
    # Any further edge stands for a function that opens the store for itself.
    return all(
        is_blockwise(dag.nodes[reader])
        and dag.number_of_edges(name, reader)
        <= dag.nodes[reader]["primitive_op"].source_array_names.count(name)
        for reader in dag.successors(name)
    )
