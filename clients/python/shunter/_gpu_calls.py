"""Calling a model with arrays that are on a GPU."""

from __future__ import annotations

import collections
import math
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shunter import _arrays, _attachments, _gpu_arrays, _native
from shunter._buffer import Buffer, Tensor
from shunter._error import Error, StatusCode


class GpuCall(NamedTuple):
    target: _native.Target
    gpu: int
    inputs: Mapping[str, Any]
    attach: _attachments.Attach
    timeout: float | None


class Started(NamedTuple):
    submission: _native.Submission
    outputs: dict[str, Any]
    # For each output that has a length, the output that holds it.
    lengths: Mapping[str, str]
    # It keeps the inputs alive.
    inputs: object

    def cut(self) -> dict[str, Any]:
        """The outputs, cut to their lengths, once the call has ended."""
        outputs = dict(self.outputs)
        for name, length in self.lengths.items():
            rows, held = outputs[name], outputs[length]
            count = int(held.numpy() if isinstance(held, Tensor) else held.item())
            if not 0 <= count <= rows.shape[0]:
                raise Error(
                    StatusCode.OUT_OF_RANGE,
                    f'output "{length}" is {count}, but it is the length of "{name}", '
                    f"which has {rows.shape[0]} rows",
                )
            if isinstance(rows, Tensor):
                outputs[name] = rows.buffer.view(rows.dtype, (count, *rows.shape[1:]))
            else:
                outputs[name] = rows[:count]
        return outputs


def follows_stream(inputs: Mapping[str, Any]) -> bool:
    """Whether one library's stream keeps every input from being reused before the call reads it."""
    libraries = {_gpu_arrays.library_of(array) for array in inputs.values()}
    return len(libraries) == 1 and None not in libraries


def _size(dtype: int, shape: Sequence[int]) -> int:
    return math.prod(shape) * _arrays.dtype_of(dtype).itemsize


class GpuCalls:
    """Makes a connection's calls, and keeps those that may yet fail."""

    def __init__(self, client: _native.Client) -> None:
        self._client = client
        self._lock = threading.Lock()
        # An ordered set.
        self._pending: dict[_native.Submission, None] = collections.OrderedDict()

    def invoke(self, call: GpuCall) -> dict[str, Any]:
        """The outputs are of the first input's kind."""
        self._collect()
        started = self.start(call)
        # A length is not known before the end. Nor may this thread go on to wait for the held
        # stream with the GIL, which a callback needs.
        if follows_stream(call.inputs) and not started.lengths and not call.attach:
            with self._lock:
                self._pending[started.submission] = None
            return started.outputs
        _native.wait_submission(started.submission, call.timeout)
        outputs = started.cut()
        if not type(next(iter(call.inputs.values()))).__module__.startswith("jax"):
            return outputs
        return {name: sys.modules["jax"].dlpack.from_dlpack(t) for name, t in outputs.items()}

    def start(self, call: GpuCall) -> Started:
        """Puts a call on a stream."""
        target, gpu, inputs, timeout = call.target, call.gpu, call.inputs, call.timeout
        first = next(iter(inputs.values()))
        library = _gpu_arrays.library_of(first)
        stream = (library.stream(gpu) if library else 0, gpu)
        described = [
            library.describe(array)
            if library and _gpu_arrays.library_of(array) is library
            else _gpu_arrays.describe(array, stream[0])
            for array in inputs.values()
        ]
        given = [
            (name, dtype, shape, (address, _size(dtype, shape)))
            for name, (_, dtype, shape, address) in zip(inputs, described, strict=True)
        ]
        device, results, lengths = _native.resolve(self._client, stream, target, given, timeout)

        outputs, places = {}, []
        for name, dtype, shape, _ in results:
            size = _size(dtype, shape)
            if library:
                outputs[name], address = library.empty(gpu, dtype, shape)
            else:
                buffer = Buffer(_native.create_buffer(self._client, device, size))
                outputs[name] = buffer.view(_arrays.dtype_of(dtype), shape)
                address = _native.map(buffer._handle)[0]
            places.append((address, size))
        attached = _attachments.handles(self._client, device, call.attach) if call.attach else []
        submission = _native.invoke_on(
            self._client, stream, target, given, places, attached, timeout
        )
        named = {results[rows][0]: results[count][0] for rows, count in lengths}
        return Started(submission, outputs, named, described)

    def synchronize(self) -> None:
        """Waits for the calls made so far, and raises the earliest failure not yet raised."""
        with self._lock:
            submissions = list(self._pending)
        for submission in submissions:
            self._settle(submission)

    def _collect(self) -> None:
        while True:
            with self._lock:
                first = next(iter(self._pending), None)
            if first is None or not _native.done(first):
                return
            self._settle(first)

    def _settle(self, submission: _native.Submission) -> None:
        """It stays pending if the wait is interrupted."""
        try:
            _native.wait_submission(submission, None)
        finally:
            if _native.done(submission):
                with self._lock:
                    self._pending.pop(submission, None)
