"""JAX functions, their Pallas kernels, and the StableHLO that JAX writes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from shunter.compile import CompileError, from_jax, from_stablehlo

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


WEIGHT, BIAS = floats(8, 5), floats(5)


def layer(x):
    scores = jax.nn.softmax(jax.nn.gelu(x @ WEIGHT + BIAS))
    return {"best": scores.argmax(1), "scores": scores}


def test_a_function_with_weights_and_a_batch(everywhere, path):
    module = everywhere(from_jax(layer, floats(2, 8), path, dimensions={"batch": (1, 64)}))
    assert [each.name for each in module.signature.inputs] == ["x"]
    assert [each.name for each in module.signature.outputs] == ["best", "scores"]
    for x in (floats(1, 8), floats(37, 8)):
        module.check([x], *layer(x).values())


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x.reshape(-1, 2).mean(0), id="reshape"),
        pytest.param(lambda x: jnp.concatenate([x[1:], x[:1] * 2]), id="slices"),
        pytest.param(lambda x: x * jnp.arange(x.shape[0])[:, None], id="iota"),
        pytest.param(lambda x: jax.lax.fori_loop(0, 3, lambda i, y: y * 2 + i, x), id="loop"),
    ],
)
def test_operations_on_an_axis_that_varies(function, everywhere, path):
    module = everywhere(from_jax(function, floats(3, 4), path, dimensions={"n": (2, 500)}))
    for x in (floats(2, 4), floats(131, 4)):
        module.check([x], jax.jit(function)(x))


def test_64_bit_inputs_keep_their_width(everywhere, path):
    x = np.array([1 + 2.0**-40, 1e100])
    everywhere(from_jax(lambda x: x * x + 1, x, path)).check([x], x * x + 1, tolerance=1e-15)


def test_a_position_that_comes_from_data_is_never_trusted(everywhere, path):
    table = floats(6, 3)
    module = everywhere(from_jax(lambda at: jnp.asarray(table)[at], np.zeros(3, np.int32), path))
    module.check([np.array([2, -1, 2**31 - 1], np.int32)], table[[2, 5, 5]])


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: jnp.nonzero(x, size=2)[0], np.int32([0, 1, 0, 1, 0, 1])),
        (lambda x: jax.ops.segment_sum(BIAS[:4], x, 3), np.int32([0, 1, -1, 5])),
        (lambda x: jnp.asarray(WEIGHT).at[x, x].set(9.0), np.int32([1, 6, 9])),
        (lambda x: jnp.take(jnp.arange(256.0), x, mode="clip"), np.uint8([3, 200])),
    ],
)
def test_indices_mean_what_they_do_in_jax(function, x, everywhere, path):
    everywhere(from_jax(function, x, path)).check([x], function(x))


def test_a_slice_must_be_within_an_axis_that_varies(everywhere, path):
    code = b"""func.func @main(%x: tensor<?x2xf32>) -> tensor<8x1xf32> {
      %y = stablehlo.slice %x [0:8, 0:1] : (tensor<?x2xf32>) -> tensor<8x1xf32>
      return %y : tensor<8x1xf32> }"""
    module, x = everywhere(from_stablehlo(code, path)), floats(9, 2)
    module.check([x], x[:8, :1])
    module.refuses([x[:7]], "not within the tensor")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"axes": {"x": 0}}, "expected a list"), ({"dimensions": {"max": (1, 4)}}, "max")],
)
def test_a_bad_argument_is_named(options, message, path):
    with pytest.raises(CompileError, match=message):
        from_jax(layer, floats(2, 8), path, **options)


def test_a_pallas_kernel_over_a_grid(everywhere, path):
    def kernel(a, b, out):
        out[...] = jnp.maximum(a[...] @ b[...], 0) + pallas.program_id(0)

    product = pallas.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((32, 16), np.float32),
        grid=(2, 2),
        in_specs=[
            pallas.BlockSpec((16, 8), lambda i, j: (i, 0)),
            pallas.BlockSpec((8, 8), lambda i, j: (0, j)),
        ],
        out_specs=pallas.BlockSpec((16, 8), lambda i, j: (i, j)),
    )
    a, b = floats(32, 8), floats(8, 16)
    expected = np.maximum(a @ b, 0) + np.repeat(np.float32([0, 1]), 16)[:, None]
    everywhere(from_jax(product, (a, b), path)).check([a, b], expected)


def test_an_exported_function_and_its_stablehlo(everywhere, path):
    shape = jax.export.symbolic_shape("batch, 8")
    exported = jax.export.export(jax.jit(layer), platforms=["cpu"])(
        jax.ShapeDtypeStruct(shape, np.float32)
    )
    x, ranges = floats(3, 8), {"batch": (1, 4)}
    everywhere(from_jax(exported, None, path, dimensions=ranges)).check([x], *layer(x).values())
    from_stablehlo(exported.mlir_module().encode(), path, dimensions=ranges)
    everywhere(path).check([x], *layer(x).values())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jax.lax.while_loop(lambda y: y.sum() < 9, jnp.exp, x), "a tensor's values"),
        (lambda x: jnp.linalg.eigh(x)[0], "unsupported operation .*ONNX Runtime"),
        (lambda x: x if x.sum() else -x, "jax.export failed"),
        (lambda x: x.astype(jnp.complex64), "complex"),
        (lambda x: None, "returns no tensor"),
        ("text", "cannot be called"),
    ],
)
def test_what_cannot_be_compiled_is_refused(function, message, path):
    with pytest.raises(CompileError, match=message):
        from_jax(function, floats(3, 3), path)
    assert not path.exists()
