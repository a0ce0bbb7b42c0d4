"""Calling a model with arrays that are on a GPU."""

from __future__ import annotations

import collections
import math
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from shunter import _arrays, _gpu_arrays, _native
from shunter._buffer import Buffer

# A module, an entry point and a device.
Target: TypeAlias = tuple[str, str, str]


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

    def invoke(
        self, target: Target, gpu: int, inputs: Mapping[str, Any], timeout: float | None
    ) -> dict[str, Any]:
        """The outputs are of the first input's kind."""
        self._collect()
        outputs, submission, _alive = self.start(target, gpu, inputs, timeout)
        if follows_stream(inputs):
            with self._lock:
                self._pending[submission] = None
            return outputs
        _native.wait_submission(submission, timeout)
        if not type(next(iter(inputs.values()))).__module__.startswith("jax"):
            return outputs
        return {name: sys.modules["jax"].dlpack.from_dlpack(t) for name, t in outputs.items()}

    def start(
        self, target: Target, gpu: int, inputs: Mapping[str, Any], timeout: float | None
    ) -> tuple[dict[str, Any], _native.Submission, object]:
        """Puts a call on a stream. Gives its outputs, itself, and what keeps its inputs alive."""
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
        device, results = _native.resolve(self._client, stream, target, given, timeout)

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
        submission = _native.invoke_on(self._client, stream, target, given, places, timeout)
        return outputs, submission, described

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
