"""Small ONNX models: dimensions, a caller's bad data, and refusals."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import triton
from onnx.reference import ReferenceEvaluator
from shunter.compile import CompileError, from_onnx, manifest

from tests.support import onnx_models
from tests.support.errors import fails

RNG = np.random.default_rng(0)


def parse(graph, **weights):
    model = onnx_models.parse(graph)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def reference(model, *inputs):
    names = (value.name for value in model.graph.input)
    return ReferenceEvaluator(model).run(None, dict(zip(names, inputs, strict=True)))


LAYER = parse(
    "(float[batch, n, 24] x) => (float[batch, n, 10] y) { p = MatMul(x, w) y = Softmax(p) }",
    w=floats(24, 10),
)
RESHAPE = parse("(float[2, 6] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }")


def test_one_module_serves_every_shape_in_its_ranges(everywhere, path):
    module = everywhere(from_onnx(LAYER, path, dimensions={"batch": (1, 9)}))
    assert module.signature.outputs[0].shape == ("batch", "n", "10")
    for shape in ((1, 1), (9, 1), (2, 17), (5, 130)):
        x = floats(*shape, 24)
        module.check([x], *reference(LAYER, x))
    module.refuses([floats(10, 1, 24)], "batch", "9")


def test_every_cuda_kernel_assembles(path, monkeypatch):
    kernels, write = {}, manifest.write
    monkeypatch.setattr(manifest, "write", lambda c, *r: kernels.update(c.kernels) or write(c, *r))
    from_onnx(LAYER, path, targets=["cuda"])
    assembler = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    assert kernels
    for (code,) in (kernel["code"] for kernel in kernels.values()):
        path.with_suffix(".ptx").write_bytes(code["data"].content)
        command = [assembler, "-arch=sm_90", "-e", code["symbol"], "model.ptx", "-o", "model.cubin"]
        subprocess.run(command, cwd=path.parent, check=True)


def test_shapes_that_are_worked_out_with_tensors_follow_the_dimensions(everywhere, path):
    model = parse(
        """(float[batch, n, 6] x) => (float[rows, 3] y, int64[3] sizes) {
             sizes = Shape(x) count = ReduceProd(sizes) rows = Div(count, three)
             shape = Concat<axis = 0>(rows, three) flat = Reshape(x, shape) y = Relu(flat) }""",
        three=np.array([3]),
    )
    module = everywhere(from_onnx(model, path))
    for x in (floats(1, 1, 6), floats(4, 300, 6)):
        module.check([x], *reference(model, x))


def test_sizes_that_disagree_are_refused_at_the_call(everywhere, path):
    model = parse("(float[a, k] x, float[j, b] w) => (float[a, b] y) { y = MatMul(x, w) }")
    module = everywhere(from_onnx(model, path))
    x, w = floats(3, 5), floats(5, 2)
    module.check([x, w], x @ w)
    module.refuses([x, floats(4, 2)], "MatMul")


@pytest.mark.parametrize(
    ("operation", "good", "bad"),
    [
        ("Concat<axis = 0>(x, z)", [(2, 3), (2, 1), (1, 3)], [(2, 3), (2, 1), (1, 8)]),
        ("GatherElements<axis = 1>(x, at)", [(3, 4), (2, 1), (1, 1)], [(1, 4), (8, 1), (1, 1)]),
    ],
)
def test_no_operation_reaches_past_a_smaller_operand(operation, good, bad, everywhere, path):
    inputs = "float[a, b] x, int64[c, d] at, float[e, f] z"
    model = parse(f"({inputs}) => (float[g, h] y) {{ y = {operation} }}")
    module = everywhere(from_onnx(model, path))
    good, bad = ([floats(*x), np.ones(at, np.int64), floats(*z)] for x, at, z in (good, bad))
    module.check(good, *reference(model, *good))
    module.refuses(bad, operation.partition("<")[0])


def test_an_index_out_of_range_is_clamped(everywhere, path):
    table = floats(5, 4)
    model = parse("(int64[n] at) => (float[n, 4] y) { y = Gather(table, at) }", table=table)
    at = np.array([1, -1, 5, 2**32, 2**62, -(2**62)])
    everywhere(from_onnx(model, path)).check([at], table[[1, 4, 4, 4, 4, 0]])


def test_a_scatter_stays_in_its_output_and_leaves_its_input_alone(client, everywhere, path):
    model = parse(
        "(float[4, 3] x, int64[2, 1] at, float[2, 3] new) => (float[4, 3] y) "
        "{ y = ScatterND(x, at, new) }"
    )
    module, x, new = everywhere(from_onnx(model, path)), floats(4, 3), floats(2, 3)
    module.check([x, np.array([[1], [2**40]]), new], np.stack([x[0], new[0], x[2], x[3]]))
    expected = np.stack([x[0], new[0], x[2], new[1]])
    for device, loaded in module.models.items():
        inputs = [client.upload(device, each) for each in (x, np.array([[1], [3]]), new)]
        output = client.zeros(device, x.shape, np.float32)
        client.queue(device).call(loaded, inputs, [output]).wait()
        np.testing.assert_array_equal([inputs[0].numpy(), output.numpy()], [x, expected])


def test_no_divisor_traps(everywhere, path):
    model = parse("(int32[n] a, int32[n] b) => (int32[n] y) { y = Div(a, b) }")
    a, b = np.array([[7, -7, 5, -(2**31)], [2, 2, 0, -1]], np.int32)
    everywhere(from_onnx(model, path)).check([a, b], np.array([3, -3, 5, -(2**31)], np.int32))


def test_64_bit_types_are_not_narrowed(everywhere, path):
    model = parse(
        "(double[n] x, int64[n] i) => (double[n] y, int64[n] j) { y = Mul(x, x) j = Add(i, i) }"
    )
    x, i = np.array([1 + 2.0**-40, 1e100]), np.array([2**40 + 1, -(2**61)])
    everywhere(from_onnx(model, path)).check([x, i], x * x, i + i, tolerance=1e-15)


def test_a_float_becomes_any_byte(everywhere, path):
    model = parse("(float[256] x) => (uint8[256] y) { y = Cast<to = 2>(x) }")
    x = np.arange(256, dtype=np.float32)
    everywhere(from_onnx(model, path)).check([x], x.astype(np.uint8))


def test_a_depthwise_convolution(everywhere, path):
    model = parse(
        "(float[2, 4, 5] x, float[4, 1, 4] w) => (float[2, 4, 2] y) { y = Conv<group = 4>(x, w) }"
    )
    x, w = floats(2, 4, 5), floats(4, 1, 4)
    everywhere(from_onnx(model, path)).check([x, w], *reference(model, x, w))


def test_an_input_that_gives_a_shape_can_be_fixed(everywhere, path):
    with pytest.raises(CompileError, match=r"Reshape.*--constant.*ONNX Runtime"):
        from_onnx(RESHAPE, path)
    x = floats(2, 6)
    module = everywhere(from_onnx(RESHAPE, path, constants={"shape": np.array([4, -1])}))
    module.check([x], x.reshape(4, 3))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[4] x) => (int64[1, n] y) { y = NonZero(x) }", "NonZero"),
        ("(float[4] x) => (float[4] y) { [noise] y = RandomUniformLike(x) }", "RandomUniformLike"),
        ("(string[4] x) => (string[4] y) { y = Identity(x) }", "'x' has the type STRING"),
    ],
)
def test_what_cannot_be_compiled_is_named(graph, message, path):
    with pytest.raises(CompileError, match=f"{message}.*ONNX Runtime"):
        from_onnx(parse(graph), path)
    assert not path.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": "cpu"}, "expected a list"),
        ({"targets": ["metal"]}, "there is no target 'metal'"),
        ({"cpu": "pentium"}, "cannot compile for the CPU 'pentium'"),
        ({"dimensions": {"rows": (1, 2)}}, r"no dimension 'rows'; it has \['batch', 'n'\]"),
        ({"dimensions": {"n": (0, 2)}}, "starts at 0"),
        ({"constants": {"z": 1}}, "cannot fix 'z'"),
        ({"constants": {"x": np.ones((1, 1, 24))}}, r"is float64\[1, 1, 24\], expected float32"),
        ({"input_names": ["a", "b"]}, r"the inputs are \['x'\]"),
        ({"output_names": ["../y"]}, "not allowed"),
    ],
)
def test_a_bad_argument_is_named(options, message, path):
    with pytest.raises(CompileError, match=message):
        from_onnx(LAYER, path, **options)


def test_a_module_is_refused_on_a_device_that_it_was_not_compiled_for(client, path):
    with fails("FAILED_PRECONDITION", "cpu"):
        client.load(from_onnx(LAYER, path, targets=["cuda"]), device="cpu:0")
