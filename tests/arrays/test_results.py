"""Cubed's and xarray's operations against NumPy, on every kind of device."""

import cubed
import cubed.array_api as xp
import numpy as np
import pytest
import xarray as xr

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Ragged on both axes, with more chunks down than one task combines.
SHAPE, CHUNKS = (23, 11), (5, 7)


def sample(shape=SHAPE, dtype=np.float64, nans=True, seed=0):
    data = np.random.default_rng(seed).normal(size=shape).astype(dtype)
    if nans:
        data[[3, 12, 22], [1, 1, 9]] = np.nan
        data[:, 4] = np.nan
    return data


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_elementwise_chain(arrays, dtype):
    def chain(module, x, y):
        root = module.sqrt(module.abs(x)) * 2.5 - y**2 / 3
        return module.where(x > y, root, module.exp(x) + module.log(module.abs(y)))

    x, y = sample(dtype=dtype), sample(SHAPE[1:], dtype, nans=False, seed=1)
    arrays.check(chain(xp, arrays.store(x, CHUNKS), arrays.store(y, CHUNKS[1:])), chain(np, x, y))


@pytest.mark.parametrize(
    ("name", "axis"),
    [
        ("sum", 0),
        ("sum", 1),
        ("mean", 0),
        ("var", 0),
        ("nanmean", 0),
        ("nanmean", None),
        ("min", 0),
        ("argmax", 0),
        ("argmin", 1),
    ],
)
def test_a_reduction_with_ragged_edges_and_nans(arrays, name, axis):
    x = sample()
    result = getattr(cubed, name)(arrays.store(x, CHUNKS), axis=axis)
    arrays.check(result, getattr(np, name)(x, axis=axis))


def test_argmax_takes_the_first_of_equals(arrays):
    x = np.random.default_rng(0).integers(-3, 0, (1200, 3), np.int32)
    x[:700, 1] = np.iinfo(np.int32).min
    arrays.check(xp.argmax(arrays.store(x, (600, 3)), axis=0), x.argmax(0))


def test_a_reduction_longer_than_any_loop_on_lavapipe(arrays):
    x = np.random.default_rng(0).random((301, 499), np.float32)
    arrays.check(xp.sum(arrays.store(x, x.shape)), x.sum(), 1e-6)


def test_small_integers_are_widened_and_large_ones_are_exact(arrays):
    small = np.full((40, 3), 127, np.int8)
    arrays.check(xp.sum(arrays.store(small, (20, 3)), axis=0), small.sum(0))
    large = 2**62 + np.arange(6)
    arrays.check(xp.min(arrays.store(large, (3,)) * 3 + 1), (large * 3 + 1).min())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matmul_goes_to_gemm(arrays, dtype):
    a, b = sample((23, 11), dtype, nans=False), sample((11, 6), dtype, nans=False, seed=1)
    a[2, 3] = np.nan
    arrays.check(arrays.store(a, (12, 4)) @ arrays.store(b, (4, 6)), a @ b)
    assert any("gemm" in route.calls for route in arrays.summary.tasks)


def test_other_products(arrays):
    a, b = sample((2, 5, 4), nans=False), sample((4, 3), nans=False)
    x, y = arrays.store(a, a.shape), arrays.store(b, b.shape)
    arrays.check(x @ y, a @ b)
    arrays.check(xp.tensordot(y, x, axes=([0], [2])), np.tensordot(b, a, ([0], [2])))
    whole = np.arange(12).reshape(3, 4) + 2**30
    arrays.check(arrays.store(whole, (3, 4)) @ arrays.store(whole.T, (4, 3)), whole @ whole.T)


def test_slicing_and_rechunking_are_copies(arrays):
    x = sample()
    stored = arrays.store(x, CHUNKS)
    for result, expected in ((stored[3:20:2, 1:], x[3:20:2, 1:]), (stored.rechunk((9, 2)), x)):
        np.testing.assert_array_equal(arrays.compute(result), expected, strict=True)
        assert arrays.places() == set()
    arrays.check(xp.sum(stored[2:, :5], axis=0), x[2:, :5].sum(0))


def test_empty_arrays(arrays):
    x = np.zeros((0, 6))
    empty = xp.asarray(x, chunks=(1, 3), spec=arrays.spec)
    arrays.check(xp.sum(empty, axis=0), x.sum(0))
    arrays.check(xp.mean(empty, axis=0), x.mean(0))
    arrays.check(cubed.nanmean(empty, axis=0), np.nanmean(x, 0))
    arrays.check(xp.var(empty, axis=0), x.var(0))
    arrays.check(empty.T @ empty, x.T @ x)
    for result, expected in (
        (empty * 2 + 1, x),
        (xp.min(empty, axis=1), x.min(1)),
        (xp.argmax(empty, axis=1), x.argmax(1)),
    ):
        np.testing.assert_array_equal(arrays.compute(result), expected, strict=True)
        assert arrays.places() == set()


@pytest.mark.parametrize("over", [("lat", "lon"), "lat"], ids=str)
def test_an_xarray_weighted_mean(arrays, over):
    data = sample((23, 11, 4))
    latitudes = np.linspace(-80, 80, 11)
    plain = xr.Dataset({"t": (("time", "lat", "lon"), data)}, {"lat": latitudes})
    plain.to_zarr(arrays.folder / "t", encoding={"t": {"chunks": (12, 7, 4)}}, consolidated=False)
    weights = np.cos(np.deg2rad(plain.lat))
    with cubed.config.set({"spec.work_dir": str(arrays.folder)}):
        lazy = xr.open_zarr(arrays.folder / "t", consolidated=False, chunked_array_type="cubed")
        mean = lazy.t.weighted(weights).mean(over)
        arrays.check(mean.data, plain.t.weighted(weights).mean(over).values)


def test_a_block_of_more_workgroups_than_one_row_of_a_grid(arrays):
    x = np.random.default_rng(0).integers(-99, 99, (3001, 3001), np.int8)
    arrays.check(-arrays.store(x, x.shape, compressors=None), -x)


@pytest.mark.parametrize("through_opt_einsum", [False, True])
def test_xarrays_dot(on_cpu, through_opt_einsum):
    a = xr.DataArray(sample((4, 3, 2), nans=False), dims=("i", "j", "k"))
    b = xr.DataArray(np.arange(12).reshape(3, 4), dims=("j", "i"))
    lazy = a.copy(data=on_cpu.store(a.values, a.shape))
    with xr.set_options(use_opt_einsum=through_opt_einsum):
        for over in ("j", ...):
            on_cpu.check(xr.dot(lazy, b, dim=over).data, xr.dot(a, b, dim=over).values)
