"""Runs a plan on this machine's daemon."""

import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from cubed.runtime import utils as events
from cubed.runtime.pipeline import visit_node_generations
from cubed.storage.virtual import VirtualArray

from . import plan
from .devices import Devices
from .graph import Shape
from .memory import footprint
from .operation import Operation
from .projection import Limits, Needs, project
from .residents import Chunk, Residents
from .storage import Stored
from .summary import Route, Summary
from .worker import Choice, Worker, choose


@dataclass
class _Wave:
    """Operations that do not depend on each other. Their tasks take turns, so that a chunk which
    several read is soon done with."""

    nodes: list[Any] = field(default_factory=list)
    needs: Needs = field(default_factory=Needs)
    workers: int = 1


class LocalRun:
    """Making one compiles the plan's kernels and checks that it fits. Nothing is written."""

    def __init__(
        self,
        dag: Any,
        devices: Devices,
        limits: Limits,
        workers: int,
        debug: bool,
        requested: set[str] | None,
        held: Stored | None = None,
    ) -> None:
        """Arrays that are `requested` go to storage; if it is None, all do. `held` is one that the
        caller will take from `residents`."""
        self._devices, self._limits, self._debug = devices, limits, debug
        generations = [[node for _, node in each] for each in visit_node_generations(dag)]
        nodes = list(itertools.chain.from_iterable(generations))
        self._operations = {
            node["name"]: Operation(plan.label_of(node), node["pipeline"].config)
            for node in nodes
            if plan.is_blockwise(node)
        }
        self._intermediates = {
            name
            for operation in self._operations.values()
            for name in operation.writes
            if requested is not None and name not in requested
            if plan.is_temporary(dag, name, operation)
        }
        readers: Counter[Chunk] = (
            Counter((held.name, at) for at in held.blocks()) if held else Counter()
        )
        needs = self._compile(nodes, readers, workers)
        most = 1 if debug else workers
        self._waves = [wave for each in generations for wave in self._group(each, needs, most)]
        used = {devices.all[0].name, *(name for wave in self._waves for name in wave.needs.arenas)}
        wanted = {device: self._could_stay(readers, device) for device in used}
        self._projection = project(limits, [(w.workers, w.needs) for w in self._waves], wanted)
        self.residents = Residents(devices.daemon, readers, self._projection.resident)
        self._routes: Counter[Route] = Counter()
        self._chunks: Counter[str] = Counter()
        self._lock = threading.Lock()

    def _compile(
        self, nodes: Sequence[Any], readers: Counter[Chunk], threads: int
    ) -> dict[str, Needs]:
        """Gives what each operation needs."""
        needs = {node["name"]: Needs(plan.costs_of(node).reserved) for node in nodes}
        samples = [
            (node, operation, block)
            for node in nodes
            if (operation := self._operations.get(node["name"]))
            for block in plan.survey(node, operation, readers)
        ]
        with ThreadPoolExecutor(threads) as pool:
            # PyTorch's compilers want the main thread.
            ahead = [
                None if operation.user_kernel else pool.submit(self._needs, node, block)
                for node, operation, block in samples
            ]
            for (node, operation, block), future in zip(samples, ahead, strict=True):
                one = future.result() if future else self._needs(node, block)
                self._limits.check(operation.label, one)
                needs[node["name"]] |= one
        for node in nodes:
            self._limits.check(plan.label_of(node), needs[node["name"]])
        return needs

    def _needs(self, node: Any, block: Shape) -> Needs:
        with self._operations[node["name"]].naming(block):
            return self._choose(node, block).needs

    def _choose(self, node: Any, block: Shape) -> Choice:
        operation = self._operations[node["name"]]
        task = operation.trace(block)
        return choose(operation, plan.costs_of(node), task, self._devices, self._limits.host)

    def _group(self, nodes: Sequence[Any], needs: dict[str, Needs], most: int) -> list[_Wave]:
        waves: list[_Wave] = []
        for node in nodes:
            own = needs[node["name"]]
            if self._debug or not waves or not self._limits.workers(waves[-1].needs | own):
                waves.append(_Wave())
            wave = waves[-1]
            wave.nodes.append(node)
            wave.needs |= own
            tasks = sum(each["primitive_op"].num_tasks for each in wave.nodes)
            wave.workers = max(1, min(most, tasks, self._limits.workers(wave.needs)))
        return waves

    def _could_stay(self, readers: Counter[Chunk], device: str) -> int:
        arrays = {
            name: stored
            for operation in self._operations.values()
            for name, stored in (operation.writes | operation.reads).items()
            if not isinstance(stored.array, VirtualArray)
        }
        return sum(
            footprint(device, math.prod(arrays[name].shape(block)) * dtype.itemsize)
            for (name, block), count in readers.items()
            if name in arrays and (count > 1 or name in self._intermediates)
            for dtype in arrays[name].fields.values()
        )

    def run(self, callbacks: Any) -> None:
        for wave in self._waves:
            for node in wave.nodes:
                events.handle_operation_start_callbacks(callbacks, node["name"])
            self._run_wave(wave, callbacks)
            self.residents.trim()
            for node in wave.nodes:
                events.handle_operation_end_callbacks(callbacks, node["name"])

    def _run_wave(self, wave: _Wave, callbacks: Any) -> None:
        each = (zip(itertools.repeat(node), node["pipeline"].mappable) for node in wave.nodes)
        tasks = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*each)))
        stop = threading.Event()
        if wave.workers == 1:
            self._work(wave, tasks, stop, callbacks)
            return
        with ThreadPoolExecutor(wave.workers, "shunter") as pool:
            try:
                threads = [
                    pool.submit(self._work, wave, tasks, stop, callbacks)
                    for _ in range(wave.workers)
                ]
                for thread in wait(threads, return_when=FIRST_EXCEPTION).done:
                    thread.result()
            finally:
                stop.set()

    def _work(
        self, wave: _Wave, tasks: Iterator[tuple[Any, Any]], stop: threading.Event, callbacks: Any
    ) -> None:
        worker = Worker(self._devices, self.residents, wave.needs, self._intermediates, self._debug)
        while not stop.is_set():
            with self._lock:
                node, item = next(tasks, (None, None))
            if node is None:
                break
            created = time.time()
            result, stats = events.execute_with_stats(self._run_task, worker, node, item)
            with self._lock:
                stats |= {"name": node["name"], "task_create_tstamp": created}
                events.handle_callbacks(callbacks, result, stats)
        worker.release()
        with self._lock:
            self._chunks.update(resident=worker.resident_chunks, spilled=worker.spilled_chunks)

    def _run_task(self, worker: Worker, node: Any, item: Any) -> Any:
        if (operation := self._operations.get(node["name"])) is None:
            return node["pipeline"].function(item, config=node["pipeline"].config)
        block = tuple(map(int, item))
        with operation.naming(block):
            choice = self._choose(node, block)
            route = worker.run(operation, plan.costs_of(node), block, choice)
        self.residents.release(operation.chunks(block))
        with self._lock:
            self._routes[route] += 1
        return operation.result()

    def summary(self) -> Summary:
        return Summary(
            self._routes,
            self._devices.compiled,
            self._devices.compile_seconds,
            self._projection.host_bytes,
            self._projection.device_bytes,
            self._chunks["resident"],
            self._chunks["spilled"],
        )
