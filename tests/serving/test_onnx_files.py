"""What an ONNX file may hold: external data, odd names and types that KServe lacks."""

import subprocess

import numpy as np
import pytest
import shunter
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import set_external_data

from tests.support.errors import fails
from tests.support.kserve import call, infer, rejected
from tests.support.onnx_models import adds, identity, parse

X = np.zeros(4, np.float32)
WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4)


def external(name, row, location):
    """A tensor that is one row of a file that holds WEIGHTS."""
    tensor = numpy_helper.from_array(WEIGHTS[row], name)
    set_external_data(tensor, location, row * WEIGHTS[0].nbytes, WEIGHTS[0].nbytes)
    tensor.ClearField("raw_data")
    return tensor


def with_external_data(location):
    """Adds row 0 of WEIGHTS, and from a subgraph row 1 if x is positive or else row 2."""
    model = parse("""
        (float[4] x) => (float[4] y) <float zero = {0}> {
          total = ReduceSum<keepdims = 0>(x)
          positive = Greater(total, zero)
          chosen = If(positive) <
            then_branch = first () => (float[4] p) { p = Identity(inner) },
            else_branch = second () => (float[4] q) { q = Constant<value = float[1] {0}>() }>
          partial = Add(x, outer)
          y = Add(partial, chosen)
        }""")
    model.graph.initializer.append(external("outer", 0, location))
    first, second = (attribute.g for attribute in model.graph.node[2].attribute)
    first.initializer.append(external("inner", 1, location))
    second.node[0].attribute[0].t.CopyFrom(external("", 2, location))
    return model.SerializeToString()


def assert_adds_weights(model):
    np.testing.assert_array_equal(model(X + 1), 1 + WEIGHTS[0] + WEIGHTS[1])
    np.testing.assert_array_equal(model(X), WEIGHTS[0] + WEIGHTS[2])


@pytest.mark.parametrize(
    ("file", "folder", "location"),
    [
        ("NAME/1/model.onnx", "NAME/1/", "model.onnx_data"),
        ("NAME/1/model.onnx", "NAME/1/", "parts/weights.bin"),
        ("NAME/1/model.onnx/model.onnx", "NAME/1/model.onnx/", "weights.bin"),
        ("NAME/model.onnx", "NAME/", "weights.bin"),
        ("NAME.onnx", "", "NAME.onnx.data"),
    ],
)
def test_external_data_works_in_every_layout(grpc, repository, name, file, folder, location):
    location = location.replace("NAME", name)
    repository.write(file.replace("NAME", name), with_external_data(location))
    repository.write(folder.replace("NAME", name) + location, WEIGHTS.tobytes())
    grpc.load_model(name)
    assert_adds_weights(lambda x: call(grpc, name, x))


def test_a_native_load_needs_the_external_data_packed(server, tmp_path):
    (tmp_path / "model.onnx").write_bytes(with_external_data("weights.bin"))
    (tmp_path / "weights.bin").write_bytes(WEIGHTS.tobytes())
    with shunter.connect(server.address) as native:
        with fails("INVALID_ARGUMENT", "weights.bin", "shunter pack"):
            native.load(tmp_path / "model.onnx")
        subprocess.run(["shunter", "pack", "model.onnx", "-o", "m.shunt"], cwd=tmp_path, check=True)
        (tmp_path / "weights.bin").unlink()
        assert_adds_weights(native.load(tmp_path / "m.shunt"))


@pytest.mark.parametrize("location", ["../weights.bin", "parts/../../weights.bin", "absolute"])
def test_external_data_outside_the_models_folder_is_refused(grpc, repository, name, location):
    if location == "absolute":
        location = str(repository.path / name / "weights.bin")
    repository.write(f"{name}/weights.bin", WEIGHTS.tobytes())
    repository.write(f"{name}/1/parts/empty", b"")
    repository.write(f"{name}/1/model.onnx", with_external_data(location))
    with rejected(location):
        grpc.load_model(name)


def test_missing_or_half_copied_external_data_is_refused_until_it_is_whole(grpc, repository, name):
    repository.write(f"{name}/1/model.onnx", with_external_data("weights.bin"))
    with rejected("weights.bin"):
        grpc.load_model(name)
    repository.write(f"{name}/1/weights.bin", WEIGHTS.tobytes()[:24])
    with rejected("weights.bin"):
        grpc.load_model(name)
    repository.write(f"{name}/1/weights.bin", WEIGHTS.tobytes())
    grpc.load_model(name)
    assert_adds_weights(lambda x: call(grpc, name, x))


def test_tensors_keep_the_names_that_exporters_give_them(client, deploy):
    model = identity()
    given, made = "serving_default/input:0", "/encoder/layer.0/Ausgabe ü"
    model.graph.input[0].name = model.graph.node[0].input[0] = given
    model.graph.output[0].name = model.graph.node[0].output[0] = made
    assert infer(client, deploy(model), {given: X + 1}).as_numpy(made).tolist() == [1] * 4


def test_an_input_that_has_an_initializer_need_not_be_given(grpc, deploy):
    model = adds(5)
    model.graph.input.append(helper.make_tensor_value_info("amount", TensorProto.FLOAT, []))
    assert call(grpc, deploy(model), X).tolist() == [5] * 4


@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 3)])
def test_a_tensor_that_declares_no_rank_takes_any(grpc, deploy, shape):
    model = identity()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    x = np.ones(shape, np.float32)
    np.testing.assert_array_equal(call(grpc, deploy(model), x), x, strict=True)


def test_an_output_may_differ_from_the_shape_that_its_axis_names_suggest(grpc, deploy):
    model = deploy(parse("(float[n] x) => (float[n] y) { y = Concat<axis = 0>(x, x) }"))
    assert call(grpc, model, X + 1).tolist() == [1] * 8


def test_a_model_may_have_no_inputs(client, deploy):
    model = deploy(parse("() => (int64[2] y) { y = Constant<value = int64[2] {4, 5}>() }"))
    assert infer(client, model, {}).as_numpy("y").tolist() == [4, 5]


@pytest.mark.parametrize(
    "kind",
    ["float8e4m3fn[n]", "int4[n]", "seq(float[n])", "map(int64, float)", "optional(float[n])"],
)
def test_an_input_of_a_type_that_kserve_lacks_is_refused_by_name(deploy, kind):
    with rejected("awkward"):
        deploy(parse(f"(float[n] x, {kind} awkward) => (float[n] y) {{ y = Identity(x) }}"))


@pytest.mark.parametrize(
    ("kind", "node"),
    [
        ("seq(float[n])", "SequenceConstruct(x)"),
        ("float8e4m3fn[n]", f"Cast<to = {TensorProto.FLOAT8E4M3FN}>(x)"),
    ],
)
def test_an_output_of_a_type_that_kserve_lacks_is_left_out(grpc, deploy, kind, node):
    graph = f"(float[n] x) => ({kind} awkward, float[n] y) {{ awkward = {node}  y = Neg(x) }}"
    model = deploy(parse(graph))
    assert [each.name for each in grpc.get_model_metadata(model).outputs] == ["y"]
    assert call(grpc, model, X + 1).tolist() == [-1] * 4
