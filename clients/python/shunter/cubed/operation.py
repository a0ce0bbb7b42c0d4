"""One blockwise operation of a plan: which chunks a task reads, its graph, and its Python."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cubed.primitive.blockwise import ChunkKey, FunctionArgs, map_nested
from cubed.storage.virtual import VirtualArray, VirtualFullArray, VirtualInMemoryArray

from . import stages, values
from .block import Block, value_of
from .errors import ComputeError, Untraceable, reason_for
from .graph import Graph, Key, Shape, Source
from .residents import Chunk, Residents
from .schedule import Program, schedule
from .storage import Stored
from .user_kernel import UserKernel
from .values import Value


@dataclass(frozen=True)
class Traced:
    program: Program
    sources: list[Source]
    # For each of the program's outputs.
    targets: list[Key]
    # The host's memory for reading and writing, but not for staging or the arena.
    host_bytes: int


class Operation:
    def __init__(self, label: str, config: Any, *, shared: bool = False) -> None:
        """`config` is Cubed's BlockwiseSpec, and `shared` is as for Stored."""
        self.label, self._config = label, config
        self.reads, self.writes = (
            {name: Stored(name, proxy, shared=shared) for name, proxy in proxies.items()}
            for proxies in (config.reads_map, config.writes_map)
        )
        stage = stages.innermost(config.function)
        self.user_kernel = stage if isinstance(stage, UserKernel) else None

    @contextlib.contextmanager
    def naming(self, block: Shape) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A user's function may raise anything.
            cause = error if isinstance(error, ComputeError) else f"{type(error).__name__}: {error}"
            raise ComputeError(f"{self.label}, chunk {block}: {cause}") from error

    def _keys(self, block: Shape) -> Any:
        return self._config.back_key_function(ChunkKey("out", block))

    def chunks(self, block: Shape) -> list[Chunk]:
        """Those that the task reads, once each."""

        def walk(keys: Any) -> Iterator[Chunk]:
            if isinstance(keys, ChunkKey):
                yield keys.name, tuple(map(int, keys.coords))
            else:
                for each in keys.args if isinstance(keys, FunctionArgs) else keys:
                    yield from walk(each)

        return list(dict.fromkeys(walk(self._keys(block))))

    def trace(self, block: Shape) -> Traced | str:
        """Or else why it must run in Python.

        Every task is traced afresh, so no kernel outlives the values that its function closed over.
        """
        graph = Graph()
        try:
            blocks = map_nested(functools.partial(self._stand_in, graph), self._keys(block))
            if self.user_kernel is None:
                results = stages.prepare(self._config.function, graph)(*blocks.args)
            else:
                (target,) = self.writes.values()
                given = [value_of(graph, each) for each in blocks.args]
                call = values.make(
                    "call", target.dtype, target.shape(block), given, self.user_kernel.id
                )
                results = Block(call)
            outputs = {}
            for key, result in self._outputs(block, results):
                target = self.writes[key[0]]
                value = values.cast(value_of(graph, result), target.fields[key[2]])
                value = values.broadcast(value, target.shape(block))
                if value.node.size:
                    outputs[key] = value.place
            program = schedule(tuple(graph.nodes), tuple(outputs.values()))
        except (Untraceable, Exception) as error:  # Python will raise the function's own again.
            return graph.failure or reason_for(error)
        if graph.failure is not None:
            return graph.failure
        # A chunk is held both encoded and decoded.
        host_bytes = graph.held_bytes + 2 * (program.transfer_bytes + graph.read_bytes)
        return Traced(program, graph.sources, list(outputs), host_bytes)

    def _stand_in(self, graph: Graph, key: Any) -> Any:
        stored, block = self.reads[key.name], tuple(map(int, key.coords))
        if isinstance(stored.array, VirtualFullArray | VirtualInMemoryArray):
            return stages.lift(graph, stored.fetch(block))
        if isinstance(stored.array, VirtualArray):
            return stored.fetch(block)
        places = {field: graph.input(stored.source(block, field)) for field in stored.fields}
        fields = {field: Block(Value(graph, place)) for field, place in places.items()}
        return fields.get(None, fields)

    def _outputs(self, block: Shape, results: Any) -> Iterator[tuple[Key, Any]]:
        if not inspect.isgeneratorfunction(self._config.function) and not isinstance(
            results, tuple
        ):
            results = (results,)
        for name, result in zip(self.writes, results, strict=False):
            for field, each in (result if isinstance(result, dict) else {None: result}).items():
                yield (name, block, field), each

    def run_in_python(self, block: Shape, residents: Residents) -> Iterator[tuple[Key, Any]]:
        def fetch(key: Any) -> Any:
            stored, at = self.reads[key.name], tuple(map(int, key.coords))
            if not any(residents.find((key.name, at, field)) for field in stored.fields):
                return stored.fetch(at)
            fields = {field: residents.read(stored.source(at, field)) for field in stored.fields}
            return fields.get(None, fields)

        return self._outputs(
            block, self._config.function(*map_nested(fetch, self._keys(block)).args)
        )

    def result(self) -> Any:
        """What Cubed's own task returns. Icechunk asks for the stores."""
        stores = (stored.opened.store for stored in self.writes.values())
        return list(stores) if self._config.return_writes_stores else None
