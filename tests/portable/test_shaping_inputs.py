"""ONNX inputs whose values give sizes, axes or positions."""

import contextlib
import itertools

import numpy as np
import onnxruntime
import pytest
import shunter
from shunter.compile import CompileError, from_onnx

from tests.support import onnx_models

# The shapes of x, v and y, and the graph between them.
CASES = {
    "Reshape": ("2, 3, 1", 2, "2, 3", "y = Reshape(x, v)"),
    "Expand": ("3, 1", 2, "3, 2", "y = Expand(x, v)"),
    "Unsqueeze": ("1, 3", 2, "1, 1, 3, 1", "y = Unsqueeze(x, v)"),
    "ReduceSum": ("3, 2, 2", 1, "3, 1, 2", "y = ReduceSum(x, v)"),
    "Pad": ("2", 2, "4", "y = Pad(x, v)"),
    "Pad, indirectly": ("2", 2, "4", "w = Abs(v) y = Pad(x, w)"),
    "Tile": ("1, 2", 2, "3, 4", "y = Tile(x, v)"),
    "Slice": ("4", 2, "2", "a, b = Split<num_outputs = 2>(v) y = Slice(x, a, b)"),
    # Only the output's declaration says what shape the sum has.
    "indirectly": ("1", 1, "3", "z = ConstantOfShape(v) y = Add(x, z)"),
}


def graph(before, count, after, nodes):
    return onnx_models.parse(
        f"(float[{before}] x, int64[{count}] v) => (float[{after}] y) {{ {nodes} }}"
    )


@pytest.mark.parametrize("name", CASES)
def test_values_give_the_right_answer_or_an_error(client, everywhere, path, name):
    """An answer is due whenever ONNX Runtime gives one of the shape that the model declares."""
    before, count, after, nodes = CASES[name]
    module = everywhere(from_onnx(graph(*CASES[name]), path, progress=False))
    free = graph(before, count, ", ".join("?" * len(after.split(","))), nodes)
    options = onnxruntime.RunOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(free.SerializeToString())
    x = np.random.default_rng(0).normal(size=session.get_inputs()[0].shape).astype(np.float32)
    answered, workers = 0, [device.worker_pid for device in client.devices()]
    for values in map(np.array, itertools.product(range(-2, 4), repeat=count)):
        if name == "Pad" and (values < 0).any():
            module.refuses([x, values], "given the values of its inputs")
            continue
        try:
            (expected,) = session.run(None, {"x": x, "v": values}, options)
        except Exception:  # Its errors have no common base.
            continue
        if ", ".join(map(str, expected.shape)) == after:
            module.check([x, values], expected)
            answered += 1
        else:
            module.refuses([x, values], "given the values of its inputs")
    assert answered
    for wild in ([10**9, 2 - 10**9], [-(10**9), 2 + 10**9], [2**63 - 1] * 2):
        for model in module.models.values():
            with contextlib.suppress(shunter.Error):
                model(x, np.array(wild[:count]))
    assert [device.worker_pid for device in client.devices()] == workers


def test_an_axis_that_the_shapes_leave_open_is_not_guessed(path):
    with pytest.raises(CompileError, match=r"ReduceSum.*ONNX Runtime"):
        from_onnx(graph("3, 3", 1, "3", "y = ReduceSum<keepdims = 0>(x, v)"), path)
