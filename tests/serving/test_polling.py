"""By default a server follows its repository as the files change."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.serving.configs import ensemble, gated, link, x_to_y
from tests.serving.gate import rows
from tests.support.daemon import Daemon, eventually
from tests.support.kserve import call, infer, rejected, why_unavailable
from tests.support.onnx_models import adds
from tests.support.repository import Repository

X = np.zeros(1, np.float32)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return Repository(tmp_path_factory.mktemp("polled") / "models")


@pytest.fixture(scope="module")
def server(repository):
    flags = ["--devices", "cpu", "--no-sandbox", *repository.flags]  # For the gate.
    with Daemon(repository.path.parent / "daemon", flags) as daemon:
        yield daemon


def answering_version(client, model):
    return infer(client, model, {"x": rows(1)}).get_response().model_version


def test_added_changed_and_removed_files_take_effect(grpc, repository, deploy, name):
    changed, configured, removed = (deploy(adds(1), suffix=each) for each in "abc")
    repository.add(changed, adds(2))
    repository.write(f"{configured}/config.pbtxt", x_to_y(dims="3"))
    repository.remove(removed)
    repository.write(f"{name}.onnx", adds(3).SerializeToString())
    eventually(lambda: call(grpc, changed, X) == 2)
    eventually(lambda: grpc.get_model_config(configured).config.input[0].dims == [3])
    eventually(lambda: not grpc.is_model_ready(removed))
    eventually(lambda: grpc.is_model_ready(name))
    assert call(grpc, name, X) == 3


def test_no_request_fails_while_a_new_version_takes_over(grpc, repository, deploy):
    model, over = deploy(adds(1)), threading.Event()

    def call_until_replaced():
        seen = [call(grpc, model, X).item()]
        while seen[-1] != 2 and not over.is_set():
            seen.append(call(grpc, model, X).item())
        return set(seen)

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call_until_replaced) for _ in range(2)]
        try:
            repository.add(model, {2: adds(2)})
            eventually(lambda: not grpc.is_model_ready(model, "1"))
        finally:
            over.set()
    assert all(caller.result() <= {1, 2} for caller in callers)
    assert call(grpc, model, X) == 2


def test_a_new_version_takes_no_traffic_until_it_is_warm(grpc, repository, gate, deploy):
    ticket = gate.ticket()
    sample = 'key: "x" value { data_type: TYPE_INT32 dims: [1] input_data_file: "ticket" }'
    warmup = f'model_warmup {{ name: "held" batch_size: 1 inputs {{ {sample} }} }}'
    files = {"warmup/ticket": rows(ticket).tobytes()}
    model = deploy(gate.module, gated(warmup, instances=2), files)
    gate.forget()
    with gate.closed(ticket):
        repository.add(model, {2: gate.module})
        gate.await_entry(ticket)
        assert answering_version(grpc, model) == "1"
        assert not grpc.is_model_ready(model, "2")
    eventually(lambda: answering_version(grpc, model) == "2")


def test_the_old_version_finishes_its_requests(grpc, repository, gate, deploy):
    model = deploy(gate.module)
    with gate.occupying(grpc, model) as running:
        repository.add(model, {2: gate.module})
        eventually(lambda: answering_version(grpc, model) == "2")
    assert running.result().get_response().model_version == "1"


def test_a_half_copied_version_is_explained_and_loads_once_it_is_whole(grpc, repository, deploy):
    model, whole = deploy(adds(1)), adds(2).SerializeToString()
    repository.write(f"{model}/2/model.onnx", whole[:40])
    eventually(lambda: "model.onnx" in why_unavailable(grpc, model))
    assert call(grpc, model, X) == 1
    with (repository.path / model / "2/model.onnx").open("ab") as file:
        file.write(whole[40:])
    eventually(lambda: call(grpc, model, X) == 2)


def test_an_unloaded_model_stays_unloaded(grpc, repository, deploy, name):
    model = deploy(adds(1), suffix="a")
    grpc.unload_model(model)
    repository.add(model, {2: adds(2)})
    # Once this serves, a poll has seen the new version too.
    repository.add(f"{name}b", adds(1))
    eventually(lambda: grpc.is_model_ready(f"{name}b"))
    assert not grpc.is_model_ready(model)
    grpc.load_model(model)
    assert call(grpc, model, X) == 2


def test_an_ensemble_serves_once_its_missing_step_arrives(grpc, repository, name):
    repository.add(name, None, ensemble(link(f"{name}late", "x", "y")))
    eventually(lambda: f"{name}late" in why_unavailable(grpc, name))
    repository.add(f"{name}late", adds(1))
    eventually(lambda: grpc.is_model_ready(name))
    assert call(grpc, name, X) == 1


def test_a_refused_configuration_does_not_stop_the_polling(grpc, repository, deploy):
    model = deploy(adds(1))
    with rejected("max_batch_size"):
        grpc.load_model(model, config='{"max_batch_size": -1}')
    repository.add(model, {2: adds(2)})
    eventually(lambda: call(grpc, model, X) == 2)


def test_a_broken_version_takes_no_working_ones_place(grpc, repository, deploy):
    model = deploy({1: adds(1), 2: adds(2)}, "version_policy { latest { num_versions: 2 } }")
    repository.write(f"{model}/3/model.onnx", b"junk")
    eventually(lambda: why_unavailable(grpc, model))
    assert grpc.get_model_metadata(model).versions == ["1", "2"]


def test_steps_stay_while_another_ensemble_uses_them_and_come_back_with_it(grpc, deploy):
    step = deploy(adds(1), suffix="step")
    first, second = (deploy(None, ensemble(link(step, "x", "y")), suffix=each) for each in "ab")
    grpc.unload_model(first, unload_dependents=True)
    assert call(grpc, second, X) == 1
    grpc.unload_model(second, unload_dependents=True)
    assert not grpc.is_model_ready(step)
    grpc.load_model(first)
    assert call(grpc, first, X) == 1
