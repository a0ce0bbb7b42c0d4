"""What a client can learn about the server and its models."""

import numpy as np
import pytest

from tests.serving.catalogue import ADD_SUB_SIGNATURE, OPERANDS, TYPES
from tests.support import onnx_models
from tests.support.kserve import call, infer, rejected, statistics


def described(tensors):
    return [(each.name, each.datatype, list(each.shape)) for each in tensors]


def test_the_server_is_live_and_ready(client):
    assert client.is_server_live()
    assert client.is_server_ready()


def test_only_models_and_versions_that_serve_are_ready(client):
    assert client.is_model_ready("add_sub")
    assert client.is_model_ready("add_sub", "1")
    assert not client.is_model_ready("add_sub", "2")
    assert not client.is_model_ready("absent")


def test_both_protocols_list_the_extensions(grpc, http):
    metadata = grpc.get_server_metadata(as_json=True)
    assert http.get_server_metadata() == metadata
    assert metadata["name"] and metadata["version"]
    assert set(metadata["extensions"]) >= {
        "binary_tensor_data",
        "classification",
        "model_configuration",
        "model_repository",
        "statistics",
        "system_shared_memory",
    }


def test_metadata_shapes_include_the_batch_axis(grpc):
    metadata = grpc.get_model_metadata("add_sub")
    assert (metadata.name, metadata.versions) == ("add_sub", ["1"])
    assert described(metadata.inputs) == [("a", "FP32", [-1, 4]), ("b", "FP32", [-1, 4])]
    assert sorted(described(metadata.outputs)) == [
        ("difference", "FP32", [-1, 4]),
        ("sum", "FP32", [-1, 4]),
    ]


def test_rest_metadata_has_shapes_as_numbers(http):
    metadata = http.get_model_metadata("add_sub", "1")
    assert (metadata["name"], metadata["versions"]) == ("add_sub", ["1"])
    assert metadata["inputs"][0] == {"name": "a", "datatype": "FP32", "shape": [-1, 4]}


@pytest.mark.parametrize("datatype", TYPES)
def test_a_model_without_a_config_is_described_from_its_graph(grpc, datatype):
    metadata = grpc.get_model_metadata(f"identity_{datatype}")
    assert metadata.platform == "onnxruntime_onnx"
    assert described(metadata.inputs) == [("x", datatype, [-1])]
    assert described(metadata.outputs) == [("y", datatype, [-1])]


def test_a_model_without_a_config_does_not_batch(grpc):
    config = grpc.get_model_config("matrix").config
    assert (config.name, config.max_batch_size) == ("matrix", 0)
    assert not config.HasField("dynamic_batching")
    assert config.input[0].dims == [-1, -1]


def test_config_dims_leave_out_the_batch_axis(grpc):
    config = grpc.get_model_config("add_sub").config
    assert config.max_batch_size == 8
    assert config.HasField("dynamic_batching")
    assert [list(each.dims) for each in config.input] == [[4], [4]]


def test_rest_config_has_protobufs_names_and_plain_numbers(http):
    config = http.get_model_config("add_sub")
    assert config["max_batch_size"] == 8
    first = config["input"][0]
    assert (first["name"], first["data_type"], first["dims"]) == ("a", "TYPE_FP32", [4])
    # Clients index this without checking, so it is there even at its default.
    assert http.get_model_config("matrix")["max_batch_size"] == 0


@pytest.mark.parametrize(
    "method", ["get_model_metadata", "get_model_config", "get_inference_statistics"]
)
def test_asking_about_an_unknown_model_names_it(client, method):
    with rejected("absent", code="NOT_FOUND"):
        getattr(client, method)("absent")


def test_statistics_count_requests_rows_and_executions(grpc, http, deploy):
    model = deploy(onnx_models.add_sub(), ADD_SUB_SIGNATURE)
    for client in (grpc, http, grpc):
        infer(client, model, OPERANDS)
    counts = statistics(grpc, model)
    assert (counts.name, counts.version) == (model, "1")
    assert (counts.inference_count, counts.execution_count) == (6, 3)
    times = counts.inference_stats
    assert (times.success.count, times.queue.count, times.compute_infer.count) == (3, 3, 3)
    assert 0 < times.compute_infer.ns <= times.success.ns
    assert [(each.batch_size, each.compute_infer.count) for each in counts.batch_stats] == [(2, 3)]
    assert counts.last_inference > 0

    (over_rest,) = http.get_inference_statistics(model)["model_stats"]
    assert over_rest["inference_count"] == 6
    assert over_rest["inference_stats"]["success"] == {"count": 3, "ns": times.success.ns}


def test_statistics_count_failures_apart(grpc, deploy):
    model = deploy(onnx_models.looks_up())
    with rejected():
        call(grpc, model, np.array([[99]]))
    counts = statistics(grpc, model)
    assert (counts.inference_stats.fail.count, counts.inference_stats.success.count) == (1, 0)
    assert counts.inference_count == 0


def test_statistics_without_a_name_cover_every_model(grpc, http):
    names = {each.name for each in grpc.get_inference_statistics().model_stats}
    assert names >= {"add_sub", "nonzero"}
    assert {each["name"] for each in http.get_inference_statistics()["model_stats"]} == names
