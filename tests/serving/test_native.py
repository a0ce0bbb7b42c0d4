"""ONNX models through Shunter's own clients, and its modules through KServe."""

import os
import subprocess

import numpy as np
import pytest
import shunter

from tests.serving.catalogue import OPERANDS, TYPES, A, B, extremes
from tests.support import onnx_models
from tests.support.daemon import eventually
from tests.support.errors import fails
from tests.support.kserve import call, infer, rejected, statistics

X = np.array([0, 5, 0, 7], np.float32)


@pytest.fixture(params=["ring", "grpc"])
def native(request, server, monkeypatch):
    if request.param == "grpc":
        monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with shunter.connect(server.address) as client:
        assert client.local == (request.param == "ring")
        yield client


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "adds.onnx"
    path.write_bytes(onnx_models.adds(1).SerializeToString())
    return path


@pytest.fixture
def cli(server, tmp_path):
    def run(*arguments):
        command = ["shunter", *map(str, arguments)]
        environment = os.environ | {"SHUNTER_ADDRESS": server.address}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode()

    return run


@pytest.fixture
def published(server, sample_module, name):
    with shunter.connect(server.address) as client:
        client.load(sample_module, name=name)
        yield name
        client.unload(name)


def test_a_repositorys_model_is_called_by_its_name(native):
    model = native.model("add_sub")
    assert [(each.name, each.shape) for each in model.signature.inputs] == [
        ("a", ("n", "4")),
        ("b", ("n", "4")),
    ]
    outputs = model(A, b=B)
    np.testing.assert_array_equal(outputs["sum"], A + B)
    np.testing.assert_array_equal(outputs["difference"], A - B)


def test_the_name_follows_the_newest_version(native, deploy):
    model = native.model(deploy(onnx_models.adds(1)))
    assert model(X).tolist() == (X + 1).tolist()
    name = deploy({2: onnx_models.adds(2)})
    eventually(lambda: native.model(name)(X).tolist() == (X + 2).tolist())
    eventually(lambda: model(X).tolist() == (X + 2).tolist())


def test_an_onnx_file_loads_as_a_module_does(native, file):
    model = native.load(file)
    for size in (4, 0, 300_000, 4):
        x = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(model(x), x + 1, strict=True)


def test_a_file_that_is_cut_short_is_refused(native, file):
    file.write_bytes(file.read_bytes()[:40])
    with fails("INVALID_ARGUMENT", file.name):
        native.load(file)


def test_every_type_comes_back_unchanged(native):
    for datatype in TYPES:
        x = extremes(datatype)
        y = native.model(f"identity_{datatype}")(x)
        assert (y.dtype, y.tolist()) == (x.dtype, x.tolist())


@pytest.mark.parametrize(
    "x",
    [
        np.array(["grüß", ""]),
        np.array(["grüß".encode(), b""]),
        np.array(["grüß", b""], object),
        ["grüß", ""],
    ],
    ids=["str", "bytes", "object", "list"],
)
def test_strings_go_in_any_form_and_come_back_as_bytes(native, x):
    y = native.model("exclaims")(x)
    assert (y.dtype, y.tolist()) == (object, ["grüß!".encode(), b"!"])


def test_an_outputs_shape_may_depend_on_the_data(native):
    model = native.model("nonzero")
    for x in (X, X + 1, X * 0, np.ones(500_000, np.float32), X):
        np.testing.assert_array_equal(model(x), np.array(x.nonzero()), strict=True)


def test_inputs_that_do_not_fit_the_graph_are_refused(native):
    model = native.model("add_sub")
    with fails("INVALID_ARGUMENT", "f64"):
        model(A, B.astype(np.float64))
    with fails("INVALID_ARGUMENT", "5"):
        model(A, np.zeros((2, 5), np.float32))


def test_a_failure_in_the_graph_names_the_node(native):
    model = native.model("looks_up")
    with pytest.raises(shunter.Error, match="Gather"):
        model(np.array([[99]]))
    assert model(np.array([[2]])).tolist() == [[20]]


def test_a_queue_runs_onnx_models_on_buffers(native, file):
    model, queue = native.load(file), native.queue("cpu:0")
    first, second = native.upload("cpu:0", X), native.zeros("cpu:0", X.shape, X.dtype)
    queue.call(model, [first], [second])
    queue.call(model, [second], [first]).wait()
    np.testing.assert_array_equal(first.numpy(), X + 2)


def test_on_a_queue_an_output_needs_its_true_shape(native):
    model, queue, x = native.model("nonzero"), native.queue("cpu:0"), native.upload("cpu:0", X)
    right, wrong = (native.zeros("cpu:0", [1, found], np.int64) for found in (2, 3))
    queue.call(model, [x], [right]).wait()
    assert right.numpy().tolist() == [[1, 3]]
    with pytest.raises(shunter.Error, match="3"):
        queue.call(model, [x], [wrong]).wait()


def test_statistics_leave_out_native_calls(native, grpc):
    before = statistics(grpc, "add_sub").inference_count
    native.model("add_sub")(A, B)
    infer(grpc, "add_sub", OPERANDS)
    assert statistics(grpc, "add_sub").inference_count == before + len(A)


@pytest.mark.parametrize("packed", [False, True], ids=["as it is", "packed"])
def test_the_program_runs_an_onnx_file(cli, file, tmp_path, packed):
    if packed:
        cli("pack", file, "-o", "adds.shunt")
        file.unlink()
        assert "x" in cli("inspect", "adds.shunt")
    np.save(tmp_path / "x.npy", X)
    cli("run", "adds.shunt" if packed else file, "--input", "x=x.npy", "--output-dir", "out")
    np.testing.assert_array_equal(np.load(tmp_path / "out/y.npy"), X + 1)


def test_a_published_module_is_version_1_of_its_name(client, grpc, published):
    metadata = grpc.get_model_metadata(published)
    assert (metadata.versions, metadata.inputs[0].shape) == (["1"], [-1])
    np.testing.assert_array_equal(call(client, published, X, model_version="1"), 2 * X)
    with rejected("2"):
        call(client, published, X, model_version="2")


def test_an_entry_point_is_named_after_a_colon(client, published):
    result = infer(client, f"{published}:swap", {"a": np.array(1), "self": np.array(2)})
    assert [result.as_numpy(name).item() for name in ("first", "second")] == [2, 1]
    with rejected("absent"):
        call(client, f"{published}:absent", X)


def test_kserve_follows_a_name_as_it_is_loaded_and_unloaded(server, grpc, file, name):
    with shunter.connect(server.address) as native:
        for amount in (1, 2):
            file.write_bytes(onnx_models.adds(amount).SerializeToString())
            native.load(file, name=name)
            np.testing.assert_array_equal(call(grpc, name, X), X + amount)
            native.unload(name)
            assert not grpc.is_model_ready(name)
