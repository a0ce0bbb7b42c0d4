"""Calls from tritonclient that go the same way over gRPC and HTTP."""

import numpy as np
import pytest

from tests.serving.catalogue import OPERANDS, TYPES, A, B, assert_sum_and_difference, extremes
from tests.support.kserve import api_of, call, infer, rejected


def head(result):
    """The response without its data, in the same form for both protocols."""
    response = result.get_response()
    return response if isinstance(response, dict) else result.get_response(as_json=True)


def test_a_call_gives_every_output_and_echoes_its_id(client):
    result = infer(client, "add_sub", OPERANDS, request_id="first call")
    assert_sum_and_difference(result)
    echoed = [head(result)[key] for key in ("id", "model_name", "model_version")]
    assert echoed == ["first call", "add_sub", "1"]


def test_inputs_may_come_in_any_order(client):
    assert_sum_and_difference(infer(client, "add_sub", {"b": B, "a": A}))


@pytest.mark.parametrize("names", [["difference"], ["difference", "sum"], ["sum", "difference"]])
def test_only_the_outputs_asked_for_come_back(client, names):
    outputs = [api_of(client).InferRequestedOutput(name) for name in names]
    result = infer(client, "add_sub", OPERANDS, outputs=outputs)
    assert sorted(each["name"] for each in head(result)["outputs"]) == sorted(names)
    np.testing.assert_array_equal(result.as_numpy("difference"), A - B)


@pytest.mark.parametrize("datatype", TYPES)
def test_every_type_comes_back_unchanged(client, datatype):
    x = extremes(datatype)
    y = call(client, f"identity_{datatype}", x)
    assert (y.dtype, y.tolist()) == (x.dtype, x.tolist())


def test_bytes_need_not_be_text(client):
    x = np.array([b"\x00\xff\x00", bytes(range(256)) * 300], object)
    assert call(client, "identity_BYTES", x).tolist() == x.tolist()


def test_string_outputs_may_outgrow_their_inputs(client):
    x = np.array([b"hello", b""], object)
    assert call(client, "exclaims", x).tolist() == [b"hello!", b"!"]


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (700, 500)])
def test_dynamic_axes_take_any_size(client, shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    np.testing.assert_array_equal(call(client, "matrix", x), x, strict=True)


def test_a_scalar_has_an_empty_shape(client):
    y = call(client, "scalar", np.array(2, np.float32))
    assert (y.shape, y.item()) == ((), 3)


@pytest.mark.parametrize("x", [[0, 5, 0, 7], [0, 0], [1] * 100_000], ids=["some", "none", "many"])
def test_an_outputs_shape_may_depend_on_the_data(client, x):
    x = np.array(x, np.float32)
    np.testing.assert_array_equal(call(client, "nonzero", x), np.array(x.nonzero()), strict=True)


def test_classification_gives_score_index_and_label_for_each_row(client):
    scores = np.array([[0.25, 2, 0.5], [3, -1, 1]], np.float32)
    top_two = [api_of(client).InferRequestedOutput("y", class_count=2)]
    classes = call(client, "classifier", scores, outputs=top_two)
    assert classes.shape == (2, 2)
    fields = [each.decode().split(":") for each in classes.flat]
    assert [(float(score), int(place), label) for score, place, label in fields] == [
        (2, 1, "bee"),
        (0.5, 2, "cat"),
        (3, 0, "ant"),
        (1, 2, "cat"),
    ]


def test_classification_without_labels_gives_score_and_index(client):
    best = [api_of(client).InferRequestedOutput("y", class_count=1)]
    (only,) = call(client, "identity_INT32", np.array([4, 9, -2], np.int32), outputs=best)
    assert [float(field) for field in only.split(b":")] == [9, 1]


def test_a_requests_own_parameters_are_accepted(client):
    parameters = {"tenant": "blue", "attempt": 2, "retry": True}
    assert_sum_and_difference(infer(client, "add_sub", OPERANDS, parameters=parameters))


def test_a_failure_in_the_graph_names_the_node_and_leaves_the_model_serving(client):
    with rejected("Gather"):
        call(client, "looks_up", np.array([[99]]))
    assert call(client, "looks_up", np.array([[3]])).tolist() == [[30]]


def test_256_mebibytes_go_inline_each_way(client):
    x = np.arange(2**26, dtype=np.uint32)
    assert np.array_equal(call(client, "identity_UINT32", x), x)
