"""The corners of the backend's own gemm."""

import math

import numpy as np
import pytest
import shunter

from tests.conformance.test_gemm import ACTIVATIONS, narrow, widen
from tests.support import vulkan
from tests.support.errors import fails
from tests.support.modules import DTYPES, pack

DEVICE = "vulkan:0"


def view(role, type_name, shape, strides=(), offset=0):
    listed = [str([str(each) for each in values]) for values in (shape, strides)]
    return (
        f'{role} {{ buffer: "{role}" offset: "{offset * DTYPES[type_name].itemsize}" '
        f"type: {type_name} shape: {listed[0]} strides: {listed[1]} }}"
    )


def load(client, directory, type_name, sizes, *fields, device=DEVICE, unit=1):
    """One gemm over flat tensors of the given sizes, after `out` is zeroed."""
    width = unit * DTYPES[type_name].itemsize
    parameters = " ".join(
        f'{"outputs" if role == "out" else "inputs"} {{ name: "{role}" type: {type_name} '
        f'shape: "{size}" alignment: {width} }}'
        for role, size in sizes.items()
    )
    manifest = f"""name: "gemm" entry_points {{ name: "forward" {parameters}
      programs {{ targets: "vulkan" commands {{ fill {{ to {{ buffer: "out" }} }} }}
        commands {{ gemm {{ {" ".join(fields)} }} }} }} }}"""
    return client.load(pack(directory, manifest), device=device)


def outer(client, directory, type_name, a, b, *fields):
    """Each of `a` times the one number `b`."""
    count = len(a)
    shapes = {"a": [count, 1], "b": [1, 1], "out": [count, 1]}
    views = [view(role, type_name, shape) for role, shape in shapes.items()]
    model = load(client, directory, type_name, {"a": count, "b": 1, "out": count}, *views, *fields)
    return model(a, narrow(np.array([b]), type_name))


def check_layouts(client, directory, type_name, layouts, unit):
    """Each role has a shape, strides and an offset. Its tensor starts `unit` elements into its
    buffer, and is aligned to no more. What lies between an input's elements is NaN."""
    count, dtype = 100_000, DTYPES[type_name]
    views = [view(role, type_name, *layout) for role, layout in layouts.items()]
    model = load(client, directory, type_name, dict.fromkeys(layouts, count), *views, unit=unit)
    flat = {role: np.full(count, 0.0 if role == "out" else np.nan) for role in layouts}
    seen, random = {}, np.random.default_rng(0)
    for role, (shape, strides, at) in layouts.items():
        seen[role] = np.lib.stride_tricks.as_strided(
            flat[role][at:], shape, np.multiply(strides, 8)
        )
        # Small whole numbers, so that every type is exact.
        seen[role][...] = random.integers(-3, 4, shape)
    seen["out"][...] = seen["a"] @ seen["b"] + seen["bias"] + seen["addend"]

    tensors = {}
    for role in layouts:
        buffer = client.buffer(DEVICE, (count + unit) * dtype.itemsize)
        tensors[role] = buffer.view(dtype, [count], unit * dtype.itemsize)
        tensors[role].write((flat[role] * (role != "out")).astype(dtype))
    out = tensors.pop("out")
    client.queue(DEVICE).call(model, tensors, [out]).wait()
    np.testing.assert_array_equal(out.numpy(), flat["out"])


@pytest.mark.parametrize("type_name", ["F16", "F32", "F64"])
def test_padded_operands_at_any_element_across_several_tiles(client, tmp_path, type_name):
    m, n, k = 130, 67, 35
    layouts = {
        "a": ([2, m, k], [5000, 1, m + 1], 1),
        "b": ([2, k, n], [2500, n + 2, 1], 3),
        "bias": ([n], [1], 5),
        "addend": ([2, m, n], [0, n + 3, 1], 7),
        "out": ([2, m, n], [9501, n + 4, 1], 9),
    }
    check_layouts(client, tmp_path, type_name, layouts, unit=1)


