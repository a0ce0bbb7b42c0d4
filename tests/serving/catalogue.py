"""The models that the shared server has, for the tests of the protocol."""

import ml_dtypes
import numpy as np

from tests.serving.configs import gated, tensor
from tests.support import onnx_models

# KServe's names, and ONNX's and NumPy's.
TYPES = {
    "BOOL": ("bool", np.bool_),
    **{f"INT{bits}": (f"int{bits}", f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": (f"uint{bits}", f"uint{bits}") for bits in (8, 16, 32, 64)},
    "FP16": ("float16", np.float16),
    "BF16": ("bfloat16", ml_dtypes.bfloat16),
    "FP32": ("float", np.float32),
    "FP64": ("double", np.float64),
    "BYTES": ("string", object),
}

A = np.arange(8, dtype=np.float32).reshape(2, 4)
B = np.full((2, 4), 0.5, np.float32)
OPERANDS = {"a": A, "b": B}

ADD_SUB_SIGNATURE = (
    "max_batch_size: 8\n"
    + "".join(tensor("input", name, dims="4") for name in ("a", "b"))
    + "".join(tensor("output", name, dims="4") for name in ("sum", "difference"))
)


def extremes(datatype):
    """Values that a wrong width, sign or detour through floating point would change."""
    dtype = np.dtype(TYPES[datatype][1])
    if datatype == "BYTES":
        return np.array([b"plain", b"", 'grüß "you"\n'.encode()], dtype)
    if datatype == "BOOL":
        return np.array([True, False, True])
    if "INT" in datatype:
        return np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
    limits = ml_dtypes.finfo(dtype)
    return np.array([limits.min, 0.1, limits.tiny, limits.max], dtype)


def assert_sum_and_difference(result):
    np.testing.assert_array_equal(result.as_numpy("sum"), A + B, strict=True)
    np.testing.assert_array_equal(result.as_numpy("difference"), A - B, strict=True)


def fill(repository, gate):
    for datatype, (element, _) in TYPES.items():
        repository.add(f"identity_{datatype}", onnx_models.identity(element))
    repository.add("add_sub", onnx_models.add_sub(), ADD_SUB_SIGNATURE + "dynamic_batching {}")
    repository.add("matrix", onnx_models.identity(shape="[rows, columns]"))
    repository.add("scalar", onnx_models.adds(1, shape=""))
    repository.add("nonzero", onnx_models.nonzero())
    repository.add("exclaims", onnx_models.exclaims())
    repository.add("looks_up", onnx_models.looks_up())
    repository.add("gate", gate.module, gated(instances=None))
    repository.add(
        "classifier",
        onnx_models.identity(shape="[n, 3]"),
        "max_batch_size: 4\n"
        + tensor("input", "x", dims="3")
        + tensor("output", "y", dims="3", more='label_filename: "labels.txt"'),
        {"labels.txt": "ant\nbee\ncat\n"},
    )
