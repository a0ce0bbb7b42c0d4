"""Seeded random chains of operations, which IREE fuses in ways that no node test reaches."""

import os
import random

import numpy as np
import onnxruntime
import pytest
from shunter.compile import from_onnx

from tests.portable.test_onnx import parse

SEEDS = int(os.environ.get("SHUNTER_RANDOM_GRAPHS", "8"))
SIZES = (1, 3, 4, 8, 33, 64)


class Chain:
    """Each step takes `last`, and most keep its shape, whose first axis is the batch."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.shape = [self.random.choice(SIZES[:4]), *self.random.choices(SIZES, k=2)]
        self.lines, self.weights, self.last = [], {}, "x"

    def add(self, text):
        self.lines.append(f"v{len(self.lines)} = {text}")
        return f"v{len(self.lines) - 1}"

    def weight(self, array):
        self.weights[f"w{len(self.weights)}"] = array
        return f"w{len(self.weights) - 1}"

    def floats(self, *shape):
        return self.numbers.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)

    def axis(self):
        return self.random.randrange(3)

    def product(self):
        inner, self.shape[2] = self.shape[2], self.random.choice(SIZES)
        return self.add(f"MatMul({self.last}, {self.weight(self.floats(inner, self.shape[2]))})")

    def attention(self):
        turned = self.add(f"Transpose<perm = [0, 2, 1]>({self.last})")
        scores = self.add(f"Softmax({self.add(f'MatMul({self.last}, {turned})')})")
        return self.add(f"Tanh({self.add(f'MatMul({scores}, {self.last})')})")

    def convolution(self):
        inner, self.shape[1] = self.shape[1], self.random.choice(SIZES)
        kernel = self.floats(3 * inner, self.shape[1]).reshape(self.shape[1], inner, 3, 1)
        axes = self.weight(np.array([3]))
        image = self.add(f"Unsqueeze({self.last}, {axes})")
        result = self.add(f"Conv<pads = [1, 0, 1, 0]>({image}, {self.weight(kernel)})")
        return self.add(f"Squeeze({result}, {axes})")

    def reduction(self):
        kind, axes = self.random.choice(["Max", "Mean", "L2"]), self.weight(np.array([self.axis()]))
        return self.add(f"Sub({self.last}, {self.add(f'Reduce{kind}({self.last}, {axes})')})")

    def softmax(self):
        return self.add(
            f"{self.random.choice(['', 'Log'])}Softmax<axis = {self.axis()}>({self.last})"
        )

    def transposition(self):
        self.shape[1:] = self.shape[:0:-1]
        return self.add(f"Transpose<perm = [0, 2, 1]>({self.last})")

    def bias(self):
        bias = self.weight(self.floats(self.shape[2]))
        return self.add(f"Relu({self.add(f'Add({self.last}, {bias})')})")

    def widening(self):
        narrow = self.weight(self.floats(1, *self.shape[1:]).astype(np.float16))
        return self.add(f"Mul({self.last}, {self.add(f'Cast<to = 1>({narrow})')})")

    def doubling(self):
        self.shape[2] *= 2
        return self.add(f"Concat<axis = 2>({self.last}, {self.add(f'Neg({self.last})')})")

    STEPS = (
        product,
        attention,
        convolution,
        reduction,
        softmax,
        transposition,
        bias,
        widening,
        doubling,
    )


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_device_agrees_with_onnx_runtime(seed, everywhere, path):
    chain = Chain(seed)
    x = chain.numbers.standard_normal(chain.shape, np.float32)
    shape = ", ".join(map(str, ["batch" if seed % 2 else len(x), *x.shape[1:]]))
    for step in chain.random.choices(Chain.STEPS, k=6):
        chain.last = step(chain)
    body = "\n".join([*chain.lines, f"y = Identity({chain.last})"])
    model = parse(f"(float[{shape}] x) => (float[a, b, c] y) {{ {body} }}", **chain.weights)
    print(shape, body)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    everywhere(from_onnx(model, path, progress=False)).check([x], *expected, tolerance=1e-3)
