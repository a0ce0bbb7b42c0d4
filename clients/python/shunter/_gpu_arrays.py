"""Other libraries' arrays on a GPU, and their streams."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from shunter import _arrays, _native

# A stream's handle, and its GPU's number in this process.
Stream: TypeAlias = tuple[int, int]
# What must live until the call has been put on its stream, then the type, shape and address.
Described: TypeAlias = tuple[object, int, Sequence[int], int]

_DLPACK_CUDA = 2
_LEGACY_DEFAULT_STREAM = 1


def stream_of(stream: Any) -> Stream:
    """Takes a stream of PyTorch or CuPy, or a pair of a raw handle and a GPU's number."""
    if isinstance(stream, tuple):
        return stream
    if hasattr(stream, "cuda_stream"):
        return stream.cuda_stream, stream.device_index
    if hasattr(stream, "ptr"):
        # CuPy's default streams belong to whichever GPU is current.
        current = sys.modules["cupy"].cuda.runtime.getDevice
        return stream.ptr, stream.device_id if stream.device_id >= 0 else current()
    raise TypeError(f"expected a PyTorch or CuPy stream, or (handle, gpu), not {type(stream)}")


class Library(Protocol):
    """A library that has a current stream, and so can be called without waiting."""

    def stream(self, gpu: int) -> int: ...
    def describe(self, array: Any) -> Described: ...
    def empty(self, gpu: int, dtype: int, shape: Sequence[int]) -> tuple[Any, int]: ...


class _Torch:
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        names = {number: dtype.name for number, dtype in _arrays.DTYPES.items()}
        names[_arrays.BF16] = "bfloat16"
        self._dtypes = {number: getattr(self._torch, name) for number, name in names.items()}
        self._numbers = {dtype: number for number, dtype in self._dtypes.items()}

    def stream(self, gpu: int) -> int:
        return int(self._torch.cuda.current_stream(gpu).cuda_stream)

    def describe(self, array: Any) -> Described:
        if array.dtype not in self._numbers:
            raise TypeError(f"a tensor cannot hold {array.dtype}")
        array = array.resolve_neg().contiguous()
        return array, self._numbers[array.dtype], array.shape, array.data_ptr()

    def empty(self, gpu: int, dtype: int, shape: Sequence[int]) -> tuple[Any, int]:
        array = self._torch.empty(shape, dtype=self._dtypes[dtype], device=gpu)
        return array, array.data_ptr()


class _CuPy:
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def stream(self, gpu: int) -> int:
        return int(self._cupy.cuda.get_current_stream(gpu).ptr)

    def describe(self, array: Any) -> Described:
        if not array.flags.c_contiguous:
            with array.device:
                array = array.copy(order="C")
        return array, _arrays.type_number(array.dtype), array.shape, array.data.ptr

    def empty(self, gpu: int, dtype: int, shape: Sequence[int]) -> tuple[Any, int]:
        with self._cupy.cuda.Device(gpu):
            array = self._cupy.empty(shape, _arrays.DTYPES[dtype])
        return array, array.data.ptr


_LIBRARIES: dict[type, Library | None] = {}


def library_of(array: object) -> Library | None:
    kind = type(array)
    if kind not in _LIBRARIES:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        is_torch = torch is not None and isinstance(array, torch.Tensor)
        is_cupy = cupy is not None and isinstance(array, cupy.ndarray)
        _LIBRARIES[kind] = _Torch() if is_torch else _CuPy() if is_cupy else None
    return _LIBRARIES[kind]


def gpu_of(value: Any) -> int | None:
    """The number of the GPU that holds `value`; None if it is on the host."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return None
    if hasattr(value, "is_cuda"):  # Several times quicker.
        return value.get_device() if value.is_cuda else None
    kind, number = value.__dlpack_device__()
    return int(number) if kind == _DLPACK_CUDA else None


def describe(array: Any, stream: int) -> Described:
    """Through DLPack, by which the producer makes `stream` wait until the array is ready."""
    capsule = array.__dlpack__(stream=stream or _LEGACY_DEFAULT_STREAM)
    address, code, bits, shape, strides = _native.describe_dlpack(capsule)
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(strides))]
    if 0 not in shape and any(
        n > 1 and a != b for n, a, b in zip(shape, strides, dense, strict=False)
    ):
        raise ValueError(f"the array has the strides {strides}; it must be dense and row-major")
    return capsule, _arrays.from_dlpack_type(code, bits), shape, address
