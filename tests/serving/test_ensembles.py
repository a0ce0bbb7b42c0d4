"""Ensembles pass tensors from model to model within the daemon."""

import numpy as np
import pytest
import shunter
from tritonclient.grpc import InferRequestedOutput

from tests.serving.catalogue import ADD_SUB_SIGNATURE, OPERANDS, A, B
from tests.serving.configs import ensemble, link, step, tensor, x_to_y
from tests.serving.gate import FAILS, FAILURE_CODE, rows
from tests.support import perf_analyzer
from tests.support.errors import fails
from tests.support.kserve import call, infer, rejected, statistics, why_unavailable
from tests.support.onnx_models import adds, parse

X = np.array([1, 2], np.float32)
DOUBLES = parse("(float[n] x) => (float[n] y) { y = Add(x, x) }")


@pytest.fixture
def chain(deploy):
    """Adds 1 and then doubles. Its steps are listed in the other order."""
    first, second = deploy(adds(1), suffix="add"), deploy(DOUBLES, suffix="double")
    return deploy(None, ensemble(link(second, "between", "y"), link(first, "x", "between")))


@pytest.fixture
def diamond(deploy):
    """Applies add_sub to its own outputs, which doubles both inputs."""
    steps = (
        step("add_sub", {"a": "a", "b": "b"}, {"sum": "s", "difference": "d"}),
        step("add_sub", {"a": "s", "b": "d"}, {"sum": "sum"}),
        step("add_sub", {"a": "s", "b": "d"}, {"difference": "difference"}),
    )
    return deploy(None, ensemble(*steps, signature=ADD_SUB_SIGNATURE))


def test_steps_run_in_the_order_that_their_tensors_need(client, chain):
    assert call(client, chain, X).tolist() == [4, 6]


def test_intermediates_are_not_visible(grpc, chain):
    metadata = grpc.get_model_metadata(chain)
    assert (metadata.platform, [each.name for each in metadata.outputs]) == ("ensemble", ["y"])
    with rejected("between"):
        call(grpc, chain, X, outputs=[InferRequestedOutput("between")])


def test_a_call_is_counted_for_the_ensemble_and_for_each_step(grpc, chain):
    call(grpc, chain, X)
    for model in (chain, f"{chain}add", f"{chain}double"):
        assert statistics(grpc, model).inference_stats.success.count == 1


def test_a_tensor_may_feed_several_steps(grpc, diamond):
    result = infer(grpc, diamond, OPERANDS)
    np.testing.assert_array_equal(result.as_numpy("sum"), 2 * A)
    np.testing.assert_array_equal(result.as_numpy("difference"), 2 * B)


def test_one_of_several_outputs_may_be_asked_for(grpc, diamond):
    result = infer(grpc, diamond, OPERANDS, outputs=[InferRequestedOutput("difference")])
    assert [each.name for each in result.get_response().outputs] == ["difference"]
    np.testing.assert_array_equal(result.as_numpy("difference"), 2 * B)


@pytest.mark.skipif(not perf_analyzer.PROGRAM, reason=perf_analyzer.WHY_MISSING)
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_perf_analyzer_measures_an_ensemble(server, diamond, protocol):
    report = perf_analyzer.profile(server, diamond, "--request-count", 20, protocol=protocol)
    assert report["Inferences/Second"] > 0


def test_an_ensemble_may_be_a_step(grpc, deploy, chain):
    twice = deploy(None, ensemble(link(chain, "x", "t"), link(chain, "t", "y")), suffix="outer")
    assert call(grpc, twice, X).tolist() == [10, 14]


def test_strings_pass_between_steps(grpc, deploy):
    steps = link("exclaims", "x", "t"), link("exclaims", "t", "y")
    model = deploy(None, ensemble(*steps, signature=x_to_y("STRING")))
    assert call(grpc, model, np.array([b"go"], object)).tolist() == [b"go!!"]


def test_a_shape_that_depends_on_the_data_passes_between_steps(grpc, deploy):
    negates = deploy(parse("(int64[1, n] x) => (int64[1, n] y) { y = Neg(x) }"), suffix="negate")
    signature = tensor("input", "x") + tensor("output", "y", "INT64", "1, -1")
    steps = link("nonzero", "x", "t"), link(negates, "t", "y")
    model = deploy(None, ensemble(*steps, signature=signature))
    assert call(grpc, model, np.array([0, 1, 0, 1], np.float32)).tolist() == [[-1, -3]]


