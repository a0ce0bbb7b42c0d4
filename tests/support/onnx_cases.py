"""ONNX's own node tests, and how to judge an answer to one."""

import warnings

import ml_dtypes
import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

CARRIED = {
    TensorProto.DataType.Value(name)
    for name in (
        *("BOOL", "STRING", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"),
        *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
    )
}
# These would pass in process now and then by luck.
RANDOM = {"Bernoulli", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}


def collect():
    with warnings.catch_warnings():
        # Making the cases overflows and divides by zero on purpose.
        warnings.simplefilter("ignore")
        return collect_testcases()


def why_untestable(case):
    graph = case.model.graph
    types = [value.type for value in (*graph.input, *graph.output)]
    if not all(each.HasField("tensor_type") for each in types):
        return "have sequences or optionals"
    if not all(each.tensor_type.elem_type in CARRIED for each in types):
        return "have element types that KServe cannot carry"
    if any(node.op_type in RANDOM for node in graph.node):
        return "are random"
    return None


def to_array(value):
    array = numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)
    if array.dtype.kind not in "OSU":
        return array
    words = [each.encode() if isinstance(each, str) else bytes(each) for each in array.flat]
    return np.array(words, object).reshape(array.shape)


def check(case, run):
    """Raises unless `run`, from inputs by name to outputs by name, gives what the case expects."""
    graph = case.model.graph
    for given, expected in case.data_sets:
        outputs = run({v.name: to_array(a) for v, a in zip(graph.input, given, strict=True)})
        for value, wanted in zip(graph.output, map(to_array, expected), strict=True):
            got = to_array(outputs[value.name])
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), value.name
            if wanted.dtype == ml_dtypes.bfloat16:
                # Two units in its last place.
                np.testing.assert_allclose(
                    got.astype(float), wanted.astype(float), 2**-6, case.atol
                )
            elif wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, case.rtol, case.atol)
            else:
                np.testing.assert_array_equal(got, wanted)
