"""Runs one task at a time on a device. Several lanes together keep every stage busy."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import shunter

from .graph import Source
from .memory import allocate
from .operation import Traced
from .residents import Residents
from .schedule import Kernel


class _Stream:
    """A queue, and a timeline that counts its finished work."""

    def __init__(self, daemon: shunter.Daemon, device: str, debug: bool) -> None:
        self.queue = daemon.queue(device, debug="synchronous" if debug else None)
        self.timeline, self.submitted = daemon.timeline(), 0

    @property
    def latest(self) -> tuple[shunter.Timeline, int]:
        return self.timeline, self.submitted

    def next(self) -> list[tuple[shunter.Timeline, int]]:
        self.submitted += 1
        return [self.latest]

    def finish(self) -> None:
        self.timeline.wait(self.submitted)


class Lane:
    """A CPU's arena is read into directly. Any other device is fed through a pinned buffer.

    A task's next chunk is read while its kernels work on the last. After an error it is spoilt.
    """

    def __init__(
        self, daemon: shunter.Daemon, device: str, arena: int, staging: int, debug: bool
    ) -> None:
        self._device, self._debug = device, debug
        self._arena = allocate(daemon, device, arena)
        self._staging = allocate(daemon, device, staging, pinned=True) if staging else None
        self._upload, self._compute, self._download = (
            _Stream(daemon, device, debug) for _ in range(3)
        )

    def release(self) -> None:
        self._arena.release()
        if self._staging is not None:
            self._staging.release()

    def run(
        self,
        task: Traced,
        models: Mapping[Kernel, shunter.Model],
        residents: Residents,
        kept: Mapping[int, shunter.Tensor],
    ) -> Iterator[NDArray[Any] | None]:
        """Gives each output, good until the next; or None if `kept` has a tensor for its number."""
        program, before = task.program, self._compute.submitted
        loads = (program.nodes[step.place] for step in program.steps if step.kernel is None)
        # First, so that tasks which share chunks each read different ones, and wait for none.
        for node in loads:
            self._share(task.sources[node.detail], residents)
        homes = {program.outputs[number]: tensor for number, tensor in kept.items()}
        tensors: dict[int, shunter.Tensor] = {}
        for step in program.steps:
            node = program.nodes[step.place]
            tensor = self._arena.view(node.dtype, node.shape, step.offset)
            if step.kernel is not None:
                tensor = homes.get(step.place, tensor)
                inputs = [tensors[place] for place in step.inputs]
                self._launch(models[step.kernel], step.kernel, inputs, tensor)
            elif (found := residents.find(task.sources[node.detail].key)) and (
                found.buffer.device == self._device
            ):
                tensor = found
            else:
                read = functools.partial(residents.read, task.sources[node.detail])
                self._load(read, tensor, before + step.after)
            tensors[step.place] = tensor
        for number, place in enumerate(program.outputs):
            tensor = tensors[place]
            if number not in kept:
                yield self._fetch(tensor)
                continue
            if tensor is not kept[number]:
                self._copy_out(tensor, kept[number].buffer)
            self._compute.finish()
            yield None

    def _share(self, source: Source, residents: Residents) -> None:
        if source.key is None:
            return
        claim = residents.claim(source.key, self._device, source.dtype, source.shape, readers=2)
        if claim is None or claim.tensor is None:
            return
        filled = False
        try:
            self._load(source.read, claim.tensor, 0)
            self._upload.finish()
            filled = True
        finally:
            claim.settle(filled=filled)

    def _load(self, read: Callable[..., object], tensor: shunter.Tensor, after: int) -> None:
        """`after` is the count of kernels that must end before `tensor` may change."""
        if self._staging is None:
            self._compute.timeline.wait(after)
            read(np.from_dlpack(tensor))
            return
        self._upload.finish()
        read(np.from_dlpack(self._staging.view(tensor.dtype, tensor.shape)))
        self._upload.queue.copy(
            self._staging,
            tensor.buffer,
            destination_offset=tensor.offset,
            size=tensor.nbytes,
            wait=[(self._compute.timeline, after)],
            signal=self._upload.next(),
        )

    def _launch(
        self,
        model: shunter.Model,
        kernel: Kernel,
        inputs: list[shunter.Tensor],
        out: shunter.Tensor,
    ) -> None:
        nodes = [*(node for node in kernel if node.op == "input"), kernel[-1]]
        parameters = [*model.signature.inputs, *model.signature.outputs]
        # A kernel of flat tensors takes blocks of any shape.
        *given, result = (
            t.buffer.view(n.dtype, [math.prod(n.shape)] if len(p.shape) == 1 else n.shape, t.offset)
            for t, n, p in zip([*inputs, out], nodes, parameters, strict=True)
        )
        waits, signals = [self._upload.latest], self._compute.next()
        submission = self._compute.queue.call(model, given, [result], wait=waits, signal=signals)
        if self._debug:
            submission.wait()

    def _fetch(self, tensor: shunter.Tensor) -> NDArray[Any]:
        if self._staging is None:
            self._compute.finish()
            return np.from_dlpack(tensor)
        self._copy_out(tensor, self._staging)
        return np.from_dlpack(self._staging.view(tensor.dtype, tensor.shape))

    def _copy_out(self, tensor: shunter.Tensor, destination: shunter.Buffer) -> None:
        self._download.queue.copy(
            tensor.buffer,
            destination,
            source_offset=tensor.offset,
            size=tensor.nbytes,
            wait=[self._upload.latest, self._compute.latest],
            signal=self._download.next(),
        )
        self._download.finish()
