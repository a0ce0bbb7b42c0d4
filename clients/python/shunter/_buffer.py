"""Memory on a device."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from shunter import _arrays, _native

_HOST = (1, 0)


class ExportedMemory(NamedTuple):
    """`size` bytes to map from `fd`: a memfd, or if there is a `gpu_uuid`, a GPU's allocation.

    That is Vulkan's opaque fd if there is a `vulkan_driver_uuid`, and otherwise CUDA's.
    """

    fd: int
    size: int
    gpu_uuid: str
    vulkan_driver_uuid: str
    vulkan_memory_type: int


class Buffer:
    """`size` bytes on `device`, from `Daemon.buffer` or `Queue.allocate`.

    It is released when nothing refers to it. Reads and writes wait for the last `allocate` of it,
    but are not ordered with other submissions: wait for those first.
    """

    def __init__(self, handle: _native.Buffer, *, may_be_pooled: bool = False) -> None:
        self._handle = handle
        self._may_be_pooled = may_be_pooled
        self.device, self.size = _native.describe_buffer(handle)

    def write(self, data: ArrayLike | bytes | bytearray, offset: int = 0) -> None:
        """Copies bytes, or an array's elements in row-major order, into the buffer."""
        array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else _arrays.dense(data)
        _arrays.type_number(array.dtype)  # Refuses text and objects.
        _native.write(self._handle, _arrays.raw(array), offset)

    def read(self, offset: int = 0, size: int | None = None) -> NDArray[np.uint8]:
        """Copies out `size` bytes, or all from `offset` on."""
        data = np.empty(self._rest(offset, size), np.uint8)
        _native.read(self._handle, data, offset)
        return data

    def view(self, dtype: DTypeLike, shape: Sequence[int], offset: int = 0) -> Tensor:
        """The tensor that starts at byte `offset`. Its range is checked when it is used."""
        return Tensor(self, dtype, shape, offset)

    def trust(self) -> None:
        """Takes its contents as they are, though work could write it when a worker died.

        Until then, or until all of it is overwritten, reading such a buffer fails with DATA_LOSS.
        """
        _native.trust(self._handle)

    def grant(self) -> str:
        """A token for one call of `Daemon.accept_buffer`, good until this is released."""
        return _native.grant_buffer(self._handle)

    def export(self) -> ExportedMemory:
        """An fd for its memory, which the caller must close."""
        return ExportedMemory(*_native.export(self._handle))

    def release(self) -> None:
        """Releases it now. Work already submitted keeps it until that work ends."""
        _native.release_buffer(self._handle)

    def _rest(self, offset: int, size: int | None) -> int:
        return max(self.size - offset, 0) if size is None else size

    def __repr__(self) -> str:
        return f"<shunter.Buffer of {self.size} bytes on {self.device}>"


class Tensor:
    """A row-major tensor in a buffer, from `Daemon.upload`, `Daemon.zeros` or `Buffer.view`.

    On the daemon's machine, any library's `from_dlpack` gives a view of it with no copy, unless
    its buffer is pooled.
    """

    def __init__(self, buffer: Buffer, dtype: DTypeLike, shape: Sequence[int], offset: int) -> None:
        self.buffer = buffer
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.shape = tuple(map(operator.index, shape))
        self.offset = offset
        self._type = _arrays.type_number(dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> NDArray[Any]:
        """Copies the tensor from its device."""
        return self.buffer.read(self.offset, self.nbytes).view(self.dtype).reshape(self.shape)

    def write(self, value: ArrayLike) -> None:
        """Copies an array of the same type and shape to the device."""
        array = _arrays.dense(value)
        if (array.dtype, array.shape) != (self.dtype, self.shape):
            raise ValueError(f"cannot write {array.dtype}{list(array.shape)} to {self!r}")
        self.buffer.write(array, self.offset)

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = _native.map(self.buffer._handle)[1]
        return _HOST if gpu < 0 else (2, gpu)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """`stream` is not made to wait for submissions: see `Timeline.wait_on`."""
        device = self.__dlpack_device__()
        wanted = device if dl_device is None else tuple(dl_device)
        if wanted == _HOST and (copy or (copy is None and device != _HOST)):
            return self.numpy().__dlpack__(max_version=max_version)
        if copy or wanted != device:
            raise BufferError("a tensor is shared in place, or copied to the host")
        if min(self.shape, default=0) < 0 or not 0 <= self.offset <= self.buffer.size - self.nbytes:
            raise BufferError(f"{self!r} at offset {self.offset} is not within {self.buffer!r}")
        versioned = max_version is not None and max_version[0] >= 1
        dtype = _arrays.DLPACK_TYPES[self._type]
        return _native.to_dlpack(self.buffer._handle, self.offset, dtype, self.shape, versioned)

    def __repr__(self) -> str:
        return f"<shunter.Tensor {self.dtype}{list(self.shape)} on {self.buffer.device}>"
