"""Runs tasks, one at a time: as kernels where it can, and otherwise in Python."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .devices import Devices, Placement
from .errors import ComputeError
from .graph import TYPES, Key, Shape
from .lane import Lane
from .operation import Operation, Traced
from .projection import Needs
from .residents import Claim, Residents
from .summary import Route


class Choice(NamedTuple):
    """How a task is to run. Python has no `task`, and only kernels have a `placement`."""

    route: Route
    needs: Needs
    task: Traced | None = None
    placement: Placement | None = None


@dataclass(frozen=True)
class Costs:
    """An operation's, as Cubed has them."""

    projected: int
    reserved: int


def in_python(operation: Operation, costs: Costs, why: str) -> Choice:
    if operation.user_kernel is not None:
        raise ComputeError(f"its kernel cannot run: {why}")
    return Choice(Route(operation.label, "python", (), why), Needs(costs.projected))


def choose(
    operation: Operation, costs: Costs, task: Traced | str, devices: Devices, host_limit: int
) -> Choice:
    if isinstance(task, str):
        return in_python(operation, costs, task)
    if not task.program.kernels:
        needs = Needs(costs.projected if task.targets else costs.reserved)
        return Choice(Route(operation.label, "copy"), needs, task)
    placement = devices.place(task.program, operation.user_kernel)
    if placement.device is None:
        return in_python(operation, costs, placement.why)
    needs = Needs.of(task, placement.device.name, costs.reserved)
    if costs.projected <= host_limit < needs.host and operation.user_kernel is None:
        return in_python(operation, costs, f"kernels would need {needs.host:,} bytes on the host")
    ends = {kernel[-1].op for kernel in task.program.kernels}
    calls = tuple(sorted({op if op in ("gemm", "call") else "kernel" for op in ends}))
    return Choice(
        Route(operation.label, placement.device.name, calls, placement.why), needs, task, placement
    )


class Worker:
    """It never takes more memory than `needs`."""

    def __init__(
        self,
        devices: Devices,
        residents: Residents,
        needs: Needs,
        intermediates: Container[str],
        debug: bool,
    ) -> None:
        """Only the arrays named in `intermediates` may be left out of storage."""
        self._devices, self._residents, self._needs = devices, residents, needs
        self._intermediates, self._debug = intermediates, debug
        self._lanes: dict[str, Lane] = {}
        self.resident_chunks = self.spilled_chunks = 0

    def release(self) -> None:
        for lane in self._lanes.values():
            lane.release()

    def run(self, operation: Operation, costs: Costs, block: Shape, choice: Choice) -> Route:
        if choice.placement is not None and self._needs | choice.needs != self._needs:
            choice = in_python(
                operation, costs, "it needs more memory than the tasks that were planned"
            )
        task, placement = choice.task, choice.placement
        if task is not None and placement is not None:
            self._run_kernels(operation, task, placement, choice.route.where)
        elif task is not None:
            for key, place in zip(task.targets, task.program.outputs, strict=True):
                data = self._residents.read(task.sources[task.program.nodes[place].detail])
                self._put(operation, key, data.reshape(operation.writes[key[0]].shape(block)))
        else:
            for key, data in operation.run_in_python(block, self._residents):
                self._put(operation, key, data)
        return choice.route

    def _run_kernels(
        self, operation: Operation, task: Traced, placement: Placement, device: str
    ) -> None:
        if device not in self._lanes:
            sizes = self._needs.arenas[device], self._needs.staging[device]
            self._lanes[device] = Lane(self._devices.daemon, device, *sizes, self._debug)
        claims = [self._claim(operation, key, device) for key in task.targets]
        kept = {number: c.tensor for number, c in enumerate(claims) if c and c.tensor}
        outputs = self._lanes[device].run(task, placement.models, self._residents, kept)
        for (name, block, field), claim, data in zip(task.targets, claims, outputs, strict=True):
            if claim is not None:
                claim.settle(filled=True)
            elif data is not None:
                target = operation.writes[name]
                target.write(block, field, data.reshape(target.shape(block)))

    def _put(self, operation: Operation, key: Key, data: Any) -> None:
        name, block, field = key
        target = operation.writes[name]
        claim = self._claim(operation, key, self._devices.all[0].name)
        if claim is None or claim.tensor is None:
            target.write(block, field, data)
            return
        claim.tensor.write(
            np.broadcast_to(np.asarray(data, claim.tensor.dtype), target.shape(block))
        )
        claim.settle(filled=True)

    def _claim(self, operation: Operation, key: Key, device: str) -> Claim | None:
        """No task waits for an output's claim, since readers start after their writers end."""
        name, block, field = key
        if name not in self._intermediates:
            return None
        target, claim = operation.writes[name], None
        if (dtype := target.fields.get(field)) is not None and dtype in TYPES:
            claim = self._residents.claim(key, device, dtype, target.shape(block), readers=1)
        self.resident_chunks += claim is not None
        self.spilled_chunks += claim is None
        return claim
