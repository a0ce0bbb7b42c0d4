"""KServe's REST routes, from tritonclient and as curl would call them."""

import asyncio
import json

import numpy as np
import pytest
import tritonclient.http as api
import tritonclient.http.aio

from tests.serving.catalogue import OPERANDS, TYPES, A, B, assert_sum_and_difference, extremes
from tests.serving.raw import connect, post
from tests.support.kserve import PATIENCE_SECONDS, call, tensors

MATRIX = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2.5, -3, 4e2]}
ANSWER = [MATRIX | {"name": "y"}]


@pytest.mark.parametrize("datatype", [each for each in TYPES if each not in ("FP16", "BF16")])
def test_json_carries_each_type_exactly(http, datatype):
    x = extremes(datatype)
    inputs = tensors(api, {"x": x}, binary_data=False)
    outputs = [api.InferRequestedOutput("y", binary_data=False)]
    result = http.infer(f"identity_{datatype}", inputs, outputs=outputs)
    assert "data" in result.get_output("y")
    expected = [each.decode() for each in x] if datatype == "BYTES" else x.tolist()
    assert result.as_numpy("y").tolist() == expected


def test_json_and_binary_tensors_mix_in_one_call(http):
    inputs = tensors(api, {"a": A}, binary_data=False) + tensors(api, {"b": B})
    outputs = [
        api.InferRequestedOutput("sum", binary_data=False),
        api.InferRequestedOutput("difference", binary_data=True),
    ]
    result = http.infer("add_sub", inputs, outputs=outputs)
    assert_sum_and_difference(result)
    assert "data" in result.get_output("sum")
    assert result.get_output("difference")["parameters"]["binary_data_size"] == A.nbytes


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
@pytest.mark.parametrize("side", ["request", "response"])
def test_bodies_may_be_compressed(http, side, algorithm):
    x = np.arange(50_000, dtype=np.float32)
    y = call(http, "identity_FP32", x, **{f"{side}_compression_algorithm": algorithm})
    assert np.array_equal(y, x)


def test_concurrent_calls_each_get_their_own_answer(http):
    inputs = [tensors(api, {"x": np.array([n], np.int32)}) for n in range(12)]
    pending = [http.async_infer("identity_INT32", each) for each in inputs]
    assert [each.get_result().as_numpy("y").item() for each in pending] == list(range(12))


def test_the_asyncio_client_calls(server):
    async def use():
        async with tritonclient.http.aio.InferenceServerClient(server.http_address) as client:
            assert await client.is_server_ready()
            calls = [client.infer("add_sub", tensors(api, OPERANDS)) for _ in range(40)]
            return await asyncio.gather(*calls)

    for result in asyncio.run(asyncio.wait_for(use(), PATIENCE_SECONDS)):
        assert_sum_and_difference(result)


@pytest.mark.parametrize("path", ["matrix", "matrix/versions/1"])
def test_plain_json_is_answered_with_plain_json(server, path):
    status, answer = post(server, f"/v2/models/{path}/infer", {"id": "7", "inputs": [MATRIX]})
    assert status == 200
    assert answer == {"id": "7", "model_name": "matrix", "model_version": "1", "outputs": ANSWER}


def test_data_may_be_nested_by_axis(server):
    nested = MATRIX | {"data": [[1, 2.5], [-3, 400]]}
    assert post(server, "/v2/models/matrix/infer", {"inputs": [nested]})[1]["outputs"] == ANSWER


def test_a_long_body_that_curl_labels_as_a_form_is_read_as_json(server):
    values = list(range(20_000))
    request = {"inputs": [{"name": "x", "datatype": "INT32", "shape": [20_000], "data": values}]}
    headers = {"Content-Type": "application/x-www-form-urlencoded", "Expect": "100-continue"}
    status, answer = post(server, "/v2/models/identity_INT32/infer", request, headers)
    assert status == 200
    assert answer["outputs"][0]["data"] == values


def test_a_body_may_come_in_chunks(server):
    text = json.dumps({"inputs": [MATRIX]}).encode()
    _, answer = post(server, "/v2/models/matrix/infer", iter([text[:10], text[10:]]))
    assert answer["outputs"] == ANSWER


def test_one_connection_carries_many_calls_and_outlasts_an_error(server):
    with connect(server) as connection:
        connection.connect()
        first = connection.sock
        for model in ["matrix", "absent"] * 10:
            connection.request(
                "POST", f"/v2/models/{model}/infer", json.dumps({"inputs": [MATRIX]})
            )
            assert ("error" in json.load(connection.getresponse())) == (model == "absent")
        assert connection.sock is first


def test_the_index_needs_no_body(server):
    status, models = post(server, "/v2/repository/index", None)
    assert status == 200
    (entry,) = (each for each in models if each["name"] == "add_sub")
    assert (entry["version"], entry["state"]) == ("1", "READY")


@pytest.mark.parametrize(
    "path", ["/v2", "/v2/health/live", "/v2/health/ready", "/healthz", "/readyz", "/metrics"]
)
def test_kserves_probes_share_the_port_with_the_daemons_own(server, path):
    assert server.get(path)[0] == 200


@pytest.mark.parametrize("path", ["/v2/nothing", "/v2/models/absent", "/v2/models/add_sub/nothing"])
def test_an_unknown_route_is_a_clients_error(server, path):
    assert server.get(path)[0] in (400, 404)
