"""ONNX models through the CUDA provider."""

import os

import numpy as np
import pytest
import shunter

from tests.serving.catalogue import ADD_SUB_SIGNATURE, OPERANDS, A, B, assert_sum_and_difference
from tests.support import onnx_models
from tests.support.card import needs_stand_in
from tests.support.daemon import Daemon
from tests.support.errors import fails
from tests.support.kserve import call, infer, rejected, start

X = np.array([0, 5, 0, 7], np.float32)


@pytest.fixture
def native(server, monkeypatch):
    # A local client would open the driver too, which may be a stand-in.
    monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with shunter.connect(server.address) as client:
        yield client


@pytest.mark.parametrize(
    ("config", "devices"),
    [
        ("", ("cuda:0",)),
        ("instance_group { kind: KIND_GPU count: 2 gpus: 0 }", ("cuda:0",)),
        ("instance_group { kind: KIND_CPU }", ("cpu:0",)),
        ("instance_group [{ kind: KIND_CPU }, { gpus: 0 }]", ("cpu:0", "cuda:0")),
    ],
)
def test_a_model_goes_to_the_gpu_unless_its_config_says_otherwise(
    grpc, native, deploy, config, devices
):
    name = deploy(onnx_models.adds(1), config)
    assert native.model(name).info.devices == devices
    for _ in devices:
        np.testing.assert_array_equal(call(grpc, name, X), X + 1)


def test_outputs_of_every_kind_come_back(client):
    assert_sum_and_difference(infer(client, "add_sub", OPERANDS))
    assert call(client, "nonzero", X).tolist() == [[1, 3]]
    assert call(client, "exclaims", np.array([b"a", b""], object)).tolist() == [b"a!", b"!"]
    assert call(client, "gpu", X[:0]).shape == (0,)


@pytest.mark.parametrize("count", [1, 3, 9])
@pytest.mark.parametrize("batching", ["", "dynamic_batching {}"])
def test_calls_at_once_each_get_their_own_answer(grpc, deploy, count, batching):
    config = f"{ADD_SUB_SIGNATURE} {batching} instance_group {{ count: {count} gpus: 0 }}"
    name = deploy(onnx_models.add_sub(), config)
    futures = [start(grpc, name, {"a": A + i, "b": B}) for i in range(64)]
    for i, future in enumerate(futures):
        np.testing.assert_array_equal(future.result().as_numpy("sum"), A + i + B)


def test_an_output_that_is_declared_wrongly_comes_back_as_it_is(grpc, deploy):
    for declared in ("1, n", "1, 1"):
        graph = f"(float[n] x) => (int64[{declared}] y) {{ y = NonZero(x) }}"
        assert call(grpc, deploy(onnx_models.parse(graph)), X).tolist() == [[1, 3]]


def test_a_run_that_fails_costs_only_its_call(grpc):
    with rejected("Reshape"):
        call(grpc, "negates_pairs", X[:3])
    np.testing.assert_array_equal(call(grpc, "negates_pairs", X), -X)


def test_a_queue_runs_models_between_copies_on_the_gpus_buffers(native):
    model, queue = native.model("gpu"), native.queue("cuda:0")
    x = native.upload("cuda:0", X)
    y = native.zeros("cuda:0", X.shape, X.dtype)
    for _ in range(5):
        queue.call(model, [x], [y])
        last = queue.copy(y.buffer, x.buffer)
    last.wait()
    np.testing.assert_array_equal(x.numpy(), X + 5)


def test_work_that_waits_on_a_failed_run_does_not_start(native):
    x, y = (native.upload("cuda:0", X[:3]) for _ in range(2))
    untouched, done = native.upload("cuda:0", X), native.timeline()
    waiter = native.queue("cuda:0").fill(untouched.buffer, 0, wait=[(done, 1)])
    native.queue("cuda:0").call(native.model("negates_pairs"), [x], [y], signal=[(done, 1)])
    with fails("ABORTED", "Reshape"):
        waiter.wait()
    np.testing.assert_array_equal(untouched.numpy(), X)


@pytest.mark.parametrize("old", [False, pytest.param(True, marks=needs_stand_in)])
def test_without_a_recent_provider_models_stay_on_the_cpu(
    own_repository, card, tmp_path, monkeypatch, old
):
    monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    own_repository.add("model", onnx_models.adds(1), "instance_group { kind: KIND_GPU }")
    for_cpu = {"SHUNTER_ONNXRUNTIME": os.environ["SHUNTER_ONNXRUNTIME"]}
    env = card.env | ({"STAND_IN_RELEASE": "1.24.2"} if old else for_cpu)
    with (
        Daemon(tmp_path / "daemon", own_repository.flags, env) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        assert "KIND_GPU (it runs on cpu:0)" in daemon.log
        np.testing.assert_array_equal(client.model("model")(X), X + 1)
        with fails("FAILED_PRECONDITION", "onnxruntime-gpu"):
            client.model("model").using(device="cuda:0")(X)
