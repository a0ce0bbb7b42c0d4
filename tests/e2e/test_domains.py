"""Trust domains share a front, and nothing behind it."""

import contextlib
import os
import signal

import numpy as np
import pytest
import shunter

from tests.support.card import REAL, Card
from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails
from tests.support.repository import Repository
from tests.support.wire import Wire, refused

X = np.arange(4, dtype=np.float32)
TENANTS = {"alice": {}, "bob": {"domain": "lab"}, "carol": {"domain": "lab"}}
LAB = '[domains.lab]\nmemory-budget = "16MiB"\n'


def connect(daemon, tenant):
    return shunter.connect(daemon.address, token=daemon.token(tenant))


@pytest.fixture
def daemon(tmp_path):
    with Daemon(tmp_path, ["--devices", "cpu"], tenants=TENANTS, config=LAB) as daemon:
        yield daemon


@pytest.fixture
def clients(daemon):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(connect(daemon, tenant)) for tenant in TENANTS]


def worker_of(client):
    return client.devices()[0].worker_pid


def test_each_domain_has_its_own_workers_modules_and_budget(daemon, clients, sample_module):
    alice, bob, carol = clients
    assert worker_of(alice) != worker_of(bob) == worker_of(carol)
    module = bob.load(sample_module, name="sample")
    np.testing.assert_array_equal(module(X), 2 * X)
    np.testing.assert_array_equal(carol.model("sample")(X), 2 * X)
    assert not alice.modules()
    for reference in ("sample", bob.modules()[0].id):
        with fails("NOT_FOUND"):
            alice.model(reference)
    asked = (daemon.request("GET", "/v2/models/sample", daemon.token(name)) for name in TENANTS)
    assert [status for status, _ in asked] == [404, 200, 200]
    assert alice.buffer("cpu:0", 32 << 20).size == 32 << 20
    with fails("RESOURCE_EXHAUSTED", "budget"):
        bob.buffer("cpu:0", 32 << 20)


def test_grants_and_sessions_stay_in_their_domain(daemon, clients):
    alice, bob, carol = clients
    buffer = bob.buffer("cpu:0", 8)
    with fails("NOT_FOUND"):
        alice.accept_buffer(buffer.grant())
    assert carol.accept_buffer(buffer.grant()).size == 8
    with Wire(daemon.address, daemon.token("bob")).session() as session, refused("NOT_FOUND"):
        Wire(daemon.address, daemon.token("alice")).call("CreateTimeline", session=session)


def test_a_crash_is_unseen_in_another_domain(daemon, clients, sample_module):
    alice, bob, _ = clients
    worker, kept, go = worker_of(alice), alice.upload("cpu:0", X), alice.timeline()
    waiting = alice.queue("cpu:0").barrier(wait=[(go, 1)])
    with pytest.raises(shunter.Error, match="signal 11"):
        bob.load(sample_module).using(entry="crash")()
    eventually(
        lambda: daemon.metrics()['shunter_worker_restarts_total{domain="lab",device="cpu:0"}']
    )
    go.signal(1)
    waiting.wait()
    np.testing.assert_array_equal(kept.numpy(), X)
    assert worker_of(alice) == worker
    assert daemon.metrics()['shunter_worker_restarts_total{device="cpu:0"}'] == 0


def test_domains_on_one_gpu_have_a_worker_each(tmp_path):
    env = {} if REAL else Card().env
    with (
        Daemon(tmp_path, ["--devices", "cuda"], env, tenants=TENANTS, config=LAB) as daemon,
        connect(daemon, "alice") as alice,
        connect(daemon, "bob") as bob,
    ):
        ours, theirs, kept = worker_of(alice), worker_of(bob), alice.upload("cuda:0", X)
        assert ours != theirs and alice.devices()[0].uuid == bob.devices()[0].uuid
        os.kill(theirs, signal.SIGKILL)
        np.testing.assert_array_equal(kept.numpy(), X)
        eventually(lambda: worker_of(bob) not in (0, None, theirs) and bob.devices()[0].ready)
        np.testing.assert_array_equal(bob.upload("cuda:0", X).numpy(), X)
        assert worker_of(alice) == ours


def test_metrics_have_each_family_once(daemon, clients):
    clients[1].timeline()
    comments = [line for line in daemon.get("/metrics")[1].splitlines() if line.startswith("#")]
    assert len(comments) == len(set(comments))
    metrics = daemon.metrics()
    assert (metrics["shunter_sessions"], metrics['shunter_sessions{domain="lab"}']) == (0, 1)


def test_readiness_covers_every_domain(daemon, clients):
    def unready_after_a_death():
        if worker := worker_of(clients[1]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGKILL)
        return daemon.get("/readyz")[0] == 503

    eventually(unready_after_a_death)
    assert clients[0].devices()[0].ready
    eventually(lambda: daemon.get("/readyz")[0] == 200)


def test_a_state_directory_keeps_its_modules_as_domains_come(tmp_path, sample_module):
    with (
        Daemon(tmp_path, ["--devices", "cpu"]) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        client.load(sample_module, name="older")
    with Daemon(tmp_path, ["--devices", "cpu"], tenants=TENANTS, config=LAB) as daemon:
        with connect(daemon, "bob") as bob:
            bob.load(sample_module, name="newer")
        daemon.kill()
        daemon.restart()
        for tenant, name in (("alice", "older"), ("bob", "newer")):
            with connect(daemon, tenant) as client:
                assert [list(module.names) for module in client.modules()] == [[name]]
                np.testing.assert_array_equal(client.model(name)(X), 2 * X)
        assert (daemon.state_dir / "domains/lab/names/newer").exists()


def test_a_domain_has_its_own_repository_and_an_unused_default_has_no_workers(
    tmp_path, sample_module
):
    Repository(tmp_path / "models").add("sample", sample_module)
    config = '[domains.a]\nmodel-repository = "models"\n[domains.b]\ndevices = ["cpu", "cpu"]\n'
    tenants = {"alice": {"domain": "a"}, "bob": {"domain": "b"}}
    with Daemon(tmp_path, ["--devices", "cpu"], tenants=tenants, config=config) as daemon:
        asked = (daemon.request("GET", "/v2/models/sample", daemon.token(name)) for name in tenants)
        assert [status for status, _ in asked] == [200, 404]
        ready = {name for name in daemon.metrics() if name.startswith("shunter_device_ready")}
        assert 'shunter_device_ready{domain="b",device="cpu:1"}' in ready
        assert all("domain=" in name for name in ready)
