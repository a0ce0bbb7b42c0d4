"""A malformed request gets an error that names the cause, and the server carries on."""

import gzip
import json
import struct

import numpy as np
import pytest

from tests.serving.catalogue import OPERANDS, A, B, assert_sum_and_difference
from tests.serving.raw import JSON_LENGTH, connect, model_infer, post, post_binary
from tests.support.kserve import api_of, call, infer, rejected
from tests.support.wire import refused

INVALID = "INVALID_ARGUMENT"
X = {"name": "x", "datatype": "FP32", "shape": [2, 3]}
STRINGS = {"name": "x", "datatype": "BYTES", "shape": [2]}
WORD = struct.pack("<I", 2) + b"hi"
ROUTE = "/v2/models/matrix/infer"

# The model, its input, the input's bytes, and what the error must mention.
BAD_TENSORS = {
    "negative axis": ("matrix", X | {"shape": [-2, 3]}, bytes(24), "-2"),
    "two negative axes": ("matrix", X | {"shape": [-2, -3]}, bytes(24), "-2"),
    "wildcard axis": ("matrix", X | {"shape": [-1, 3]}, bytes(24), "-1"),
    "elements overflow to zero": ("matrix", X | {"shape": [2**32, 2**32]}, b"", str(2**32)),
    "bytes overflow to 24": ("matrix", X | {"shape": [2**62 + 6, 1]}, bytes(24), str(2**62 + 6)),
    "too few bytes": ("matrix", X, bytes(20), "20"),
    "too many bytes": ("matrix", X, bytes(28), "28"),
    "no bytes": ("matrix", X, b"", "24"),
    "wrong rank": ("matrix", X | {"shape": [6]}, bytes(24), "6"),
    "wrong type": ("matrix", X | {"datatype": "INT32"}, bytes(24), "INT32"),
    "unknown type": ("matrix", X | {"datatype": "FP33"}, bytes(24), "FP33"),
    "unknown name": ("matrix", X | {"name": "stranger"}, bytes(24), "stranger"),
    "too few strings": ("identity_BYTES", STRINGS, WORD, "x"),
    "too many strings": ("identity_BYTES", STRINGS, WORD * 3, "x"),
    "half a length": ("identity_BYTES", STRINGS, WORD + b"\x01\x00", "x"),
    "string past the end": ("identity_BYTES", STRINGS, WORD + b"\xff\xff\xff\xffhi", "x"),
    "more strings than memory": ("identity_BYTES", STRINGS | {"shape": [2**40]}, WORD, "x"),
}


@pytest.fixture(autouse=True)
def still_serving(grpc):
    yield
    assert_sum_and_difference(infer(grpc, "add_sub", OPERANDS))


def assert_bad_request(answer, mention=""):
    status, body = answer
    assert status == 400, body
    assert body["error"] and mention in body["error"]


def sized(tensor, size):
    return tensor | {"parameters": {"binary_data_size": size}}


@pytest.mark.parametrize("case", BAD_TENSORS)
def test_grpc_refuses_a_bad_tensor(server, case):
    model, tensor, data, mention = BAD_TENSORS[case]
    with refused(INVALID, mention):
        model_infer(server, model_name=model, inputs=[tensor], raw_input_contents=[data])


@pytest.mark.parametrize("case", BAD_TENSORS)
def test_rest_refuses_a_bad_tensor(server, case):
    model, tensor, data, mention = BAD_TENSORS[case]
    request = {"inputs": [sized(tensor, len(data))]}
    assert_bad_request(post_binary(server, f"/v2/models/{model}/infer", request, data), mention)


def test_a_repeated_input_is_named(server):
    given = [{"name": name, "datatype": "FP32", "shape": [1, 4]} for name in ("a", "b", "b")]
    with refused(INVALID, "b"):
        model_infer(server, model_name="add_sub", inputs=given, raw_input_contents=[bytes(16)] * 3)
    # As many inputs as the model has, so counting them does not find it.
    request = {"inputs": [each | {"data": [0] * 4} for each in given[1:]]}
    assert_bad_request(post(server, "/v2/models/add_sub/infer", request), "b")


@pytest.mark.parametrize(
    ("inputs", "mention"),
    [
        pytest.param({"a": A}, "b", id="missing input"),
        pytest.param(OPERANDS | {"stranger": A}, "stranger", id="extra input"),
        pytest.param({"a": A, "b": np.zeros((2, 5), np.float32)}, "5", id="wrong fixed axis"),
        pytest.param({"a": A, "b": B[:1]}, "batch", id="unequal batches"),
        pytest.param(dict.fromkeys("ab", np.zeros((9, 4), np.float32)), "8", id="batch too large"),
    ],
)
def test_inputs_that_do_not_fit_the_config_are_refused(client, inputs, mention):
    with rejected(mention, code=INVALID):
        infer(client, "add_sub", inputs)


