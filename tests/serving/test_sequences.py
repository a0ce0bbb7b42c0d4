"""KServe's sequences. tests/e2e/test_sequences.py has what they share with Invoke's."""

import contextlib
import uuid

import numpy as np
import pytest
import tritonclient.grpc as api
from tritonclient.utils import shared_memory

from tests.serving.stateful import FAILS, pack_digits
from tests.serving.test_grpc import streaming
from tests.support.daemon import eventually
from tests.support.kserve import call, rejected, tensors
from tests.support.wire import Wire, refused


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    return pack_digits(tmp_path_factory.mktemp("digits"))


@pytest.fixture
def model(deploy, module):
    return deploy(module)


def append(client, model, x, id=0, start=False, end=False):
    options = {"sequence_id": id, "sequence_start": start, "sequence_end": end}
    return call(client, model, np.array([x]), **options).item()


@pytest.mark.parametrize("id", [7, 2**63 - 1, "chat"])
def test_a_sequence_keeps_its_state_until_it_ends(client, model, id):
    assert append(client, model, 1, id, start=True) == 1
    assert append(client, model, 5) == 5
    assert append(client, model, 2, id) == 12
    assert append(client, model, 3, id, end=True) == 123
    with rejected("no sequence", str(id), code="NOT_FOUND"):
        append(client, model, 4, id)


def test_grpc_and_rest_share_ids_but_numbers_strings_and_invoke_do_not(server, grpc, http, model):
    append(grpc, model, 1, 7, start=True), append(grpc, model, 2, "7", start=True)
    assert [append(http, model, 3, 7), append(http, model, 4, "7")] == [13, 24]
    wire = Wire(server.address)
    x = {"name": "x", "type": "I64", "shape": [1], "data": bytes(8)}
    with contextlib.closing(wire.channel), refused("NOT_FOUND", "no sequence"):
        wire.call("Invoke", module=model, inputs=[x], sequence={"id": "7"})


def test_a_state_is_no_output(grpc, model):
    assert [output.name for output in grpc.get_model_metadata(model).outputs] == ["y"]
    with rejected('no output "digits"'):
        call(grpc, model, np.array([1]), outputs=[api.InferRequestedOutput("digits")])


def test_a_negative_id_is_refused(client, model):
    with rejected('"sequence_id" is -1', code="INVALID_ARGUMENT"):
        append(client, model, 1, -1, start=True)


def send(grpc, model, x, id, **options):
    grpc.async_stream_infer(model, tensors(api, {"x": np.array([x])}), sequence_id=id, **options)


def test_a_stream_runs_each_sequence_in_order(grpc, model):
    with streaming(grpc) as receive:
        for x in range(1, 9):
            send(grpc, model, x, 1, sequence_start=x == 1)
            send(grpc, model, 9 - x, "b", sequence_start=x == 1)
    results = [receive()[0].as_numpy("y").item() for _ in range(16)]
    assert results[-2:] == [12345678, 87654321]


def test_calls_behind_a_failure_on_a_stream_do_not_run(grpc, model):
    with streaming(grpc) as receive:
        for x in (1, FAILS, 2):
            send(grpc, model, x, 1, sequence_start=x == 1)
    errors = [receive()[1] for _ in range(3)]
    assert errors[0] is None and "77" in errors[1].message()
    assert "sequence 1 has lost its state" in errors[2].message()


def test_a_slow_read_of_shared_memory_is_not_overtaken(grpc, model, name):
    key, size = f"/shunter-test-{uuid.uuid4().hex}", 2_000_000
    with contextlib.ExitStack() as stack:
        region = shared_memory.create_shared_memory_region(name, key, size)
        stack.callback(shared_memory.destroy_shared_memory_region, region)
        grpc.register_system_shared_memory(name, key, size)
        stack.callback(grpc.unregister_system_shared_memory, name)
        ballast = api.InferInput("ballast", [size], "UINT8")
        ballast.set_shared_memory(name, size)
        inputs = [*tensors(api, {"x": np.array([4])}), ballast]
        with streaming(grpc) as receive:
            send(grpc, model, 1, 1, sequence_start=True)
            grpc.async_stream_infer(f"{model}:swap", inputs, sequence_id=1)
            send(grpc, model, 2, 1)
    assert [receive()[0].as_numpy("y").item() for _ in range(3)] == [1, 0, 42]


def test_an_idle_sequence_ends(launch, own_repository, module):
    config = "sequence_batching { max_sequence_idle_microseconds: 1000 }"
    own_repository.add("brief", module, config)
    own_repository.add("usual", module)
    daemon, grpc = launch()
    append(grpc, "usual", 1, 7, start=True), append(grpc, "brief", 1, 7, start=True)
    eventually(lambda: daemon.metrics()["shunter_sequences"] == 1)
    with rejected("idle too long"):
        append(grpc, "brief", 2, 7)
    assert append(grpc, "usual", 2, 7) == 12
    assert "not honoured" not in daemon.log


@pytest.mark.parametrize(
    ("setting", "mention"),
    [
        ('control_input { name: "start" }', "control_input"),
        ("max_sequence_idle_microseconds: 86400000001", "the limit is 86400000000"),
    ],
)
def test_a_setting_that_cannot_be_honoured_fails_the_load(deploy, module, setting, mention):
    with rejected(mention):
        deploy(module, f"sequence_batching {{ {setting} }}")


def test_an_ensemble_refuses_a_sequence(grpc, deploy, model):
    config = f"""platform: "ensemble"
        input {{ name: "x" data_type: TYPE_INT64 dims: 1 }}
        output {{ name: "y" data_type: TYPE_INT64 dims: 1 }}
        ensemble_scheduling {{ step {{ model_name: "{model}" model_version: -1
          input_map {{ key: "x" value: "x" }} output_map {{ key: "y" value: "y" }} }} }}"""
    ensemble = deploy(None, config, suffix="_ensemble")
    assert append(grpc, ensemble, 3) == 3
    with rejected("an ensemble cannot take a sequence"):
        append(grpc, ensemble, 1, 7, start=True)
