"""What config.pbtxt can say, and what happens when it is wrong."""

import codecs
import json

import numpy as np
import pytest

from tests.serving.catalogue import OPERANDS, A, B, assert_sum_and_difference
from tests.serving.configs import gated, tensor, x_to_y
from tests.serving.gate import FAILS, FAILURE_CODE, rows
from tests.support.kserve import call, infer, rejected, statistics, why_unavailable
from tests.support.onnx_models import add_sub, adds, identity, parse

X = np.zeros(1, np.float32)
Y = tensor("output", "y")

AS_FOR_TRITON = """# The usual way of writing one.
name: "NAME"
platform: "onnxruntime_onnx"
max_batch_size: 8
input [
  { name: "a", data_type: TYPE_FP32, dims: [ 4 ] },
  { name: "b", data_type: TYPE_FP32, dims: [ 4 ] }
]
output [
  { name: "sum", data_type: TYPE_FP32, dims: [ 4 ] },
  { name: "difference", data_type: TYPE_FP32, dims: [ 4 ] }
]
instance_group [ { count: 2, kind: KIND_CPU } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100 }
version_policy: { latest: { num_versions: 1 } }
"""


def warmup(data, data_type="INT32", batch_size=1, count=1):
    given = f'key: "x" value {{ data_type: TYPE_{data_type} dims: [1] {data} }}'
    sample = f'name: "sample" batch_size: {batch_size} count: {count} inputs {{ {given} }}'
    return f"model_warmup {{ {sample} }}\n"


def warnings(server, model):
    lines = server.log.splitlines()
    return "\n".join(line for line in lines if "not honoured" in line and model in line)


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8], ids=["no mark", "byte order mark"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_a_config_written_for_triton_loads_without_warnings(
    server, grpc, deploy, name, mark, newline
):
    deploy(add_sub(), mark + AS_FOR_TRITON.replace("NAME", name).replace("\n", newline).encode())
    assert_sum_and_difference(infer(grpc, name, OPERANDS))
    assert grpc.get_model_config(name).config.dynamic_batching.preferred_batch_size == [4, 8]
    assert not warnings(server, name)


@pytest.mark.parametrize(
    ("config", "dims"),
    [("", [-1, 4]), ('backend: "onnxruntime"', [-1, 4]), ("max_batch_size: 8", [4])],
)
def test_tensors_that_a_config_leaves_out_come_from_the_model(grpc, deploy, config, dims):
    model = deploy(add_sub(), config)
    assert [list(each.dims) for each in grpc.get_model_config(model).config.input] == [dims] * 2
    assert_sum_and_difference(infer(grpc, model, OPERANDS))


def test_a_config_may_offer_fewer_outputs_than_the_model_has(grpc, deploy):
    inputs = "".join(tensor("input", each, dims="-1, 4") for each in "ab")
    model = deploy(add_sub(), inputs + tensor("output", "difference", dims="-1, 4"))
    result = infer(grpc, model, OPERANDS)
    assert [each.name for each in result.get_response().outputs] == ["difference"]
    np.testing.assert_array_equal(result.as_numpy("difference"), A - B)


def test_dims_may_fix_an_axis_that_the_model_leaves_free(grpc, deploy):
    model = deploy(adds(1), x_to_y(dims="3"))
    assert call(grpc, model, np.zeros(3, np.float32)).tolist() == [1, 1, 1]
    with rejected("5", code="INVALID_ARGUMENT"):
        call(grpc, model, np.zeros(5, np.float32))


def test_reshape_stands_between_the_clients_shapes_and_the_models(grpc, deploy):
    transposes = parse(
        "(float[n, 2, 3] x) => (float[n, 3, 2] y) { y = Transpose<perm=[0,2,1]>(x) }"
    )
    config = "max_batch_size: 4\n"
    config += tensor("input", "x", dims="6", more="reshape { shape: [2, 3] }")
    config += tensor("output", "y", dims="6", more="reshape { shape: [3, 2] }")
    model = deploy(transposes, config)
    assert grpc.get_model_metadata(model).inputs[0].shape == [-1, 6]
    y = call(grpc, model, np.arange(12, dtype=np.float32).reshape(2, 6))
    assert y.tolist() == [[0, 3, 1, 4, 2, 5], [6, 9, 7, 10, 8, 11]]


def test_an_empty_reshape_suits_a_model_with_only_a_batch_axis(grpc, deploy):
    config = "max_batch_size: 4\n"
    for kind, name in (("input", "x"), ("output", "y")):
        config += tensor(kind, name, dims="1", more="reshape { shape: [] }")
    assert call(grpc, deploy(adds(1), config), np.zeros((2, 1), np.float32)).tolist() == [[1], [1]]


def test_default_model_filename_picks_the_file(grpc, deploy):
    files = {"1/other.onnx": adds(2).SerializeToString()}
    assert call(grpc, deploy(adds(1), 'default_model_filename: "other.onnx"', files), X) == 2


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", [10]),
        ("version_policy { latest { num_versions: 2 } }", [9, 10]),
        ("version_policy { all {} }", [1, 9, 10]),
        ("version_policy { specific { versions: [1, 9] } }", [1, 9]),
    ],
)
def test_version_policy_chooses_the_versions_that_serve(grpc, deploy, policy, served):
    model = deploy({version: adds(version) for version in (1, 9, 10)}, x_to_y() + policy)
    assert sorted(map(int, grpc.get_model_metadata(model).versions)) == served
    assert [each for each in (1, 9, 10) if grpc.is_model_ready(model, str(each))] == served
    assert [call(grpc, model, X, model_version=str(each)).item() for each in served] == served
    assert call(grpc, model, X) == max(served)


