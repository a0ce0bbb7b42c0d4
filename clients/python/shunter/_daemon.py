"""The connection to a daemon."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shunter import _arrays, _native
from shunter._attachments import Callback, File, HasFileno
from shunter._buffer import Buffer, Tensor
from shunter._gpu_calls import GpuCalls
from shunter._model import Model, ModuleInfo, module_info
from shunter._queue import Queue, Timeline

_DEBUG_MODES = {None: 0, "synchronous": 1, "nans": 2}


@dataclass(frozen=True)
class Device:
    """`name`, such as "cuda:0", is what other calls take. `target` is its part before the colon."""

    name: str
    target: str
    description: str
    uuid: str
    architecture: str
    memory_bytes: int
    numa_node: int
    ready: bool
    worker_pid: int


class Daemon:
    """A connection, from `connect`. Any thread may use it, but not the child of a fork."""

    def __init__(self, client: _native.Client) -> None:
        self._client = client
        self._gpu_calls = GpuCalls(client)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: object, *details: object) -> None:
        try:
            # The outputs of those calls have been returned, and closing would leave them unwritten.
            if raised is None:
                self.synchronize()
        finally:
            self.close()

    def synchronize(self) -> None:
        """Waits for the calls that were put on CUDA streams, and raises the first that failed."""
        self._gpu_calls.synchronize()

    def close(self) -> None:
        """Cancels calls in progress and unissued work, and releases all that this client owns."""
        _native.close(self._client)

    @property
    def local(self) -> bool:
        """Whether it shares memory with the daemon."""
        return _native.is_local(self._client)

    def devices(self) -> list[Device]:
        return [Device(*fields) for fields in _native.list_devices(self._client)[0]]

    def missing_devices(self) -> dict[str, str]:
        """For each target that the daemon looked for and did not find, the reason."""
        return dict(_native.list_devices(self._client)[1])

    def load(
        self, path: str | os.PathLike[str], *, name: str | None = None, device: str | None = None
    ) -> Model:
        """Sends a module file to the daemon.

        With a `name`, every client can call it until it is unloaded, even after a restart. With
        none, it stays while this connection does. `device` is where it goes and where the result
        runs; by default the daemon chooses, GPUs first, and spreads its calls under load.
        """
        info = module_info(
            _native.load_module(self._client, os.fsencode(path), name or "", device or "")
        )
        return Model(self._client, self._gpu_calls, name or info.id, info, device or "")

    def model(self, name: str) -> Model:
        """A module that is already loaded, by its name or id."""
        info = module_info(_native.get_module(self._client, name))
        return Model(self._client, self._gpu_calls, name, info, "")

    def modules(self) -> list[ModuleInfo]:
        return [module_info(fields) for fields in _native.list_modules(self._client)]

    def unload(self, name: str) -> None:
        """Drops a name, or this client's hold on an id. Work already submitted still runs."""
        _native.unload_module(self._client, name)

    def buffer(self, device: str, size: int, *, host: bool = False) -> Buffer:
        """`size` bytes of zeros. With `host` they are host memory that the device can reach."""
        create = _native.create_host_buffer if host else _native.create_buffer
        return Buffer(create(self._client, device, size))

    def import_buffer(self, device: str, fd: int, size: int) -> Buffer:
        """The memory of a memfd sealed with F_SEAL_SHRINK, or of an exported CUDA allocation."""
        return Buffer(_native.import_buffer(self._client, device, fd, size))

    def accept_buffer(self, token: str) -> Buffer:
        """The buffer that another client has granted."""
        return Buffer(_native.accept_buffer(self._client, token), may_be_pooled=True)

    def accept_timeline(self, token: str) -> Timeline:
        return Timeline(self._client, _native.accept_timeline(self._client, token))

    def zeros(self, device: str, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        """A tensor in a buffer of its own."""
        if any(extent < 0 for extent in shape):
            raise ValueError(f"the shape {list(shape)} has a negative extent")
        _arrays.type_number(dtype)
        size = math.prod(map(operator.index, shape)) * np.dtype(dtype).itemsize
        return self.buffer(device, size).view(dtype, shape)

    def upload(self, device: str, value: ArrayLike) -> Tensor:
        """A copy of an array, in a buffer of its own."""
        array = _arrays.dense(value)
        tensor = self.zeros(device, array.shape, array.dtype)
        tensor.write(array)
        return tensor

    def timeline(self) -> Timeline:
        return Timeline(self._client, _native.create_timeline(self._client))

    def queue(
        self,
        device: str,
        priority: int = 0,
        *,
        debug: Literal["synchronous", "nans"] | None = None,
        deadline: float | None = None,
    ) -> Queue:
        """`priority` is from -100 to 100; among ready work, higher goes to the device first.

        With `debug`, each command ends before the next starts, so that a failure names its command.
        With "nans", a command also fails if it writes one.

        With a `deadline`, a submission fails without starting once it cannot be expected to end
        within so many seconds of its arrival.
        """
        if debug not in _DEBUG_MODES:
            raise ValueError(f"debug is {debug!r}; it must be one of {list(_DEBUG_MODES)}")
        handle = _native.create_queue(self._client, device, priority, _DEBUG_MODES[debug], deadline)
        return Queue(self._client, handle, device)

    def file(self, device: str, file: int | HasFileno) -> File:
        """A regular file, memfd or block device, by its fd or file object. That can then close.

        A file object is flushed first. Its position is neither used nor moved.
        """
        return File(self._client, device, file)

    def callback(self, device: str, function: Callable[..., object]) -> Callback:
        """Lets programs call `function`, one call at a time, on a thread of its own.

        It gets the tensors that the program lends for reading and then those for writing, as NumPy
        arrays whose memory is reused after it returns. If it raises, the submission fails.
        """
        return Callback(self._client, device, function)


def connect(
    address: str | None = None,
    *,
    timeout: float = 10,
    token: str | None = None,
    ca: str | os.PathLike[str] | None = None,
    certificate: str | os.PathLike[str] | None = None,
    key: str | os.PathLike[str] | None = None,
) -> Daemon:
    """Connects to HOST:PORT or unix:PATH; by default $SHUNTER_ADDRESS, or else 127.0.0.1:8001.

    `ca`, the authority that has signed the daemon's certificate, turns TLS on. `certificate` and
    `key` are this client's. These files are in PEM. The defaults are $SHUNTER_TOKEN, $SHUNTER_CA,
    $SHUNTER_CERTIFICATE and $SHUNTER_KEY.
    """
    files = (os.fsencode(path or "") for path in (ca, certificate, key))
    return Daemon(_native.connect(address or "", timeout, token or "", *files))
