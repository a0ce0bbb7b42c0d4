"""Prepares a function that Cubed has fused for tracing, stage by stage.

A stage may give real arrays, as one that makes random numbers does. They become inputs, so that
the stages after it are still traced. Those that only fetch data do so when the kernels need it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from cubed.core import ops
from cubed.primitive.blockwise import make_fused_function
from cubed.random import _random

from . import values
from .block import Block, value_of
from .errors import Untraceable
from .graph import Graph, Source
from .values import Value

Function = Callable[..., Any]


def _closure(function: Function) -> dict[str, Any]:
    cells = getattr(function, "__closure__", None) or ()
    names = function.__code__.co_freevars if cells else ()
    return {name: cell.cell_contents for name, cell in zip(names, cells, strict=True)}


def _is_from(function: Function, maker: str) -> bool:
    ours = str(getattr(function, "__module__", "")).startswith("cubed.")
    return ours and f"{maker}.<locals>." in getattr(function, "__qualname__", "")


def innermost(stage: Function) -> Function:
    while isinstance(stage, functools.partial):
        stage = stage.func
    return innermost(_closure(stage)["func"]) if _is_from(stage, "func_with_block_id") else stage


def prepare(function: Function, graph: Graph) -> Function:
    if _is_from(function, "make_fused_function"):
        parts = _closure(function)
        before = {
            name: prepare(f, graph) for name, f in parts["predecessor_functions_dict"].items()
        }
        fused: Function = make_fused_function(prepare(parts["function"], graph), before)
        return fused
    kind, keywords = innermost(function), getattr(function, "keywords", {})
    if kind is ops._from_array or kind is _random:
        return lambda like, *rest: _later(
            graph, like.dtype, like.shape, lambda: function(like, *rest)
        )
    if kind is ops._assemble_index_chunk and keywords["func"] is None:
        return functools.partial(_select, graph, function)
    if kind is ops._partial_reduce and keywords["initial_func"] is not None:
        function = functools.partial(
            function, initial_func=prepare(keywords["initial_func"], graph)
        )
    if inspect.isgeneratorfunction(function):
        return function
    return lambda *blocks: lift(graph, function(*blocks))


def lift(graph: Graph, result: Any) -> Any:
    """Scalars stay real, since a function may need their values."""
    if type(result) is dict:
        return {field: lift(graph, each) for field, each in result.items()}
    if type(result) is np.ndarray and result.ndim:
        return Block(values.from_host(graph, result))
    return result


def _later(graph: Graph, dtype: Any, shape: tuple[int, ...], fetch: Callable[[], Any]) -> Block:
    source = Source(np.dtype(dtype), shape, lambda out: np.copyto(out, fetch(), "unsafe"))
    return Block(Value(graph, graph.input(source)))


def _select(graph: Graph, stage: Any, blocks: Any, offset: Any) -> Block:
    """A slice or a rechunk, which the host copies out of its blocks."""
    nodes = [value_of(graph, block).node for block in blocks]
    if any(node.op != "input" for node in nodes):
        raise Untraceable("it slices a value that is computed in the same task")
    sources, keywords = [graph.sources[node.detail] for node in nodes], stage.keywords
    block = ops.offset_to_block_id(int(offset), _closure(stage.func)["numblocks"])
    selection = keywords["selection_function"](ops.ChunkKey("out", block))
    indexer = ops._create_zarr_indexer(selection, keywords["in_shape"], keywords["in_chunksize"])
    graph.read_bytes = max(graph.read_bytes, *(node.nbytes for node in nodes), 0)

    def read(out: Any, parts: Any) -> None:
        out[...] = stage(parts, offset)

    dtype, shape = np.dtype(keywords["dtype"]), tuple(map(int, indexer.shape))
    return Block(Value(graph, graph.input(Source(dtype, shape, read, parts=tuple(sources)))))
