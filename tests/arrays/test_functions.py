"""Users' own NumPy functions in `map_blocks`: each gives what NumPy gives, as a kernel or not."""

import cubed
import numpy as np
import pytest
from shunter.cubed import ComputeError, scalars

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UFUNCS = [each for name, each in vars(np).items() if isinstance(each, np.ufunc)]
UFUNCS = sorted(set(UFUNCS), key=lambda each: each.__name__)
DTYPES = [np.dtype(code) for code in ("f4", "f8", "i1", "u2", "i4", "i8", "u8", "?")]
NOT_ON_VULKAN = set(scalars.LIBRARY) - {"absolute", "fabs", "ceil", "floor", "trunc", "rint"}
NOT_ON_VULKAN -= {"exp", "log", "sqrt"}


def awkward(dtype):
    if dtype.kind == "f":
        numbers = [0, -0.0, 1, -1, 0.5, 1.5, -2.5, 1e-20, 0.999, 7.25, 80, -80, 700, 1e9, -3e30]
        numbers += [2**33 + 1.5, -0.3, 1e-300]
        return np.array([*numbers, np.inf, -np.inf, np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 100, limits.max // 2, limits.max, limits.min + 1, limits.min], dtype)


def mapped(arrays, function, *data):
    """As a Cubed array, and as NumPy has it."""
    expected = np.asarray(function(*data))
    blocks = [arrays.store(each, each.shape) for each in data]
    flat = cubed.map_blocks(
        lambda *x: np.reshape(function(*x), (1,) * (data[0].ndim - 1) + (-1,)),
        *blocks,
        dtype=expected.dtype,
        chunks=(1,) * (data[0].ndim - 1) + (expected.size,),
    )
    return flat, expected.reshape(flat.shape)


def every_ufunc(dtype, device):
    """A function that joins all their results, and its two arguments."""
    x, y = (each.reshape(1, -1) for each in np.meshgrid(awkward(dtype), awkward(dtype)))
    chosen = [
        ufunc
        for ufunc in UFUNCS
        if scalars.exists(ufunc.__name__, dtype)
        if not (device.startswith("vulkan") and ufunc.__name__ in NOT_ON_VULKAN)
    ]

    def everything(x, y):
        results = [ufunc(*(x, y)[: ufunc.nin]) for ufunc in chosen]
        results += [
            np.logical_xor(x, y),
            x.astype(np.float32) > 1,
            np.isnan(x - x) if dtype.kind == "f" else x,
        ]
        if dtype.kind != "f":
            results += [x.astype(np.int64) < 1, x.astype(np.int16), x.astype(np.int64) == 2]
        return np.concatenate([each.astype(dtype) for each in results])

    return everything, x, y


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_ufunc_on_awkward_values(arrays, dtype):
    arrays.check(*mapped(arrays, *every_ufunc(dtype, arrays.device)))


FUNCTIONS = {
    "views": lambda x: x[::-1, None, 1:6:2].T[..., 2] - x.swapaxes(0, 1)[-1, 3],
    "regrouping": lambda x: (x.T * 2).reshape(2, -1)[1].reshape(3, 7).max(1),
    "joining": lambda x: np.concatenate([x[:, :2] * 2, np.ones((6, 1), np.int8), x[:, :0], x], 1),
    "statistics": lambda x: x.std(0, ddof=1) + np.nanmax(x) * x.clip(-0.5, 0.5).prod(0),
    "truth": lambda x: (x > 0).any(1) ^ np.all(x < 1, axis=1),
    "weak scalars": lambda x: (x.astype(np.float32) * 0.1 + 2) ** 2 * np.float64(0.1),
    "vectors": lambda x: x[0] @ x.T @ x,
    "a long chain": lambda x: sum((x * n for n in range(120)), x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_becomes_kernels(arrays, name):
    x = np.random.default_rng(0).normal(size=(6, 7))
    arrays.check(*mapped(arrays, FUNCTIONS[name], x))


def test_functions_that_vulkan_lacks_go_to_another_device(arrays):
    x = np.linspace(-1e6, 1e6, 9)
    result, expected = mapped(arrays, np.sin, x)
    np.testing.assert_allclose(arrays.compute(result), expected, 1e-14, strict=True)
    (route,) = arrays.summary.tasks
    assert route.calls == ("kernel",)
    assert ("Vulkan has no accurate sin" in route.why) == arrays.device.startswith("vulkan")


def catches(x):
    try:
        return np.sort(x)
    except Exception:
        return x


def catching_all(function):
    def careless(x):
        try:
            return function(x)
        except BaseException:
            return x

    return careless


def assigns(x):
    x = x.copy()
    x[0] = 5
    return x


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (np.sort, "no kernel for numpy.sort"),
        (catches, "no kernel for numpy.sort"),
        (catching_all(np.sort), "no kernel for numpy.sort"),
        (catching_all(lambda x: x[[2, 0, 1]]), "indexes a block with an array"),
        (catching_all(lambda x: x * 1j), "with a complex"),
        (catching_all(lambda x: x - x.max(initial=9)), "initial"),
        (catching_all(lambda x: x - round(x.max())), "needs a block's values"),
        (assigns, "assigns to part of a block"),
        (lambda x: x if x[0] > 1 else -x, "needs a block's values"),
        (lambda x: x[[2, 0, 1]], "indexes a block with an array"),
        (lambda x: x * 1j, "with a complex"),
        (lambda x: x.astype(np.float16), "float16"),
        (lambda x: x.sum(where=x > 1, keepdims=True), "where"),
        (lambda x: np.asarray(np.ma.masked_less([0, 1, 2], 1) + x), "values"),
    ],
)
def test_what_cannot_be_traced_runs_in_python_and_says_why(on_cpu, function, why):
    result, expected = mapped(on_cpu, function, np.array([3.0, 1, 2]))
    np.testing.assert_array_equal(on_cpu.compute(result), expected, strict=True)
    assert on_cpu.places() == {"python"}
    assert why in str(on_cpu.summary)


def test_a_function_that_asks_for_types_takes_numpys_branch(on_cpu):
    def centred(x):
        if not isinstance(x, np.ndarray) or np.isscalar(x):
            return x
        mean = x.mean()
        return x - mean if np.isscalar(mean) and isinstance(mean, float) else x

    on_cpu.check(*mapped(on_cpu, centred, np.array([3.0, 1, 2])))


def test_values_that_a_function_closes_over_are_never_stale_and_need_no_compiling(on_cpu):
    x, offsets = np.arange(12.0), np.zeros(3)
    stored = on_cpu.store(x, (3,))

    def shift(block, block_id=None):
        return block * factor + offsets + block_id[0]

    for factor in (2.0, 7.0, 1.0):
        offsets += factor
        expected = x * factor + np.tile(offsets, 4) + np.repeat(np.arange(4), 3)
        on_cpu.check(cubed.map_blocks(shift, stored, dtype=float), expected)
        assert on_cpu.summary.compiled_kernels == (factor == 2)


def test_a_task_unlike_those_planned_is_still_right(on_cpu):
    def uneven(block, block_id=None):
        return block + (np.arange(9000.0) * block[0]).sum() if block_id[0] else block + 1

    x = np.arange(4.0)
    result = on_cpu.compute(cubed.map_blocks(uneven, on_cpu.store(x, (2,)), dtype=float))
    np.testing.assert_array_equal(result, [*uneven(x[:2], (0,)), *uneven(x[2:], (1,))])
    assert "more memory than the tasks that were planned" in str(on_cpu.summary)


def test_random_numbers_are_made_on_the_host_and_feed_kernels(on_cpu):
    x = cubed.random.random((9, 4), chunks=(3, 4), spec=on_cpu.spec)
    on_cpu.check(cubed.sum(x * 2, axis=0), 2 * x.compute().sum(0))


@pytest.mark.parametrize("debug", [False, True])
def test_a_failure_names_the_operation_and_the_chunk(on_cpu, debug):
    def fussy(block):
        if block[0] == 6:
            raise KeyError("six")
        return block

    result = cubed.map_blocks(fussy, on_cpu.store(np.arange(12), (3,)), dtype=int)
    with pytest.raises(
        ComputeError, match=r"op-\d+ \(map_blocks\), chunk \(2,\): KeyError"
    ) as raised:
        on_cpu.compute(result, debug=debug)
    assert isinstance(raised.value.__cause__, KeyError)
