"""The figures are right, whichever way the work came."""

import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import shunter

from tests.monitoring.scrapes import HOSTILE, Scrape, lint, overview
from tests.monitoring.traffic import BATCHED, connect, named_session
from tests.support import kserve
from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails
from tests.support.onnx_models import adds
from tests.support.repository import Repository

X = np.arange(4, dtype=np.float32)
STAGES = ("wait", "queue", "execute")


@pytest.mark.parametrize("transport", ["local", "grpc"])
def test_each_call_is_counted_and_timed_once(own_daemon, sample_module, monkeypatch, transport):
    monkeypatch.setenv("SHUNTER_TRANSPORT", transport)
    with shunter.connect(own_daemon.address) as client:
        model, queue = client.load(sample_module, name="sample"), client.queue("cpu:0")
        x, y = client.upload("cpu:0", X), client.zeros("cpu:0", [4], np.float32)
        for _ in range(30):
            queue.call(model, [x], [y]).wait()
            model(X)
        scrape = Scrape(own_daemon)
    assert scrape.total("shunter_work_total", code="OK", tenant="default") == 60
    assert scrape.total("shunter_model_calls_total", model="sample", device="cpu:0") == 60
    for stage in STAGES:
        assert scrape.total(f"shunter_{stage}_duration_seconds_count") == 60
        assert scrape.total("shunter_model_seconds_total", stage=stage) == pytest.approx(
            scrape.total(f"shunter_{stage}_duration_seconds_sum")
        )
    assert scrape.total("shunter_work_unfinished") == scrape.total("shunter_work_running") == 0
    eventually(lambda: Scrape(own_daemon).total("shunter_programs_prepared_total") == 1)


def test_time_on_a_timeline_is_waiting_and_not_queueing(own_daemon):
    with shunter.connect(own_daemon.address) as client:
        timeline, buffer = client.timeline(), client.buffer("cpu:0", 8)
        submission = client.queue("cpu:0").fill(buffer, 1, wait=[(timeline, 1)])
        eventually(lambda: Scrape(own_daemon).total("shunter_work_unfinished") == 1)
        assert Scrape(own_daemon).total("shunter_work_queued") == 0
        time.sleep(0.2)
        timeline.signal(1)
        submission.wait()
    scrape = Scrape(own_daemon)
    assert scrape.total("shunter_wait_duration_seconds_sum") >= 0.2
    assert scrape.total("shunter_wait_duration_seconds_bucket", le="0.1") == 0
    assert scrape.total("shunter_queue_duration_seconds_sum") == 0


def test_work_that_finds_the_device_full_is_queued(own_daemon, sample_module):
    with shunter.connect(own_daemon.address) as client:
        model, gate = client.load(sample_module), client.timeline()
        x, y = (client.zeros("cpu:0", [4], np.float32) for _ in "xy")
        client.queue("cpu:0").call(model, [x], [y]).wait()
        calls = [client.queue("cpu:0").call(model, [x], [y], wait=[(gate, 1)]) for _ in range(200)]
        eventually(lambda: Scrape(own_daemon).total("shunter_work_unfinished") == 200)
        gate.signal(1)
        for call in calls:
            call.wait()
        assert Scrape(own_daemon).total("shunter_queue_duration_seconds_sum") > 0

        stall, out = model.using(entry="stall"), client.zeros("cpu:0", [], "u1")
        for _ in range(200):
            client.queue("cpu:0").call(stall, [], [out])

        def all_accounted_for():
            scrape = Scrape(own_daemon)
            queued, running = (scrape.total(f"shunter_work_{s}") for s in ("queued", "running"))
            return queued > 0 and running > 0 and queued + running == 200

        eventually(all_accounted_for)
        os.kill(client.devices()[0].worker_pid, signal.SIGKILL)
        eventually(lambda: Scrape(own_daemon).total("shunter_work_queued") == 0)


def test_a_busy_device_shows_before_its_work_ends_and_counts_outlast_its_worker(
    own_daemon, sample_module
):
    def total(name, **labels):
        return Scrape(own_daemon).total(name, **labels)

    with shunter.connect(own_daemon.address) as client:
        model = client.load(sample_module, name="sample")
        model(X)
        stuck = client.queue("cpu:0").call(
            model.using(entry="stall"), [], [client.zeros("cpu:0", [], "u1")]
        )
        eventually(lambda: total("shunter_device_busy_seconds_total") > 0.2)
        assert total("shunter_work_running") == 1
        os.kill(client.devices()[0].worker_pid, signal.SIGKILL)
        with fails("UNAVAILABLE"):
            stuck.wait()
        eventually(lambda: total("shunter_worker_restarts_total") == 1)
        busy = total("shunter_device_busy_seconds_total")
        assert total("shunter_device_busy_seconds_total") == busy > 0.2
        assert total("shunter_work_unfinished") == total("shunter_work_running") == 0
        model(X)
        assert total("shunter_work_total", code="UNAVAILABLE") == 1
        assert total("shunter_work_total", code="OK") == 2
        assert total("shunter_model_calls_total") == 1


def test_a_cycle_of_waits_is_counted(own_daemon):
    with shunter.connect(own_daemon.address) as client, fails("FAILED_PRECONDITION", "cycle"):
        own = client.timeline()
        client.queue("cpu:0").barrier(wait=[(own, 1)], signal=[(own, 1)]).wait(30)
    assert Scrape(own_daemon).total("shunter_wait_cycles_total") == 1


