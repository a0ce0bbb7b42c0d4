"""One model or request must not harm another."""

import numpy as np
import pytest
import shunter
from tritonclient.utils import InferenceServerException

from tests.serving.configs import ensemble, link, x_to_y
from tests.support import onnx_models
from tests.support.daemon import eventually
from tests.support.kserve import api_of, call, infer, tensors, why_unavailable
from tests.support.modules import pack

X = np.zeros(1, np.float32)
RESTARTS = 'shunter_worker_restarts_total{device="cpu:0"}'
WARMUP = """model_warmup { name: "zeros"
  inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 zero_data: true } } }"""


@pytest.fixture(scope="module")
def crasher(tmp_path_factory):
    manifest = """
      name: "crasher"
      kernels { name: "crash" code { data { file: "crash.c" } } }
      entry_points {
        name: "forward"
        inputs { name: "x" type: F32 shape: "1" }
        outputs { name: "y" type: F32 shape: "1" }
        programs { targets: "cpu" commands { dispatch { kernel: "crash" grid: "1"
          arguments { write { buffer: "y" } } } } }
      }"""
    source = "#include <shunter/abi.h>\nSHUNTER_KERNEL(crash) { (void)call; __builtin_trap(); }"
    return pack(tmp_path_factory.mktemp("crasher"), manifest, {"crash.c": source})


def test_an_output_that_is_never_written_holds_no_earlier_calls_data(grpc, deploy):
    product = onnx_models.parse(
        "(uint8[n, k] a, uint8[k, m] b) => (int32[n, m] y) { y = MatMulInteger(a, b) }"
    )
    earlier, model = deploy(onnx_models.identity(), suffix="a"), deploy(product, suffix="b")
    call(grpc, earlier, np.full(64, 12345, np.float32))
    empty = {"a": np.zeros((2, 0), np.uint8), "b": np.zeros((0, 3), np.uint8)}
    assert infer(grpc, model, empty).as_numpy("y").tolist() == [[0, 0, 0], [0, 0, 0]]


def test_models_after_one_that_kills_the_worker_still_load(own_repository, launch, crasher):
    own_repository.add("a", crasher, WARMUP)
    own_repository.add("b", onnx_models.adds(1))
    _, client = launch("--model-control-mode", "none")
    assert "zeros" in why_unavailable(client, "a")
    assert call(client, "b", X) == 1


def test_a_quarantined_model_is_not_ready_and_the_server_is(own_repository, launch, crasher):
    own_repository.add("a", crasher)
    own_repository.add("b", onnx_models.adds(1))
    _, client = launch("--model-control-mode", "none")
    for cause in ("signal", "signal", "quarantined"):
        assert client.is_model_ready("a") == (cause != "quarantined")
        with pytest.raises(InferenceServerException, match=cause):
            call(client, "a", X)
        assert call(client, "b", X) == 1
    assert client.is_server_ready() and client.is_model_ready("b")


def test_an_ensemble_whose_warmup_kills_the_worker_is_tried_only_twice(
    own_repository, launch, crasher
):
    own_repository.add("step", crasher)
    own_repository.add("whole", None, ensemble(link("step", "x", "y")) + WARMUP)
    daemon, client = launch()
    # Each of these takes two polls to load.
    for name in ("first", "second"):
        own_repository.add(name, onnx_models.adds(1), x_to_y())
        eventually(lambda name=name: client.is_model_ready(name))
    assert daemon.metrics()[RESTARTS] == 2


def test_a_local_client_gets_the_outputs_that_a_new_version_adds(server, grpc, repository, deploy):
    name = deploy(onnx_models.adds(1))
    more = onnx_models.parse("(float[n] x) => (float[n] z, float[n] y) { y = Neg(x) z = Abs(x) }")
    with shunter.connect(server.address) as client:
        model = client.model(name)
        assert list(model.invoke({"x": X})) == ["y"]
        repository.add(name, {2: more})
        grpc.load_model(name)
        assert list(model.invoke({"x": X})) == ["z", "y"]


def test_a_misdeclared_output_costs_a_local_client_one_wasted_run(server, deploy):
    name = deploy(onnx_models.parse("(int64[n] x) => (int64[1, n] y) { y = NonZero(x) }"))
    refused = 'shunter_submissions_total{code="INVALID_ARGUMENT",device="cpu:0"}'
    before = server.metrics().get(refused, 0)
    with shunter.connect(server.address) as client:
        model = client.model(name)
        for _ in range(3):
            assert model(np.array([0, 5, 0])).tolist() == [[1]]
    eventually(lambda: server.metrics()['shunter_pending_requests{device="cpu:0"}'] == 0)
    assert server.metrics()[refused] == before + 1


def test_a_loop_ends_at_its_requests_deadline_however_quick_the_last(grpc, deploy, tmp_path):
    manifest = f"""name: "spin" entry_points {{ name: "forward"
      inputs {{ name: "x" type: BOOL shape: "1" }} outputs {{ name: "y" type: U8 shape: "1" }}
      programs {{ targets: "cpu" commands {{ fill {{ to {{ buffer: "y" }} byte: 7 }} }}
        commands {{ while {{ condition {{ buffer: "x" type: BOOL }} cap: "{2**62}" }} }} }} }}"""
    model = deploy(pack(tmp_path, manifest), "instance_group { count: 1 }")
    for _ in range(30):
        assert call(grpc, model, np.array([False])) == 7
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        grpc.infer(model, tensors(api_of(grpc), {"x": np.array([True])}), client_timeout=0.2)
    # This needs the one instance.
    assert call(grpc, model, np.array([False])) == 7
