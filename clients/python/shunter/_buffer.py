"""Memory on a device."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from shunter import _arrays, _native


class Buffer:
    """`size` bytes on `device`, from `Daemon.buffer`. It is released when nothing refers to it.

    Reads and writes are not ordered with submissions: wait for those first.
    """

    def __init__(self, handle: _native.Buffer, device: str, size: int) -> None:
        self._handle = handle
        self.device = device
        self.size = size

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

    def release(self) -> None:
        """Releases it now. Work already submitted keeps it until that work ends."""
        _native.release_buffer(self._handle)

    def _rest(self, offset: int, size: int | None) -> int:
        return max(self.size - offset, 0) if size is None else size

    def __repr__(self) -> str:
        return f"<shunter.Buffer of {self.size} bytes on {self.device}>"


class Tensor:
    """A row-major tensor in a buffer, from `Daemon.upload`, `Daemon.zeros` or `Buffer.view`."""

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

    def __repr__(self) -> str:
        return f"<shunter.Tensor {self.dtype}{list(self.shape)} on {self.buffer.device}>"
