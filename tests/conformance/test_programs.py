"""Calls between modules, hooks and tile chains."""

import numpy as np
import pytest
from shunter.compile import Builder

from tests.conformance import manifests, program_manifests
from tests.conformance.calls import expect, ramp
from tests.support.errors import fails

COUNTS = 0, 1, 257, 70_001


def _filled(b, x, general, programs):
    def middle(original, value):
        b.call(general, value, entry="reverse_F32", out=value)
        b.call(general, {"a": value, "b": original}, entry="sum_and_difference", out={"d": value})

    return b.call(programs, x, entry="hooked", hooks={"middle": middle})


def _composed(b, x, general, _):
    ends = b.call(general, x, entry="by_size"), b.call(general, x, entry="diamond")
    result = b.zeros("f32", ["n + 3"])
    b.copy(b.call(general, ends, entry="sum_and_difference")["s"], result[3:])
    # Neither of these starts where a kernel needs it to.
    b.call(general, result[1:], entry="increment", out=result[1:])
    b.call(general, b.constant(np.float32([5])), entry="add_table", out=result[:1])
    return result


def _looping(b, x, general, programs):
    left, value = b.empty("i32", []), b.empty("f32", ["n"])
    b.copy(b.input("passes", "i32", []), left)
    b.copy(x, value)
    with b.while_(left, cap=5):
        b.call(programs, left, entry="decrement", out=left)
        with b.if_(left):
            hooks = {"middle": lambda _, inner: b.copy(x, inner)}
            total = [b.call(programs, value, entry="hooked", hooks=hooks), value]
            b.call(general, total, entry="sum_and_difference", out={"s": value})
        with b.else_():
            b.call(general, value, entry="reverse_F32", out=value)
    return value


def _prefix(b, x, general, _):
    count, result = b.read(b.input("count", "i64", [1])), b.zeros("f32", ["n"])
    b.call(general, x[:count], entry="by_size", out=result[:count])
    return result


@pytest.fixture(scope="session")
def built_files(module_files, tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("built"), {}
    for record in (_filled, _composed, _looping, _prefix):
        b = Builder({"n": (0, 100_000)})
        b.output(
            "y",
            record(
                b, b.input("x", "f32", ["n"]), module_files["general"], module_files["programs"]
            ),
        )
        files[record] = b.save(folder / f"{record.__name__}.shunt")
    return files


@pytest.fixture
def built(client, built_files):
    return lambda record: client.load(built_files[record])


def test_an_empty_hook_does_nothing(call, programs):
    x = ramp(1000)
    expect(call, programs.using(entry="hooked"), {"x": x}, {"y": 3 * (2 * x + 1) + 1})


def test_a_splice_runs_at_its_hook(call, built):
    model = built(_filled)
    for x in map(ramp, COUNTS):
        expect(call, model, {"x": x}, {"y": 3 * ((2 * x + 1)[::-1] - x) + 1})


def test_a_program_calls_entry_points_on_parts_of_its_tensors(call, built):
    model = built(_composed)
    for x in map(ramp, COUNTS):
        total = (2 if len(x) < 100 else 3) * x + 1 + 3 * x + 1 + 2 * (1 - (13 * x + 6)) + x
        expected = np.concatenate([np.float32([5 + manifests.TABLE[0], 1, 1]), total + 1])
        expect(call, model, {"x": x}, {"y": expected})


def test_calls_and_splices_run_within_loops_and_branches(call, built):
    model, x = built(_looping), ramp(300)
    for passes, y in ((0, x), (1, x[::-1]), (4, (x + 3 * (3 * x + 1))[::-1])):
        expect(call, model, {"x": x, "passes": np.int32(passes)}, {"y": y})
    with fails("ABORTED", "5"):
        call(model, {"x": x, "passes": np.int32(6)}, {"y": x})


def test_a_value_that_is_read_chooses_the_program_that_a_call_runs(call, built):
    model, x = built(_prefix), ramp(300)
    for count, factor in ((0, 0), (99, 2), (100, 3)):
        y = np.where(np.arange(300) < count, factor * x + 1, 0).astype(np.float32)
        expect(call, model, {"x": x, "count": np.int64([count])}, {"y": y})
    for count in (-1, 301):
        with fails("INVALID_ARGUMENT", "lie outside f32[n]"):
            call(model, {"x": x, "count": np.int64([count])}, {"y": x})


def test_a_tile_chain_gives_what_its_stages_would(call, programs):
    for x in map(ramp, COUNTS):
        expect(call, programs.using(entry="chain"), {"x": x}, {"y": 3 * (1 - (2 * x + 1)) + 2})


def test_random_tile_chains_give_what_their_stages_would(call, programs):
    x = ramp(program_manifests.ELEMENTS)
    for seed in program_manifests.SEEDS:
        y = program_manifests.RandomChain(seed)(x)
        expect(call, programs.using(entry=f"random_{seed}"), {"x": x}, {"y": y})
