"""Which models a server finds and loads, at its start and when it is asked."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shunter

from tests.serving.configs import gated
from tests.serving.gate import rows
from tests.support.daemon import eventually
from tests.support.kserve import call, grpc_client, index, rejected, start, why_unavailable
from tests.support.onnx_models import adds
from tests.support.repository import Repository

X = np.zeros(1, np.float32)
RESTARTS = 'shunter_worker_restarts_total{device="cpu:0"}'


def ready(client):
    models = client.get_model_repository_index().models
    return {each.name for each in models if each.state == "READY"}


def test_every_layout_is_serving_when_the_daemon_says_ready(own_repository, launch, gate):
    onnx_files = {
        "versioned": "versioned/3/model.onnx",
        "in_folder": "in_folder/1/model.onnx/model.onnx",
        "unversioned": "unversioned/model.onnx",
        "bare": "bare.onnx",
        "with.dots-v1.5": "with.dots-v1.5.onnx",
    }
    modules = {"module": "module/1/model.shunt", "bare_module": "bare_module.shunt"}
    for amount, path in enumerate(onnx_files.values()):
        own_repository.write(path, adds(amount).SerializeToString())
    for path in modules.values():
        own_repository.write(path, gate.module.read_bytes())
    for path in ("README.md", ".git/HEAD", "versioned/notes/todo.txt"):
        own_repository.write(path, "not a model")

    _, client = launch()
    assert ready(client) == {*onnx_files, *modules}
    assert [call(client, model, X).item() for model in onnx_files] == [0, 1, 2, 3, 4]
    assert [call(client, model, rows(1)).item() for model in modules] == [2, 2]
    assert [client.get_model_metadata(m).versions for m in ("versioned", "bare")] == [["3"], ["1"]]


def test_several_repositories_serve_together(own_repository, launch, tmp_path):
    other = Repository(tmp_path / "other")
    own_repository.add("first", adds(1))
    other.add("second", adds(2))
    _, client = launch(*other.flags)
    assert [call(client, model, X).item() for model in ("first", "second")] == [1, 2]


def test_a_model_may_be_a_link_to_a_file_elsewhere(own_repository, launch, tmp_path):
    (tmp_path / "blob").write_bytes(adds(1).SerializeToString())
    (own_repository.path / "linked.onnx").symlink_to(tmp_path / "blob")
    assert call(launch()[1], "linked", X) == 1


def test_a_repository_that_does_not_exist_stops_the_start(tmp_path):
    flags = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--socket", "socket"]
    flags += ["--state-dir", "state", "--devices", "cpu", "--model-repository", "absent-folder"]
    result = subprocess.run(
        ["shunterd", *flags], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert result.returncode > 0
    assert "absent-folder" in result.stderr


def test_broken_models_are_explained_and_the_rest_serve(own_repository, launch, gate):
    graph, module = adds(1).SerializeToString(), gate.module.read_bytes()
    unknown = adds(1)
    unknown.graph.node[0].op_type = "Frobnicate"
    broken = {
        "half_onnx": ("1/model.onnx", graph[: len(graph) // 2], "model.onnx"),
        "empty_onnx": ("1/model.onnx", b"", "model.onnx"),
        "half_module": ("1/model.shunt", module[: len(module) // 2], "model.shunt"),
        "unknown_operator": ("1/model.onnx", unknown.SerializeToString(), "Frobnicate"),
        "bad_config": ("config.pbtxt", "max_bach_size: 1", "max_bach_size"),
        "other_format": ("1/model.plan", b"engine", "model.onnx"),
    }
    for model in ("good", "bad_config"):
        own_repository.add(model, adds(1))
    for model, (path, contents, _) in broken.items():
        own_repository.write(f"{model}/{path}", contents)

    daemon, client = launch()
    assert client.is_server_ready()
    assert daemon.get("/readyz")[0] == 200
    assert ready(client) == {"good"}
    assert call(client, "good", X) == 1
    for model, (*_, mention) in broken.items():
        assert mention in why_unavailable(client, model), model
        assert any(model in line and mention in line for line in daemon.log.splitlines()), model
        with rejected(model, mention, code="UNAVAILABLE"):
            call(client, model, X)


def test_without_onnx_runtime_modules_serve_and_onnx_models_say_why_not(
    own_repository, launch, gate, tmp_path
):
    own_repository.add("graph", adds(1))
    own_repository.add("module", gate.module)
    _, client = launch(env={"SHUNTER_ONNXRUNTIME": str(tmp_path / "nowhere")})
    assert ready(client) == {"module"}
    assert "nowhere" in why_unavailable(client, "graph")


@pytest.mark.parametrize(
    ("names", "loaded"), [("", ""), ("a", "a"), ("ac", "ac"), ("*", "abc")], ids=str
)
def test_explicit_mode_starts_with_only_the_models_named(own_repository, launch, names, loaded):
    for model in "abc":
        own_repository.add(model, adds(1))
    flags = [word for each in names for word in ("--load-model", each)]
    _, client = launch("--model-control-mode", "explicit", *flags)
    assert ready(client) == set(loaded)
    assert {each.name for each in client.get_model_repository_index().models} == set("abc")
    client.load_model("b")
    assert call(client, "b", X) == 1


def test_a_model_can_be_loaded_unloaded_and_loaded_again(client, grpc, repository, name):
    repository.add(name, adds(1))
    assert not client.is_model_ready(name)
    for _ in range(2):
        client.load_model(name)
        assert [(each.version, each.state) for each in index(grpc, name)] == [("1", "READY")]
        assert call(client, name, X) == 1
        client.unload_model(name)
        assert name not in ready(grpc)
        with rejected(name):
            call(client, name, X)


def test_loading_an_unknown_model_names_it(client):
    with rejected("absent"):
        client.load_model("absent")


def test_a_load_cannot_name_a_folder_outside_the_repository(grpc, repository, name):
    Repository(repository.path.parent / "outside").add(name, adds(1))
    with rejected(name):
        grpc.load_model(f"../outside/{name}")


def test_loading_again_takes_up_a_changed_file(grpc, deploy):
    deploy(adds(1))
    assert call(grpc, deploy(adds(2)), X) == 2


@pytest.mark.parametrize("path", ["1/model.onnx", "2/model.onnx", "config.pbtxt"])
def test_a_broken_change_leaves_the_old_model_serving(grpc, repository, deploy, path):
    model = deploy(adds(1))
    repository.write(f"{model}/{path}", "broken")
    with rejected(path.split("/")[-1]):
        grpc.load_model(model)
    assert call(grpc, model, X) == 1


def test_overwriting_a_file_in_place_does_not_reach_the_loaded_model(
    grpc, repository, deploy, gate
):
    model = deploy(gate.module)
    (repository.path / model / "1/model.shunt").write_bytes(b"")
    assert call(grpc, model, rows(1)) == 2


def test_unloading_lets_a_running_request_finish(server, grpc, gate, deploy):
    model = deploy(gate.module, gated())
    with (
        grpc_client(server) as other,
        ThreadPoolExecutor(1) as pool,
        gate.occupying(grpc, model) as running,
    ):
        # The unload is free to wait for that request.
        unloading = pool.submit(other.unload_model, model)
        eventually(lambda: not grpc.is_model_ready(model))
        assert not running.done()
    unloading.result()


def test_models_serve_again_after_their_worker_is_killed(own_repository, launch, gate):
    own_repository.add("graph", adds(1))
    own_repository.add("module", gate.module, gated("dynamic_batching {}"))
    daemon, client = launch()
    with shunter.connect(daemon.address) as native, gate.closed() as ticket:
        running = start(client, "module", {"x": rows(ticket)})
        gate.await_entry(ticket)
        os.kill(native.devices()[0].worker_pid, signal.SIGKILL)
        eventually(lambda: daemon.metrics()[RESTARTS] == 1)
    assert running.result().as_numpy("y").tolist() == [[ticket + 1]]
    assert daemon.get("/readyz")[0] == 200
    assert call(client, "graph", X) == 1
    assert call(client, "module", rows(1)) == 2


def test_a_restarted_daemon_serves_what_the_repository_then_holds(own_repository, launch):
    own_repository.add("old", adds(1))
    daemon, _ = launch("--model-control-mode", "none")
    own_repository.remove("old")
    own_repository.add("new", adds(2))
    daemon.restart()
    with grpc_client(daemon) as client:
        assert not client.is_model_ready("old")
        assert call(client, "new", X) == 2
