"""NumPy's view of the daemon's tensors."""

import importlib
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shunter._error import Error, StatusCode


def _find_bfloat16() -> np.dtype[Any]:
    try:
        element: type = importlib.import_module("ml_dtypes").bfloat16
    except ImportError:
        return np.dtype([("bfloat16", np.uint16)])
    return np.dtype(element)


bfloat16 = _find_bfloat16()
"""The dtype of bf16 tensors: that of ml_dtypes if it is installed, or else a record of the bits."""

# Keyed by the numbers of shunter.v1.DataType.
DTYPES: dict[int, np.dtype[Any]] = {
    **dict(enumerate(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]), 1)),
    10: np.dtype(np.float16),
    11: bfloat16,
    12: np.dtype(np.float32),
    13: np.dtype(np.float64),
}
_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
BF16 = 11
STRING = 14
# DLPack's code and number of bits for each.
DLPACK_TYPES = {
    number: (
        4 if number == BF16 else {"i": 0, "u": 1, "f": 2, "b": 6}[dtype.kind],
        8 * dtype.itemsize,
    )
    for number, dtype in DTYPES.items()
}


def dtype_of(number: int) -> np.dtype[Any]:
    if number not in DTYPES:
        raise Error(
            StatusCode.UNIMPLEMENTED, f"type {number} is from a later release than this client"
        )
    return DTYPES[number]


def from_dlpack_type(code: int, bits: int) -> int:
    for number, known in DLPACK_TYPES.items():
        if known == (code, bits):
            return number
    raise TypeError(f"a tensor cannot hold DLPack's type {code} of {bits} bits")


def type_number(dtype: DTypeLike) -> int:
    number = _NUMBERS.get(np.dtype(dtype))
    if number is None:
        raise TypeError(
            f"a tensor cannot hold {np.dtype(dtype)}; it takes bool, integers of 8 to 64 bits, "
            "float16, bfloat16, float32 and float64"
        )
    return number


def dense(value: Any) -> NDArray[Any]:
    """`value` as a row-major array in this machine's byte order, copied only if it is not one."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = value.detach()
        if value.dtype == torch.bfloat16:  # NumPy has no such type for PyTorch to convert to.
            return dense(value.view(torch.int16)).view(bfloat16)
    if not hasattr(value, "__array__") and hasattr(value, "__dlpack__"):
        # NumPy takes no bfloat16 through DLPack, so such a daemon's tensor is copied.
        dtype = getattr(value, "dtype", None)
        copied = isinstance(dtype, np.dtype) and dtype == bfloat16
        value = value.numpy() if copied else np.from_dlpack(value)
    array = np.asarray(value, order="C")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def encode(value: Any) -> tuple[int, tuple[int, ...], NDArray[np.uint8]]:
    """The type, shape and bytes of an input. Strings go as UTF-8, each after its length."""
    # NumPy's own string types would drop trailing zero bytes.
    array = np.array(value, dtype=object) if isinstance(value, str | bytes) else dense(value)
    if array.dtype.kind not in "OSUT":
        return type_number(array.dtype), array.shape, raw(array)
    data = bytearray()
    for element in array.reshape(-1).tolist():
        if not isinstance(element, str | bytes):
            raise TypeError(f"a tensor of objects holds str or bytes, not {type(element).__name__}")
        encoded = element.encode() if isinstance(element, str) else element
        data += len(encoded).to_bytes(4, "little") + encoded
    return STRING, array.shape, np.frombuffer(data, np.uint8)


def decode(number: int, shape: tuple[int, ...], data: Any) -> NDArray[Any]:
    """An output. Strings come as an array of `bytes` objects."""
    if number != STRING:
        return np.ndarray(shape, dtype_of(number), data)
    array = np.empty(shape, object)
    elements, rest = array.reshape(-1), memoryview(data).cast("B")
    for index in range(array.size):
        end = 4 + int.from_bytes(rest[:4], "little")
        elements[index], rest = bytes(rest[4:end]), rest[end:]
    return array


def raw(array: NDArray[Any]) -> NDArray[np.uint8]:
    """The bytes of a dense array, not copied."""
    return array.reshape(-1).view(np.uint8)
