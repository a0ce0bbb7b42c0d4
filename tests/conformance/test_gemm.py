"""gemm against float64."""

import math

import numpy as np
import pytest

from tests.conformance.manifests import FLOATS, GEMMS
from tests.support.modules import DTYPES

# A few units in the last place of each type, relative to the largest result.
TOLERANCES = {"F16": 3e-3, "BF16": 2.5e-2, "F32": 1e-5, "F64": 1e-12}

ACTIVATIONS = {
    "IDENTITY": lambda x: x,
    "RELU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2,
    "GELU_TANH": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}

# As g, m, n, k: aligned, odd, one row, nothing to sum, and nothing to write.
SIZES = [(2, 64, 48, 32), (3, 5, 7, 3), (1, 1, 9, 130), (2, 4, 3, 0), (2, 0, 3, 4)]


def narrow(array, type_name):
    if type_name != "BF16":
        return array.astype(DTYPES[type_name])
    return (array.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).view(DTYPES["BF16"])


def widen(array):
    if array.dtype == DTYPES["BF16"]:
        array = (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float64)


@pytest.mark.parametrize("type_name", FLOATS)
@pytest.mark.parametrize("name", GEMMS)
def test_gemm_matches_float64(call, gemm, name, type_name):
    variant = GEMMS[name]
    random = np.random.default_rng(2)
    for sizes in SIZES:
        extent = dict(zip("gmnk", sizes, strict=True))
        inputs = {
            role: narrow(random.normal(size=[extent[axis] for axis in axes]), type_name)
            for role, axes in variant.inputs.items()
        }
        exact = {role: widen(array) for role, array in inputs.items()}
        product = np.einsum(f"{variant.a},{variant.b}->{variant.out}", exact["a"], exact["b"])
        expected = variant.alpha * product + exact.get("bias", 0) + exact.get("addend", 0)
        tolerance = TOLERANCES[type_name] * np.abs(expected).max(initial=1)
        expected = ACTIVATIONS[variant.activation](expected)

        model = gemm.using(entry=f"{name}_{type_name}")
        out = call(model, inputs, {"out": narrow(expected, type_name)})["out"]
        assert out.dtype == DTYPES[type_name]
        np.testing.assert_allclose(
            widen(out), expected, rtol=0, atol=tolerance, err_msg=f"at {extent}", strict=True
        )