def test_warm_up_runs_before_the_load_ends_and_is_not_counted(grpc, gate, deploy):
    samples = warmup("zero_data: true", batch_size=2, count=2) + warmup('input_data_file: "seven"')
    model = deploy(gate.module, gated(samples), {"warmup/seven": rows(7).tobytes()})
    assert sorted(gate.batches()) == [[0, 0], [0, 0], [7]]
    counts = statistics(grpc, model)
    assert (counts.inference_count, counts.inference_stats.success.count) == (0, 0)


@pytest.mark.parametrize("data", ["zero_data: true", "random_data: true"])
@pytest.mark.parametrize(("element", "data_type"), [("float", "FP32"), ("string", "STRING")])
def test_warm_up_can_make_its_own_data(grpc, deploy, element, data_type, data):
    model = deploy(identity(element), x_to_y(data_type) + warmup(data, data_type))
    assert grpc.is_model_ready(model)


def test_a_sample_that_fails_fails_the_load(grpc, gate, deploy, name):
    with rejected("sample", str(FAILURE_CODE)):
        config = gated(warmup('input_data_file: "bad"'))
        deploy(gate.module, config, {"warmup/bad": rows(FAILS).tobytes()})
    assert not grpc.is_model_ready(name)


@pytest.mark.parametrize(
    ("setting", "mention"),
    [
        ("response_cache { enable: true }", "response_cache"),
        ("optimization { cuda { graphs: true } }", "optimization"),
        ('parameters { key: "custom" value { string_value: "1" } }', "parameters"),
        ("instance_group { count: 1 kind: KIND_GPU }", "KIND_GPU"),
    ],
)
def test_a_setting_that_is_not_honoured_is_named_and_the_model_serves(
    server, grpc, deploy, setting, mention
):
    model = deploy(adds(1), x_to_y() + setting)
    assert call(grpc, model, X) == 1
    assert mention in warnings(server, model)


@pytest.mark.parametrize(
    ("config", "mention"),
    [
        pytest.param("input [ { name: ", "config.pbtxt", id="cut short"),
        pytest.param(b"\x00\x01\xff" * 50, "config.pbtxt", id="not text"),
        pytest.param("max_bach_size: 8", "max_bach_size", id="misspelt field"),
        pytest.param('name: "another"', "another", id="another name"),
        pytest.param("max_batch_size: -3", "max_batch_size", id="negative batch size"),
        pytest.param('backend: "tensorrt"', "tensorrt", id="another backend"),
        pytest.param(tensor("input", "stranger") + Y, "stranger", id="unknown input"),
        pytest.param(x_to_y() + tensor("output", "stranger"), "stranger", id="unknown output"),
        pytest.param(x_to_y() + tensor("input", "x"), "x", id="repeated input"),
        pytest.param(x_to_y("INT64"), "INT64", id="wrong type"),
        pytest.param(x_to_y(dims="7, 7"), "7", id="wrong rank"),
        pytest.param(x_to_y(dims="-5"), "-5", id="negative axis"),
        pytest.param(
            tensor("input", "x", dims="6", more="reshape { shape: [5] }") + Y,
            "reshape",
            id="reshape to another size",
        ),
        pytest.param(
            tensor("input", "x") + tensor("output", "y", more='label_filename: "absent.txt"'),
            "absent.txt",
            id="no label file",
        ),
        pytest.param(
            x_to_y() + warmup('input_data_file: "absent"', "FP32"), "absent", id="no warm-up file"
        ),
        pytest.param('default_model_filename: "absent.onnx"', "absent.onnx", id="no model file"),
        pytest.param("sequence_batching {}", "sequence_batching", id="sequences"),
        pytest.param("model_transaction_policy { decoupled: true }", "decoupled", id="decoupled"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(grpc, deploy, name, config, mention):
    with rejected(mention):
        deploy(adds(1), config)
    assert mention in why_unavailable(grpc, name)
    assert not grpc.is_model_ready(name)
    assert_sum_and_difference(infer(grpc, "add_sub", OPERANDS))


def test_a_load_may_bring_a_config_in_place_of_the_files(client, grpc, deploy):
    model = deploy(add_sub(), "max_batch_size: 8")
    client.load_model(model, config=json.dumps({"max_batch_size": 2}))
    assert grpc.get_model_config(model).config.max_batch_size == 2
    with rejected():
        client.load_model(model, config="{ not JSON")
    assert_sum_and_difference(infer(client, model, OPERANDS))