def test_a_step_uses_the_version_that_it_names(grpc, deploy):
    both = deploy({1: adds(1), 2: adds(20)}, "version_policy { all {} }", suffix="step")
    model = deploy(None, ensemble(link(both, "x", "t", version=1), link(both, "t", "y")))
    assert call(grpc, model, X).tolist() == [22, 23]


def test_a_step_follows_its_models_new_version(grpc, deploy, chain):
    deploy({2: adds(10)}, suffix="add")
    assert call(grpc, chain, X).tolist() == [22, 24]


def test_a_failing_step_fails_the_call_and_stops_those_after_it(grpc, gate, deploy):
    steps = link("gate", "x", "t"), link("gate", "t", "u"), link("gate", "u", "y")
    model = deploy(None, ensemble(*steps, signature=x_to_y("INT32", "1", 8)))
    with rejected("gate", str(FAILURE_CODE)):
        call(grpc, model, rows(FAILS - 1))
    assert gate.batches() == [[FAILS - 1], [FAILS]]
    assert call(grpc, model, rows(1)) == 4


def test_loading_an_ensemble_loads_its_steps_and_unloading_can_drop_them(
    grpc, repository, deploy, name
):
    repository.add(f"{name}step", adds(1))
    model = deploy(None, ensemble(link(f"{name}step", "x", "y")))
    assert call(grpc, model, X).tolist() == [2, 3]
    grpc.unload_model(model, unload_dependents=True)
    assert not grpc.is_model_ready(f"{name}step")


def test_a_step_that_has_been_unloaded_is_named(grpc, chain):
    grpc.unload_model(f"{chain}double")
    with rejected(f"{chain}double"):
        call(grpc, chain, X)


def test_the_native_api_has_no_ensembles(server, chain):
    with shunter.connect(server.address) as native, fails("NOT_FOUND", chain):
        native.model(chain)


@pytest.mark.parametrize(
    ("steps", "mention"),
    [
        pytest.param([link("absent", "x", "y")], "absent", id="missing model"),
        pytest.param([link("identity_FP32", "x", "y", 37)], "37", id="missing version"),
        pytest.param([link("identity_FP32", "orphan", "y")], "orphan", id="tensor never made"),
        pytest.param([link("identity_FP32", "x", "t")], "y", id="output never made"),
        pytest.param([link("identity_FP32", "x", "y")] * 2, "y", id="tensor made twice"),
        pytest.param([link("identity_INT32", "x", "y")], "INT32", id="wrong type"),
        pytest.param(
            [step("identity_FP32", {"stranger": "x"}, {"y": "y"})], "stranger", id="unknown input"
        ),
        pytest.param(
            [link("identity_FP32", *ends) for ends in (("p", "q"), ("q", "p"), ("x", "y"))],
            "cycle",
            id="cycle of tensors",
        ),
    ],
)
def test_a_bad_ensemble_is_refused_with_its_cause(grpc, deploy, name, steps, mention):
    with rejected(mention):
        deploy(None, ensemble(*steps))
    assert mention in why_unavailable(grpc, name)


def test_at_the_start_ensembles_follow_their_steps_and_cycles_are_named(own_repository, launch):
    links = {"a": "b", "b": "z", "ping": "pong", "pong": "ping", "selfish": "selfish"}
    for model, inner in links.items():
        own_repository.add(model, None, ensemble(link(inner, "x", "y")))
    own_repository.add("z", adds(1))
    _, client = launch()
    assert call(client, "a", X).tolist() == [2, 3]
    for model in ("ping", "pong", "selfish"):
        assert links[model] in why_unavailable(client, model)


def test_a_step_can_name_version_zero(grpc, deploy):
    both = deploy({0: adds(1), 1: adds(2)}, "version_policy { all {} }", suffix="step")
    assert call(grpc, deploy(None, ensemble(link(both, "x", "y", version=0))), X).tolist() == [2, 3]
