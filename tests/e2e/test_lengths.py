"""Outputs whose size depends on the data, through Invoke and KServe."""

import contextlib

import numpy as np
import pytest

from tests.serving.stateful import COUNT_TYPES, pack_rows
from tests.support import kserve
from tests.support.daemon import Daemon
from tests.support.modules import DTYPES
from tests.support.wire import Wire, refused

X = np.arange(10, dtype=np.float32).reshape(5, 2)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon"), ["--devices", "cpu"]) as daemon:
        yield daemon


@pytest.fixture(scope="module", autouse=True)
def wire(daemon, tmp_path_factory):
    wire = Wire(daemon.address)
    with contextlib.closing(wire.channel):
        module = pack_rows(tmp_path_factory.mktemp("rows"))
        wire.call("LoadModule", name="rows", data=module.read_bytes())
        yield wire


def first(wire, rows, type_name="I32", x=X, method="Invoke"):
    inputs = [
        {"name": "x", "type": "F32", "shape": x.shape, "data": x.tobytes()},
        {"name": "rows", "type": type_name, "data": np.array(rows, DTYPES[type_name]).tobytes()},
    ]
    return wire.call(method, module="rows", entry_point=f"first_{type_name}", inputs=inputs).outputs


@pytest.mark.parametrize("type_name", COUNT_TYPES)
def test_invoke_returns_only_the_rows_that_count(wire, type_name):
    for rows in (0, 3, 5):
        y, _, fixed = first(wire, rows, type_name)
        assert (y.shape, y.data) == ([rows, 2], X[:rows].tobytes())
        assert (fixed.shape, fixed.data) == ([rows], b"\7" * rows)


def test_an_unsigned_count_uses_its_top_bit(wire):
    assert first(wire, 200, "U8", np.zeros((200, 2), np.float32))[0].shape == [200, 2]


def test_an_output_with_no_room_has_no_rows(wire):
    assert first(wire, 0, x=X[:0])[0].shape == [0, 2]


@pytest.mark.parametrize(
    ("rows", "type_name"), [(6, "I32"), (-1, "I8"), (-(2**63), "I64"), (2**64 - 1, "U64")]
)
def test_a_count_outside_the_output_fails_the_call(wire, rows, type_name):
    with refused("OUT_OF_RANGE", f'"count" is {rows}, but it is the length of output "y"'):
        first(wire, rows, type_name)


def test_resolve_gives_the_most(wire):
    assert [each.shape for each in first(wire, 1, method="Resolve")] == [[5, 2], [], [200]]


@pytest.mark.parametrize("connect", [kserve.grpc_client, kserve.http_client])
def test_kserve_trims_an_output_whose_count_is_not_asked_for(daemon, connect):
    with connect(daemon) as client:
        outputs = [kserve.api_of(client).InferRequestedOutput("y")]
        inputs = {"x": X, "rows": np.array([2], np.int32)}
        result = kserve.infer(client, "rows:first_I32", inputs, outputs=outputs)
    np.testing.assert_array_equal(result.as_numpy("y"), X[:2])
    assert result.as_numpy("count") is None


def test_kserve_shows_the_axis_as_variable(daemon):
    with kserve.grpc_client(daemon) as client:
        outputs = client.get_model_metadata("rows:first_I32").outputs
    assert {each.name: each.shape for each in outputs} == {"y": [-1, 2], "count": [], "fixed": [-1]}