def test_an_unknown_output_is_named(client):
    outputs = [api_of(client).InferRequestedOutput("product")]
    with rejected("product", code=INVALID):
        infer(client, "add_sub", OPERANDS, outputs=outputs)


def test_an_unknown_model_is_named(client):
    with rejected("absent", code="NOT_FOUND"):
        call(client, "absent", A)


@pytest.mark.parametrize("version", ["37", "newest", "9" * 30])
def test_an_unknown_version_is_named(client, version):
    with rejected(version):
        infer(client, "add_sub", OPERANDS, model_version=version)


@pytest.mark.parametrize(
    ("contents", "raw"),
    [
        pytest.param({}, [], id="no data"),
        pytest.param({}, [bytes(24)] * 2, id="a raw entry too many"),
        pytest.param({"fp32_contents": [0] * 5}, [], id="too few elements"),
        pytest.param({"int_contents": [0] * 6}, [], id="another type's field"),
        pytest.param({"fp32_contents": [0] * 6}, [bytes(24)], id="typed and raw"),
    ],
)
def test_grpc_refuses_contents_that_do_not_match_the_inputs(server, contents, raw):
    inputs = [X | {"contents": contents}]
    with refused(INVALID):
        model_infer(server, model_name="matrix", inputs=inputs, raw_input_contents=raw)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b'{"inputs": [', id="cut short"),
        pytest.param(b"\xff\xfe\x00", id="not text"),
        pytest.param(b"[]", id="not an object"),
        pytest.param(b'{"inputs":[{"data":' + b"[" * 200_000, id="deeply nested"),
        pytest.param({"inputs": 3}, id="inputs not a list"),
        pytest.param({"inputs": [X]}, id="no data"),
        pytest.param({"inputs": [{"name": "x", "data": [1]}]}, id="no shape or type"),
        pytest.param({"inputs": [X | {"shape": [2, 1.5], "data": [0] * 2}]}, id="fractional axis"),
        pytest.param({"inputs": [X | {"shape": [2**70, 1], "data": []}]}, id="axis past 64 bits"),
        pytest.param({"inputs": [X | {"shape": [2**20] * 2, "data": [0]}]}, id="shape past memory"),
        pytest.param({"inputs": [X | {"data": [0] * 5}]}, id="too few elements"),
        pytest.param({"inputs": [X | {"data": [0] * 7}]}, id="too many elements"),
        pytest.param({"inputs": [X | {"data": ["one"] * 6}]}, id="words for numbers"),
        pytest.param({"inputs": [sized(X, 24)]}, id="binary data absent"),
    ],
)
def test_rest_refuses_a_malformed_body(server, body):
    assert_bad_request(post(server, ROUTE, body))


@pytest.mark.parametrize(("datatype", "value"), [("UINT8", 256), ("UINT32", -1), ("INT32", 2**31)])
def test_rest_refuses_a_number_that_its_type_cannot_hold(server, datatype, value):
    request = {"inputs": [{"name": "x", "datatype": datatype, "shape": [1], "data": [value]}]}
    assert_bad_request(post(server, f"/v2/models/identity_{datatype}/infer", request), "x")


@pytest.mark.parametrize(("claimed", "sent"), [(24, 20), (24, 28), (-24, 24), (2**63, 24)])
def test_rest_refuses_binary_data_of_another_size_than_claimed(server, claimed, sent):
    assert_bad_request(post_binary(server, ROUTE, {"inputs": [sized(X, claimed)]}, bytes(sent)))


@pytest.mark.parametrize("length", ["100000", "-1", "many", "9" * 30])
def test_rest_refuses_a_bad_json_length(server, length):
    request = {"inputs": [X | {"data": [0] * 6}]}
    assert_bad_request(post(server, ROUTE, request, {JSON_LENGTH: length}), JSON_LENGTH)


def test_rest_refuses_compressed_data_that_is_cut_short(server):
    body = gzip.compress(json.dumps({"inputs": [X | {"data": [0] * 6}]}).encode())
    assert_bad_request(post(server, ROUTE, body[:30], {"Content-Encoding": "gzip"}))


def test_a_client_that_stops_in_mid_body_holds_up_nobody(server, http):
    with connect(server) as connection:
        connection.request("POST", ROUTE, b'{"inputs":', {"Content-Length": "1000"})
        assert_sum_and_difference(infer(http, "add_sub", OPERANDS))
