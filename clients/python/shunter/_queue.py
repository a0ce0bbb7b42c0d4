"""Pipelined work: queues, their submissions, and the timelines that order them."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from shunter import _gpu_arrays, _native, _waiting
from shunter._attachments import Attach, File
from shunter._buffer import Buffer, Tensor
from shunter._model import Model
from shunter._queued_attachments import QueuedAttachments

_READ, _WRITE = 0, 1


class Notice:
    """An fd that becomes readable, from `Timeline.notify`. It closes with its last reference."""

    def __init__(self, handle: _native.Notice) -> None:
        self._handle = handle

    def fileno(self) -> int:
        return _native.notice_fd(self._handle)


class Timeline:
    """A 64-bit value that starts at 0 and only rises, from `Daemon.timeline`.

    Queues on any device can wait on it and signal it. It is released when nothing refers to it.
    """

    def __init__(self, client: _native.Client, handle: _native.Timeline) -> None:
        self._client = client
        self._handle = handle

    @property
    def value(self) -> int:
        return self.wait(0)

    def signal(self, value: int) -> None:
        """Raises it to `value`, which must be above its current value."""
        _native.signal(self._handle, value)

    def fail(self, reason: str) -> None:
        """Fails every wait above its current value, now and later, with ABORTED."""
        _native.fail(self._handle, reason)

    def wait(self, value: int, timeout: float | None = None) -> int:
        """Returns its value once that is at least `value`, or raises its failure."""
        return _native.wait_timeline(self._handle, value, timeout)

    async def wait_async(self, value: int) -> int:
        """As `wait`, for asyncio."""
        await _waiting.until(_native.notify_timeline(self._handle, value))
        if _native.is_local(self._client):
            return self.wait(value)
        return await asyncio.to_thread(self.wait, value)

    def notify(self, value: int) -> Notice:
        """What select, poll and event loops see as readable once `wait(value)` would return."""
        return Notice(_native.notify_timeline(self._handle, value))

    def signal_from(self, stream: object, value: int) -> None:
        """Returns at once, and signals when the CUDA stream's earlier work is over."""
        _native.signal_from(self._handle, _gpu_arrays.stream_of(stream), value)

    def wait_on(self, stream: object, value: int) -> None:
        """Returns at once. The stream's later work waits for the value, or for a failure."""
        _native.wait_on(self._handle, _gpu_arrays.stream_of(stream), value)

    def grant(self, *, may_signal: bool = False) -> str:
        """A token for one call of `Daemon.accept_timeline`, good until this is released."""
        return _native.grant_timeline(self._handle, may_signal)

    def release(self) -> None:
        """Releases it now. Its waiters fail once no submission is left to signal it."""
        _native.release_timeline(self._handle)


Points: TypeAlias = Iterable[tuple[Timeline, int]]
Tensors: TypeAlias = Sequence[Tensor] | Mapping[str, Tensor]


class Submission:
    """Work on its way. Dropping it leaves the work running and discards its outcome."""

    __slots__ = ("_handle",)

    def __init__(self, handle: _native.Submission) -> None:
        self._handle = handle

    @property
    def done(self) -> bool:
        return _native.done(self._handle)

    def wait(self, timeout: float | None = None) -> None:
        """Raises if the work failed. A timeout raises too, but leaves the work pending."""
        _native.wait_submission(self._handle, timeout)

    async def wait_async(self) -> None:
        """As `wait`, for asyncio. Cancelling the task leaves the work pending."""
        if not self.done:
            await _waiting.until(_native.notify_submission(self._handle))
        self.wait()

    def cancel(self) -> None:
        """Returns at once. Work that the device already has runs to its end."""
        _native.cancel(self._handle)


def _points(points: Points) -> _native.Points:
    return [(timeline._handle, value) for timeline, value in points] if points else ()


def _bindings(model: Model, tensors: Tensors, kind: str) -> list[_native.Binding]:
    if isinstance(tensors, list | tuple) or not isinstance(tensors, Mapping):
        tensors = model._name(tensors, getattr(model.signature, kind), kind)
    try:
        return [(name, t.buffer._handle, t.offset, t._type, t.shape) for name, t in tensors.items()]
    except AttributeError:
        raise TypeError(f"a queue's {kind} must be Tensors, as Daemon.upload makes") from None


def _transfer(
    direction: int, file: File, position: int, buffer: Buffer, offset: int, size: int | None
) -> tuple[int, _native.File, int, _native.Buffer, int, int]:
    if not isinstance(file, File):
        raise TypeError(f"expected a File, as Daemon.file makes, not {type(file).__name__}")
    return direction, file._handle, position, buffer._handle, offset, buffer._rest(offset, size)


