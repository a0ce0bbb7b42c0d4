"""The module that kills workers is found, and no other is blamed."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import shunter

from tests.fault.faults import (
    Victim,
    check_innocent,
    milliseconds,
    pack_crasher,
    pack_guilty,
    pack_lingerer,
)
from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails
from tests.support.kserve import grpc_client, http_client, why_unavailable
from tests.support.repository import Repository

NOW = milliseconds(0)
ENSEMBLE = """
platform: "ensemble"
input { name: "time" data_type: TYPE_UINT32 dims: [-1] }
output { name: "y" data_type: TYPE_UINT32 dims: [1] }
ensemble_scheduling { step { model_name: "%s" model_version: -1
  input_map { key: "time" value: "time" } output_map { key: "y" value: "y" } } }
"""


def quarantined(client):
    return {module.label: module.quarantined for module in client.modules() if module.quarantined}


def test_two_crashes_quarantine_a_module_until_it_is_loaded_again(
    victim, guilty, innocent, guilty_file
):
    for crashes in (1, 2):
        assert guilty.using(entry="linger")(NOW) == 2
        with fails("UNAVAILABLE", "signal 11"):
            guilty.using(entry="crash")(NOW)
        victim.await_restarts(crashes)
    for entry in ("crash", "linger") * 2:
        with fails("FAILED_PRECONDITION", '"guilty" is quarantined on cpu:0'):
            guilty.using(entry=entry)(NOW)
    client = victim.client
    arguments = [client.upload("cpu:0", NOW)], [client.zeros("cpu:0", [], NOW.dtype)]
    with fails("FAILED_PRECONDITION", "quarantined"):
        client.queue("cpu:0").call(guilty.using(entry="crash"), *arguments).wait()
    check_innocent(innocent)
    assert quarantined(client) == {"guilty": ("cpu:0",)}
    assert 'cpu:0 quarantines "guilty"' in victim.daemon.log
    assert victim.daemon.get("/readyz")[0] == 200
    victim.await_restarts(2)

    client.load(guilty_file, name="guilty")
    assert guilty.using(entry="linger")(NOW) == 2
    assert not quarantined(client)


def test_the_guilty_module_is_found_among_busy_ones(victim, guilty, tmp_path):
    busy = victim.client.load(pack_guilty(tmp_path / "busy", name="busy"), device=victim.name)
    stop = threading.Event()

    def keep_busy():
        while not stop.is_set():
            assert busy.using(entry="linger")(milliseconds(20)) == 2

    with ThreadPoolExecutor(1) as threads:
        bystander = threads.submit(keep_busy)
        try:
            for _ in range(3):
                victim.await_work()
                with pytest.raises(shunter.Error):
                    guilty.using(entry="crash")(NOW)
        finally:
            stop.set()
        bystander.result()
    assert quarantined(victim.client) == {"guilty": ("cpu:0",)}
    assert victim.metric("worker_restarts_total") <= 3


def test_deaths_from_outside_are_nobodys_fault(victim, guilty):
    client = victim.client
    time = client.upload("cpu:0", milliseconds(20_000))
    for _ in range(3):
        y = client.zeros("cpu:0", [], NOW.dtype)
        victim.await_idle()
        submission = client.queue("cpu:0").call(guilty.using(entry="linger"), [time], [y])
        with fails("DEADLINE_EXCEEDED"):
            submission.wait(0.1)
        victim.replace_worker()
    assert not quarantined(client)


def test_a_module_that_keeps_hanging_is_quarantined(tmp_path, guilty_file):
    with (
        Daemon(tmp_path, ["--devices", "cpu", "--watchdog", "0.3"]) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        linger = client.load(guilty_file).using(entry="linger")
        for _ in range(2):
            with fails("UNAVAILABLE", "for over 0.3 s (see --watchdog)"):
                linger(milliseconds(5000))
        with fails("FAILED_PRECONDITION", "quarantined"):
            linger(milliseconds(5000))
        Victim(daemon, client).await_restarts(2)


def test_the_watchdog_counts_no_time_spent_waiting(tmp_path, guilty_file):
    with (
        Daemon(tmp_path, ["--devices", "cpu", "--watchdog", "1"]) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        linger, done = client.load(guilty_file).using(entry="linger"), client.timeline()
        time, y = client.upload("cpu:0", milliseconds(100)), client.zeros("cpu:0", [], NOW.dtype)
        last, queue = client.queue("cpu:0").barrier(wait=[(done, 15)]), client.queue("cpu:0")
        for count in range(1, 16):
            queue.call(linger, [time], [y], signal=[(done, count)])
        last.wait(60)
        assert Victim(daemon, client).metric("worker_restarts_total") == 0


def test_calls_go_to_a_device_that_has_not_quarantined_the_module(tmp_path, guilty_file):
    with (
        Daemon(tmp_path, ["--devices", "cpu@0,cpu@0"]) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        model = client.load(guilty_file)
        assert model.using(entry="linger")(NOW) == 2
        for _ in range(2):
            with fails("UNAVAILABLE", "signal 11"):
                model.using(entry="crash", device="cpu:0")(NOW)
        assert model.using(entry="linger")(NOW) == 2
        assert quarantined(client) == {"guilty": ("cpu:0",)}


@pytest.mark.parametrize("reloaded", ["crasher", "outer"])
def test_a_served_model_and_its_ensembles_are_unready_until_a_load(tmp_path, reloaded):
    repository = Repository(tmp_path / "models")
    repository.add("crasher", pack_crasher(tmp_path / "crasher"))
    repository.add("inner", None, ENSEMBLE % "crasher")
    repository.add("outer", None, ENSEMBLE % "inner")
    names = "crasher", "inner", "outer"
    with (
        Daemon(tmp_path, ["--devices", "cpu", *repository.flags]) as daemon,
        shunter.connect(daemon.address) as client,
        grpc_client(daemon) as triton,
        http_client(daemon) as rest,
    ):

        def readiness():
            return {each.is_model_ready(name) for each in (triton, rest) for name in names}

        eventually(lambda: readiness() == {True})
        for crashes in (1, 2):
            with fails("UNAVAILABLE", "signal 11"):
                client.model("crasher")(NOW)
            Victim(daemon, client).await_restarts(crashes)
        assert readiness() == {False}
        assert all("quarantined" in why_unavailable(triton, name) for name in names)
        rest.load_model(reloaded)
        assert readiness() == {True}
        assert not any(why_unavailable(triton, name) for name in names)
        with fails("UNAVAILABLE", "signal 11"):
            client.model("crasher")(NOW)


def test_a_call_is_not_made_again_once_its_name_has_a_module_with_a_host_call(victim, tmp_path):
    victim.client.load(pack_lingerer(tmp_path / "plain", hosted=False), name="m")
    model = victim.client.model("m")
    assert [model(NOW), model(NOW)] == [2, 2]
    with shunter.connect(victim.daemon.address) as other, ThreadPoolExecutor(1) as threads:
        other.load(pack_lingerer(tmp_path / "hosted", hosted=True), name="m")
        assert other.model("m")(NOW) == 2
        call = threads.submit(model, milliseconds(5000))
        # Until then it may not have reached the worker, and could fairly go to the next.
        with pytest.raises(TimeoutError):
            call.result(0.5)
        victim.await_work()
        victim.kill()
        with fails("UNAVAILABLE"):
            call.result()
