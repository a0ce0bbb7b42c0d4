"""What `./dev bench sharing` runs with no GPU: a small perceptron, and ONNX Runtime in process."""

import numpy as np
import onnx
import onnxruntime

from tests.bench.sharing_fleet import Member
from tests.support import onnx_models

WIDTH = 2048


def make(path, clients):
    """Saves the model. Returns each client's input, and what NumPy makes of it."""
    generator = np.random.default_rng(0)
    a, b = (generator.normal(size=(2, WIDTH, WIDTH)) / WIDTH**0.5).astype(np.float32)
    model = onnx_models.parse(f"""
        (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y)
        {{ h = MatMul(x, a)  r = Relu(h)  y = MatMul(r, b) }}""")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (a, b), "ab"))
    onnx.save(model, path)
    inputs = generator.normal(size=(clients, 1, WIDTH)).astype(np.float32)
    return [(x, np.maximum(x @ a, 0) @ b) for x in inputs]


class Baseline(Member):
    def __init__(self, path, given, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(path, options)
        self._inputs, self._output = {"x": given}, None

    def begin(self):
        (self._output,) = self._session.run(None, self._inputs)
        return lambda: None

    def take_result(self):
        result, self._output = self._output, None
        return result