class Queue:
    """Runs work on `device` in the order submitted, from `Daemon.queue`.

    Its methods return at once, and the daemon's errors are raised by `Submission.wait`. Work starts
    once each (timeline, value) in `wait` is reached, and afterwards raises those in `signal`, or
    fails them if it failed. It fails if the device does not get it within `timeout` seconds.
    """

    def __init__(self, client: _native.Client, handle: _native.Queue, device: str) -> None:
        self._client = client
        self._handle = handle
        self._attachments = QueuedAttachments(client, device)
        self.device = device

    def call(
        self,
        model: Model,
        inputs: Tensors,
        outputs: Tensors,
        *,
        attach: Attach | None = None,
        wait: Points = (),
        signal: Points = (),
        timeout: float | None = None,
    ) -> Submission:
        """Runs the model's entry point on tensors given by name, or in the signature's order.

        States are among the outputs. `attach` adds to the model's own files and callbacks.
        """
        bindings = _bindings(model, inputs, "inputs"), _bindings(model, outputs, "outputs")

        def submit(attachments: Sequence[_native.Attachment]) -> _native.Submission:
            call = (model._reference, model._entry, *bindings, attachments)
            return _native.submit_call(self._handle, call, _points(wait), _points(signal), timeout)

        if not attach and not model._attach:
            return Submission(submit(()))
        return Submission(self._attachments.submit({**model._attach, **(attach or {})}, submit))

    def copy(
        self,
        source: Buffer,
        destination: Buffer,
        *,
        source_offset: int = 0,
        destination_offset: int = 0,
        size: int | None = None,
        wait: Points = (),
        signal: Points = (),
        timeout: float | None = None,
    ) -> Submission:
        """Copies `size` bytes, or the rest of `source`. The buffers may be on any devices."""
        size = source._rest(source_offset, size)
        copy = (source._handle, source_offset, destination._handle, destination_offset, size)
        return Submission(
            _native.submit_copy(self._handle, copy, _points(wait), _points(signal), timeout)
        )

    def fill(
        self,
        buffer: Buffer,
        byte: int,
        *,
        offset: int = 0,
        size: int | None = None,
        wait: Points = (),
        signal: Points = (),
        timeout: float | None = None,
    ) -> Submission:
        """Sets `size` bytes, or the rest of `buffer`, to `byte`."""
        fill = (buffer._handle, offset, buffer._rest(offset, size), byte)
        return Submission(
            _native.submit_fill(self._handle, fill, _points(wait), _points(signal), timeout)
        )

    def allocate(
        self,
        size_or_buffer: int | Buffer,
        /,
        *,
        wait: Points = (),
        signal: Points = (),
        timeout: float | None = None,
    ) -> Buffer:
        """Gives memory, as zeros, to a new pooled buffer of that size or to one that was freed.

        It returns the buffer. If the allocation fails, the buffer's next read or write says why,
        and work on a buffer that it has left with no memory fails too.
        """
        buffer = size_or_buffer
        if not isinstance(buffer, Buffer):
            handle = _native.create_pooled_buffer(self._client, self.device, buffer)
            buffer = Buffer(handle, may_be_pooled=True)
        elif not buffer._may_be_pooled:
            raise ValueError(f"{buffer!r} is not pooled: it did not come from `allocate`")
        elif buffer.device != self.device:
            raise ValueError(f"{buffer!r} cannot be allocated by a queue on {self.device}")
        _native.submit_allocate(
            self._handle, (buffer._handle,), _points(wait), _points(signal), timeout
        )
        return buffer

    def free(
        self,
        buffer: Buffer,
        *,
        wait: Points = (),
        signal: Points = (),
        timeout: float | None = None,
    ) -> Submission:
        """Gives a pooled buffer's memory back. It can be allocated again."""
        free = (buffer._handle,)
        return Submission(
            _native.submit_free(self._handle, free, _points(wait), _points(signal), timeout)
        )

    def read_file(
        self,
        file: File,
        buffer: Buffer,
        position: int = 0,
        offset: int = 0,
        size: int | None = None,
        *,
        wait: Points = (),
        signal: Points = (),
        timeout: float | None = None,
    ) -> Submission:
        """Fills `size` bytes, or the rest of `buffer`, from `position`. A short file fails it."""
        transfer = _transfer(_READ, file, position, buffer, offset, size)
        return Submission(
            _native.submit_file_transfer(
                self._handle, transfer, _points(wait), _points(signal), timeout
            )
        )

    def write_file(
        self,
        file: File,
        buffer: Buffer,
        position: int = 0,
        offset: int = 0,
        size: int | None = None,
        *,
        wait: Points = (),
        signal: Points = (),
        timeout: float | None = None,
    ) -> Submission:
        """Writes `size` bytes, or the rest of `buffer`, to the file at `position`."""
        transfer = _transfer(_WRITE, file, position, buffer, offset, size)
        return Submission(
            _native.submit_file_transfer(
                self._handle, transfer, _points(wait), _points(signal), timeout
            )
        )

    def barrier(
        self, *, wait: Points = (), signal: Points = (), timeout: float | None = None
    ) -> Submission:
        """Does nothing, after the queue's earlier work and `wait`."""
        return Submission(
            _native.submit_barrier(self._handle, (), _points(wait), _points(signal), timeout)
        )

    def release(self) -> None:
        """Releases it now. Work already submitted still runs."""
        _native.release_queue(self._handle)
