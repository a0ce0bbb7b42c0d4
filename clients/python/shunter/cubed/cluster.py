"""Runs a plan through Cubed's Dask executor, with each task on the daemon of its worker's node."""

import dataclasses
import functools
import threading
from collections import Counter
from typing import Any

from cubed.runtime.backup import use_backups_default
from cubed.runtime.pipeline import visit_nodes
from cubed.runtime.types import Callback

from . import plan
from .devices import Devices
from .operation import Operation, Traced
from .projection import Limits, Needs
from .residents import Residents
from .summary import Route, Summary
from .worker import Costs, Worker, choose


@dataclasses.dataclass(frozen=True)
class Settings:
    address: str | None
    device: str | None
    device_mem: int | None
    debug: bool


@dataclasses.dataclass(frozen=True)
class _Outcome:
    result: Any
    route: Route
    compiled: int
    compile_seconds: float


def run(dag: Any, settings: Settings, callbacks: Any, **options: Any) -> Summary:
    """`options` are for Cubed's executor."""
    from cubed.runtime.executors.dask import DaskExecutor, check_runtime_memory
    from distributed import Client

    if (spec := options.pop("spec")) is not None:
        # Given the spec, Cubed would ask an asynchronous client, which lists no workers.
        with Client(**{"set_as_default": False, **options["compute_kwargs"]}) as client:
            check_runtime_memory(spec, client)
        options.setdefault("use_backups", use_backups_default(spec))

    dag = dag.copy()
    for _, node in visit_nodes(dag):
        if plan.is_blockwise(node):
            label, allowed = plan.label_of(node), node["primitive_op"].allowed_mem
            _check(node, settings.device_mem)
            known = settings, options.get("compute_id"), label, plan.costs_of(node), allowed
            task = functools.partial(_run_task, *known)
            node["pipeline"] = dataclasses.replace(node["pipeline"], function=task)
    tally = _Tally()
    DaskExecutor().execute_dag(dag, callbacks=[tally, *(callbacks or ())], **options)
    return Summary(tally.routes, tally.compiled, tally.compile_seconds)


def _check(node: Any, device_mem: int | None) -> None:
    """As much as can be refused with no daemon at hand."""
    operation = Operation(plan.label_of(node), node["pipeline"].config, shared=True)
    for block in plan.survey(node, operation, Counter()):
        task = operation.trace(block) if device_mem else None
        if device_mem and isinstance(task, Traced) and task.program.kernels:
            needs = Needs(0, {"a device": task.program.arena_bytes})
            Limits(0, {"a device": device_mem}).check(operation.label, needs)


class _Tally(Callback):  # type: ignore[misc]
    """It comes first, and leaves the task's own result for the other callbacks."""

    def __init__(self) -> None:
        self.routes: Counter[Route] = Counter()
        self.compiled, self.compile_seconds = 0, 0.0

    def on_task_end(self, event: Any) -> None:
        if isinstance(outcome := event.result, _Outcome):
            event.result = outcome.result
            self.routes[outcome.route] += 1
            self.compiled += outcome.compiled
            self.compile_seconds += outcome.compile_seconds


# Each of a Dask worker's threads keeps a connection, with its kernels loaded, until it gets a task
# of another computation.
_thread = threading.local()


def _run_task(
    settings: Settings,
    compute_id: str | None,
    label: str,
    costs: Costs,
    allowed: int,
    item: Any,
    *,
    config: Any,
) -> _Outcome:
    operation, block = Operation(label, config, shared=True), tuple(map(int, item))
    with operation.naming(block):
        if getattr(_thread, "purpose", None) != (settings, compute_id):
            _disconnect()
            _thread.devices = Devices(settings.address, settings.device)
            _thread.purpose = settings, compute_id
        devices: Devices = _thread.devices
        compiled, seconds = devices.compiled, devices.compile_seconds
        try:
            choice = choose(operation, costs, operation.trace(block), devices, allowed)
            Limits.of(allowed, devices.all, settings.device_mem).check("it", choice.needs)
            # Nothing is resident, so Dask can run any task again anywhere.
            nothing = Residents(devices.daemon, Counter(), {})
            worker = Worker(devices, nothing, choice.needs, (), settings.debug)
            route = worker.run(operation, costs, block, choice)
            worker.release()
        except BaseException:
            _disconnect()
            raise
    return _Outcome(
        operation.result(), route, devices.compiled - compiled, devices.compile_seconds - seconds
    )


def _disconnect() -> None:
    if getattr(_thread, "purpose", None) is not None:
        _thread.purpose = None
        _thread.devices.close()
