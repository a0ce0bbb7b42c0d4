"""The daemon is told to stop, is killed or runs out of disk, while it has work."""

import itertools
import mmap
import os
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import shunter

from tests.fault.test_deaths import has_ended
from tests.serving.gate import Gate, rows
from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails
from tests.support.kserve import call, grpc_client, http_client, rejected
from tests.support.repository import Repository

# The gate's kernel writes to a file.
FLAGS = ["--devices", "cpu", "--no-sandbox", "--drain", "3600"]
TWICE = """
platform: "ensemble"
input { name: "x" data_type: TYPE_INT32 dims: [-1, 1] }
output { name: "y" data_type: TYPE_INT32 dims: [-1, 1] }
ensemble_scheduling {
  step { model_name: "gate" model_version: -1
    input_map { key: "x" value: "x" } output_map { key: "y" value: "half" } }
  step { model_name: "gate" model_version: -1
    input_map { key: "x" value: "half" } output_map { key: "y" value: "y" } }
}
"""


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture
def daemon(tmp_path, gate):
    repository = Repository(tmp_path / "models")
    repository.add("gate", gate.module)
    repository.add("twice", None, TWICE)
    with Daemon(tmp_path / "daemon", FLAGS + repository.flags) as daemon:
        yield daemon


def by_kserve(make_client, daemon, x):
    with make_client(daemon) as client:
        return call(client, "twice", x) - 1


def by_library(daemon, x):
    with shunter.connect(daemon.address) as client:
        return client.model("gate")(x)


ROUTES = {
    "kserve": lambda daemon, x: by_kserve(grpc_client, daemon, x),
    "rest": lambda daemon, x: by_kserve(http_client, daemon, x),
    "grpc": by_library,
    "local": by_library,
}


def terminate(daemon):
    os.kill(daemon.pid, signal.SIGTERM)
    eventually(lambda: daemon.get("/readyz")[0] == 503)


def health(daemon):
    with grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:
        answer = channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60)
    return {b"\x08\x01": "serving", b"\x08\x02": "not serving"}[answer]


@pytest.mark.parametrize("route", ROUTES)
def test_a_stop_finishes_accepted_calls_and_refuses_new_ones(daemon, gate, route, monkeypatch):
    monkeypatch.setenv("SHUNTER_TRANSPORT", route)
    assert health(daemon) == "serving"
    with ThreadPoolExecutor(1) as threads:
        with gate.closed() as ticket:
            accepted = threads.submit(ROUTES[route], daemon, rows(ticket))
            gate.await_entry(ticket)
            terminate(daemon)
            eventually(lambda: health(daemon) == "not serving")
            assert daemon.get("/healthz")[0] == 200
            for make_client in (grpc_client, http_client):
                with rejected("shutting down"):
                    by_kserve(make_client, daemon, rows(1))
            with shunter.connect(daemon.address) as late:
                with fails("UNAVAILABLE", "shutting down"):
                    late.model("gate")(rows(1))
                with fails("UNAVAILABLE", "shutting down"):
                    late.load(gate.module, name="late")
        assert accepted.result().tolist() == [[ticket + 1]]
    daemon.wait()
    assert not daemon.socket_path.exists()


def test_a_stop_among_busy_clients_gives_each_its_answer_or_unavailable(daemon):
    answered = Counter()

    def work(address):
        with pytest.raises(shunter.Error) as ending:
            for number in itertools.count():
                with shunter.connect(address) as client:
                    assert client.model("gate")(rows(number)).item() == number + 1
                answered[address] += 1
        return ending.value

    addresses = [daemon.address, daemon.unix_address]
    with ThreadPoolExecutor(6) as threads:
        endings = threads.map(work, addresses * 3)
        try:
            eventually(lambda: all(answered[address] >= 10 for address in addresses))
        finally:
            daemon.stop()
        assert not [error for error in endings if error.code.name != "UNAVAILABLE"]


