"""Calling a model with arrays that are on a GPU."""

from __future__ import annotations

import collections
import contextlib
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from shunter import _arrays, _gpu_arrays, _native
from shunter._buffer import Buffer


def _size(dtype: int, shape: Sequence[int]) -> int:
    return math.prod(shape) * _arrays.dtype_of(dtype).itemsize


class GpuCalls:
    """Makes a model's calls, and keeps those that may yet fail."""

    def __init__(self, client: _native.Client) -> None:
        self._client = client
        self._pending: collections.deque[_native.Submission] = collections.deque()

    def invoke(
        self,
        target: tuple[str, str, str],
        gpu: int,
        inputs: Mapping[str, Any],
        timeout: float | None,
    ) -> dict[str, Any]:
        """`target` is a module, entry point and device. Outputs are of the first input's kind."""
        self._collect(wait=False)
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
        device, results = _native.resolve(self._client, stream, target, given)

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
        submission = _native.invoke_on(self._client, stream, target, given, places)

        # Nothing keeps another library from reusing an input's memory before the stream gets to it.
        if library and all(_gpu_arrays.library_of(array) is library for array in inputs.values()):
            self._pending.append(submission)
            return outputs
        _native.wait_submission(submission, timeout)
        if library or not type(first).__module__.startswith("jax"):
            return outputs
        return {name: sys.modules["jax"].dlpack.from_dlpack(t) for name, t in outputs.items()}

    def synchronize(self) -> None:
        self._collect(wait=True)

    def _collect(self, wait: bool) -> None:
        """Raises the earliest failure that has not been raised."""
        # Another thread may take the last one at any moment.
        with contextlib.suppress(IndexError):
            while self._pending and (wait or _native.done(self._pending[0])):
                _native.wait_submission(self._pending.popleft(), None)