@pytest.mark.parametrize(
    ("a_by_terms", "b_by_terms", "m", "k"),
    [
        (True, True, 131, 72),
        (True, False, 1, 8),
        (True, False, 257, 64),
        (False, True, 136, 104),
        (False, False, 264, 37),
        (False, False, 8, 5),
    ],
)
def test_f16_in_units_of_eight(client, tmp_path, a_by_terms, b_by_terms, m, k):
    """These go to cooperative matrices, on a device that has them."""
    n = 152
    layouts = {
        "a": ([2, m, k], [30_000, k + 8, 1] if a_by_terms else [30_000, 1, m + 16], 8),
        "b": ([2, k, n], [20_000, 1, k + 16] if b_by_terms else [20_000, n + 8, 1], 16),
        "bias": ([n], [1], 24),
        "addend": ([2, m, n], [0, n + 24, 1], 32),
        "out": ([2, m, n], [45_000, n + 8, 1], 40),
    }
    check_layouts(client, tmp_path, "F16", layouts, unit=8)


def test_every_f16_is_read_exactly_and_rounded_to_nearest_even(client, tmp_path):
    a = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(over="ignore", invalid="ignore"):
        expected = (a.astype(np.float32) * 1.5).astype(np.float16)
    np.testing.assert_array_equal(outer(client, tmp_path, "F16", a, 1.5), expected)


@pytest.mark.parametrize(("step", "n"), [(1, 8), (29, 136)])
def test_f16_in_units_of_eight_is_rounded_to_nearest_even(client, tmp_path, step, n):
    """The second has two columns of tiles, in one whole band of rows and a short one."""
    a = np.arange(0, 1 << 16, step, dtype=np.uint16).view(np.float16)
    a, b = a[: len(a) // 8 * 8], np.resize(np.float16([1.5, -3, 0.3, 7]), n)
    shapes = {"a": [len(a), 1], "b": [1, n], "out": [len(a), n]}
    views = [view(role, "F16", shape) for role, shape in shapes.items()]
    sizes = {role: math.prod(shape) for role, shape in shapes.items()}
    with np.errstate(over="ignore", invalid="ignore"):
        expected = np.outer(a.astype(np.float32), b).astype(np.float16)
    out = load(client, tmp_path, "F16", sizes, *views, unit=8)(a, b)
    np.testing.assert_array_equal(out.reshape(expected.shape), expected)


def test_bf16_is_rounded_to_nearest_even(client, tmp_path):
    # The whole numbers from 128 to 255 fill bf16's significand, so thrice them does not fit.
    a = np.arange(128, 256.0)
    step = np.where(3 * a < 512, 2, 4)
    out = outer(client, tmp_path, "BF16", narrow(a, "BF16"), 3)
    np.testing.assert_array_equal(widen(out), np.round(3 * a / step) * step)


@pytest.mark.parametrize(("type_name", "tolerance"), [("F32", 1e-6), ("F64", 1e-14)])
@pytest.mark.parametrize("activation", ["RELU", "GELU", "GELU_TANH"])
def test_activations_over_their_whole_range(client, tmp_path, activation, type_name, tolerance):
    a = np.concatenate([np.linspace(-12, 12, 481), [-1e30, -100, 100, 1e30, math.inf, math.nan]])
    a = a.astype(DTYPES[type_name])
    out = outer(client, tmp_path, type_name, a, 1, f"activation: {activation}")
    np.testing.assert_allclose(out, ACTIVATIONS[activation](widen(a)), tolerance, tolerance)


def test_a_sum_is_never_cut_short_by_lavapipes_limit_on_loops(client, lavapipe, tmp_path):
    def dot(k):
        views = view("a", "F32", [1, k], [1, 0]), view("b", "F32", [k, 1], [0, 1])
        sizes = {"a": 1, "b": 1, "out": 1}
        out = view("out", "F32", [1, 1])
        model = load(client, tmp_path, "F32", sizes, *views, out, device=lavapipe)
        return model(np.float32([1]), np.float32([1]))

    assert dot(1 << 19) == 1 << 19
    with fails("FAILED_PRECONDITION", "k is 524289", "is 524288"):
        dot((1 << 19) + 1)


def test_a_validation_error_fails_the_run(lavapipe, tmp_path):
    """`out` is bound from the aligned place before it, so the layer sees the fill as a race."""
    vulkan.check_coverage()
    fields = [view(role, "F32", [1, 1], offset=role == "out") for role in ("a", "b", "out")]
    fields.append('} } commands { fill { to { buffer: "out" size: "4" }')
    with (
        pytest.raises(RuntimeError, match=r"Vulkan validation error.*SYNC-HAZARD"),
        vulkan.start(tmp_path / "daemon") as daemon,
        shunter.connect(daemon.address) as client,
    ):
        model = load(client, tmp_path, "F32", {"a": 1, "b": 1, "out": 2}, *fields, device=lavapipe)
        model(np.float32([2]), np.float32([3]))