def test_a_stop_finishes_an_accepted_load_with_its_steps_and_warm_ups(tmp_path, gate):
    repository, ticket = Repository(tmp_path / "models"), gate.ticket()
    warmup = """model_warmup { name: "w" count: 2
      inputs { key: "x" value { data_type: TYPE_INT32 dims: [1, 1] input_data_file: "x" } } }"""
    for name in ("gate", "later"):
        repository.add(name, gate.module, warmup, {"warmup/x": rows(ticket).tobytes()})
    repository.add("twice", None, TWICE.replace("gate", "later", 1))
    flags = [*FLAGS, *repository.flags, "--model-control-mode", "explicit"]
    with (
        Daemon(tmp_path / "daemon", flags) as daemon,
        grpc_client(daemon) as triton,
        ThreadPoolExecutor(1) as threads,
    ):
        with gate.closed(ticket):
            accepted = threads.submit(triton.load_model, "twice")
            gate.await_entry(ticket)
            terminate(daemon)
            for late in (triton.load_model, triton.unload_model):
                with rejected("shutting down"):
                    late("later")
        accepted.result()
        daemon.wait()
        assert gate.batches().count([ticket]) == 4


def test_a_second_signal_ends_the_drain(daemon, gate):
    with ThreadPoolExecutor(1) as threads, gate.closed() as ticket:
        stuck = threads.submit(by_library, daemon, rows(ticket))
        gate.await_entry(ticket)
        terminate(daemon)
        daemon.stop()
        with fails("UNAVAILABLE"):
            stuck.result()


def test_idle_clients_do_not_hold_up_a_stop(daemon):
    with shunter.connect(daemon.address) as client, grpc_client(daemon) as triton:
        assert client.model("gate")(rows(1)).item() == call(triton, "gate", rows(1)).item() == 2
        daemon.stop()


@pytest.mark.parametrize("ending", [Daemon.stop, Daemon.kill])
def test_no_domains_worker_outlives_the_front(tmp_path, ending):
    tenants, workers = {"alice": {}, "bob": {"domain": "lab"}}, []
    with Daemon(tmp_path, ["--devices", "cpu"], tenants=tenants, config="[domains.lab]") as daemon:
        for tenant in tenants:
            with shunter.connect(daemon.address, token=daemon.token(tenant)) as client:
                workers += [device.worker_pid for device in client.devices()]
        ending(daemon)
        assert len(set(workers)) >= 2
        eventually(lambda: all(map(has_ended, workers)))


def test_a_full_disk_fails_only_the_load(tmp_path, sample_module, gate):
    state, x = tmp_path / "state", np.arange(4, dtype=np.float32)
    state.mkdir()
    script = 'mount -t tmpfs -o size=8m none "$0" && exec "$@"'
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(state)]
    if subprocess.run([*small_disk, "true"], capture_output=True).returncode != 0:
        pytest.skip("a small disk takes a user namespace, which this machine does not allow")
    with (
        Daemon(tmp_path, ["--devices", "cpu"], launcher=small_disk) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        model = client.load(sample_module, name="model")
        disk = Path(f"/proc/{daemon.pid}/root{state}")
        with pytest.raises(OSError, match="No space"):
            (disk / "ballast").write_bytes(bytes(9 << 20))
        # From no room at all, to room for the upload but not for its name.
        pages = -(-gate.module.stat().st_size // mmap.PAGESIZE)
        full = (disk / "ballast").stat().st_size
        for free in (0, pages - 1, pages):
            os.truncate(disk / "ballast", full - free * mmap.PAGESIZE)
            with fails("RESOURCE_EXHAUSTED", "No space"):
                client.load(gate.module, name="model")
            eventually(lambda: len([*disk.glob("uploads/*"), *disk.glob("modules/*")]) == 1)
            assert [path.name for path in (disk / "names").iterdir()] == ["model"]
            np.testing.assert_array_equal(client.model("model")(x), 2 * x)
            assert daemon.get("/readyz")[0] == 200
        (disk / "ballast").unlink()
        client.load(gate.module, name="other")
        np.testing.assert_array_equal(model(x), 2 * x)