def test_use_is_told_apart_by_tenant_and_domain(tmp_path, sample_module):
    tenants = {"alice": {"max-unfinished": 1}, "bob": {"domain": "lab"}, "idle": {}}
    config = '[domains.lab]\nmemory-budget = "64MiB"\n'
    with (
        Daemon(tmp_path, ["--devices", "cpu"], tenants=tenants, config=config) as daemon,
        connect(daemon, "alice") as alice,
        connect(daemon, "bob") as bob,
    ):
        bob.load(sample_module, name="secret")(X)
        pooled = bob.queue("cpu:0").allocate(1 << 20)
        never = alice.timeline()
        waiting = alice.queue("cpu:0").barrier(wait=[(never, 1)])
        with fails("RESOURCE_EXHAUSTED"):
            alice.queue("cpu:0").barrier().wait()
        eventually(lambda: Scrape(daemon).total("shunter_pool_used_bytes") == pooled.size)
        scrape = Scrape(daemon)
        assert scrape.total("shunter_work_total", tenant="alice", code="RESOURCE_EXHAUSTED") == 1
        assert scrape.total("shunter_tenant_memory_bytes", tenant="bob") >= pooled.size
        assert scrape.total("shunter_pool_bytes", domain="lab") >= pooled.size
        assert scrape.total("shunter_memory_limit_bytes", domain="lab") == 64 << 20
        assert scrape.total("shunter_tenant_device_seconds_total", tenant="bob", domain="lab") > 0
        assert scrape.total("shunter_tenant_device_seconds_total", tenant="alice") == 0
        assert not scrape.values("shunter_work_total", tenant="idle")
        assert not lint(scrape.text)

        ours, theirs = overview(daemon, "alice"), overview(daemon, "bob")
        assert "bob" not in str(ours) and "secret" not in str(ours) and "alice" not in str(theirs)
        assert (theirs["domain"], theirs["models"][0]["name"]) == ("lab", "secret")
        assert ("waiting", 1) in [(row["state"], row["depth"]) for row in ours["queues"]]
        waiting.cancel()


@pytest.fixture
def served(tmp_path):
    repository = Repository(tmp_path / "models")
    repository.add(HOSTILE, {3: adds(1, "[n, 4]")}, BATCHED)
    with Daemon(tmp_path / "daemon", ["--devices", "cpu", *repository.flags]) as daemon:
        yield daemon


def test_tritons_names_agree_with_its_statistics(served):
    with kserve.grpc_client(served) as client:
        for rows in (1, 3, 8):
            kserve.call(client, HOSTILE, np.ones((rows, 4), np.float32))
        with kserve.rejected():
            kserve.call(client, HOSTILE, np.ones((9, 4), np.float32))
        times = kserve.statistics(client, HOSTILE).inference_stats
    scrape = Scrape(served)
    expected = {
        "request_success": 3,
        "request_failure": 1,
        "count": 12,
        "exec_count": 3,
        "pending_request_count": 0,
        "request_duration_us": times.success.ns // 1000,
        "queue_duration_us": times.queue.ns // 1000,
        "compute_infer_duration_us": times.compute_infer.ns // 1000,
    }
    for name, value in expected.items():
        assert scrape.total(f"nv_inference_{name}", model=HOSTILE, version="3") == value
    assert scrape.values("shunter_batch_rows_bucket")[:5] == [1, 1, 2, 3, 3]
    assert scrape.total("shunter_batch_rows_sum") == 12
    assert not lint(scrape.text)


def test_callers_cannot_add_series_or_lines_to_the_log(tmp_path, sample_module):
    def series():
        return {(name, str(labels)) for name, labels, _ in Scrape(daemon).samples}

    def misbehave(number):
        name = f'x"}} 1\nforged_{number} 1\n\x1b[2J{HOSTILE}' * 50
        with named_session(daemon, name), kserve.grpc_client(daemon) as remote, kserve.rejected():
            kserve.call(remote, name, X)
        eventually(lambda: Scrape(daemon).total("shunter_sessions") == 1)

    flags = ["--devices", "cpu", "--log-level", "debug"]
    with Daemon(tmp_path, flags) as daemon, shunter.connect(daemon.address) as client:
        unnamed = client.load(sample_module)
        unnamed(X)
        misbehave(0)
        before = series()
        client.load(sample_module, name="passing")
        assert series() > before
        client.unload("passing")
        for number in range(1, 6):
            misbehave(number)
        assert {name for name, _ in series() - before} <= {"shunter_requests_total"}
        assert "forged" not in Scrape(daemon).text
        assert "forged" in daemon.log and not re.search("^forged|\x1b", daemon.log, re.MULTILINE)


def test_workers_can_be_told_to_count_nothing(tmp_path, sample_module):
    with Daemon(tmp_path, ["--devices", "cpu", "--no-worker-metrics"]) as daemon:
        with shunter.connect(daemon.address) as client:
            np.testing.assert_array_equal(client.load(sample_module, name="sample")(X), 2 * X)
        assert not Scrape(daemon).values("shunter_work_total")
        assert overview(daemon)["devices"][0]["finished"] == 0


def test_the_manual_lists_every_metric():
    root = Path(__file__).parents[2]
    sources = ["control/scrape.cc", "control/metrics.cc", "serving/triton_metrics.cc"]
    text = "".join((root / "server" / name).read_text() for name in [*sources, "api/domains.cc"])
    pattern = r"(?:shunter|nv)_[a-z_]+"
    manual = (root / "docs/monitoring.md").read_text()
    assert set(re.findall(f'"({pattern})"', text)) == set(re.findall(f"`({pattern})`", manual))
