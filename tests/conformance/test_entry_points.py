"""Entry points compute the same bits on every device, however they are called."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.conformance.calls import PATIENCE, expect, ramp
from tests.conformance.manifests import MAX_N, TABLE
from tests.support.modules import DTYPES


@pytest.mark.parametrize("type_name", DTYPES)
def test_every_type_passes_through_a_kernel(call, general, type_name):
    dtype = DTYPES[type_name]
    limit = 2 if type_name == "BOOL" else 256
    x = np.random.default_rng(1).integers(limit, size=777 * dtype.itemsize, dtype=np.uint8)
    x = x.view(dtype)
    expect(call, general.using(entry=f"reverse_{type_name}"), {"x": x}, {"y": x[::-1]})


def test_one_module_serves_every_size_in_its_range(call, increment):
    for n in (1, 255, 256, 257, 100_003, 1, MAX_N):
        expect(call, increment, {"x": ramp(n)}, {"y": ramp(n) + 1})


@pytest.mark.parametrize("shape", [(2, 3, 4), (4, 3, 2), (1, 1, 1), (0, 3, 4), (2, 3, 0)], ids=str)
def test_several_dimensions_are_set_at_once(call, general, shape):
    x = ramp(np.prod(shape)).reshape(shape)
    expect(call, general.using(entry="reverse_volume"), {"x": x}, {"y": np.flip(x)})


def test_a_scalar_has_no_axes(call, general):
    x = np.array(2.5, np.float32)
    expect(call, general.using(entry="reverse_scalar"), {"x": x}, {"y": x})


@pytest.mark.parametrize("entry", ["increment", "diamond", "add_table"])
def test_empty_tensors_are_valid(call, general, entry):
    expect(call, general.using(entry=entry), {"x": ramp(0)}, {"y": ramp(0)})


def test_inputs_are_matched_by_name(call, general):
    a, b = ramp(300) * 4, ramp(300) + 1
    model = general.using(entry="sum_and_difference")
    expect(call, model, {"b": b, "a": a}, {"s": a + b, "d": a - b})


def test_scratch_keeps_values_for_as_long_as_they_are_needed(call, general):
    for n in (5, 300_000, 70):
        x = ramp(n)
        p, q = 2 * x + 1, 3 * x + 1
        y = 2 * (1 - (5 * p + q)) + x + q
        expect(call, general.using(entry="diamond"), {"x": x}, {"y": y})


def test_the_first_program_whose_condition_holds_runs(call, general):
    for n, factor in ((99, 2), (100, 3), (1, 2)):
        expect(call, general.using(entry="by_size"), {"x": ramp(n)}, {"y": factor * ramp(n) + 1})


def test_kernels_read_weights(call, general):
    x = ramp(len(TABLE))
    expect(call, general.using(entry="add_table"), {"x": x}, {"y": x + TABLE})


@pytest.mark.parametrize("n", [0, 1, 1001])
def test_copy_and_fill_work_at_any_byte(call, general, n):
    x = ramp(n).astype(np.int32).astype(np.uint8)
    y = np.pad(x, (3, 2), constant_values=7)
    expect(call, general.using(entry="pad"), {"x": x}, {"y": y})


def test_every_kind_of_argument_reaches_the_kernel(call, general):
    expect(call, general.using(entry="scalars"), {}, {"y": np.array([-7, -(2**40), 0.5, 0.1, 1])})


def test_a_grid_has_three_axes(call, general):
    z, y, x = np.indices((2, 3, 5), np.uint32)
    expect(call, general.using(entry="coordinates"), {}, {"y": np.stack([x, y, z], axis=-1)})


def test_each_replay_uses_its_own_bindings(client, queue, increment):
    """Far more distinct addresses than a cache of recorded work should keep, all in flight."""
    rows, width = 150, 64
    x = ramp(rows * width).reshape(rows, width)
    source, target = client.upload(queue.device, x), client.zeros(queue.device, x.shape, x.dtype)
    for seed in range(2):
        order = np.random.default_rng(seed).permutation(rows)
        submissions = [
            queue.call(
                increment,
                [source.buffer.view(x.dtype, [width], int(taken) * width * 4)],
                [target.buffer.view(x.dtype, [width], row * width * 4)],
            )
            for row, taken in enumerate(order)
        ]
        for submission in submissions:
            submission.wait(PATIENCE)
        np.testing.assert_array_equal(target.numpy(), x[order] + 1)


def test_each_replay_reads_what_its_buffers_now_hold(client, queue, increment):
    x, y = (client.zeros(queue.device, [100], np.float32) for _ in range(2))
    for step in range(5):
        x.write(ramp(100) * step)
        queue.call(increment, [x], [y]).wait(PATIENCE)
        np.testing.assert_array_equal(y.numpy(), ramp(100) * step + 1)


def test_concurrent_calls_share_neither_scratch_nor_results(call, general):
    def run(offset):
        x = ramp(20_000) + offset
        expect(call, general.using(entry="diamond"), {"x": x}, {"y": -22 * x - 9})

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(run, range(32)))
