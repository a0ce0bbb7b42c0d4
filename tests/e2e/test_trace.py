"""The Trace call, and the JSON that it gives."""

import contextlib
import itertools
import json
import os
import signal

import numpy as np
import pytest
import shunter

from tests.serving.stateful import pack_pause
from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails
from tests.support.wire import Wire, refused

LONGEST = 600_000


@pytest.fixture
def daemon(tmp_path):
    with Daemon(tmp_path / "daemon", ["--devices", "cpu,cpu"]) as daemon:
        yield daemon


@pytest.fixture
def wire(daemon):
    wire = Wire(daemon.address)
    with contextlib.closing(wire.channel):
        yield wire


def begin(wire, milliseconds):
    responses = wire.stream("Trace", [{"milliseconds": milliseconds}])
    assert next(responses).data == b""
    return responses


class Trace:
    def __init__(self, responses):
        self.events = json.loads(b"".join(each.data for each in responses))["traceEvents"]
        self.names = {(e["pid"], e["tid"]): e["args"]["name"] for e in self.of("ph", "M")}

    def of(self, key, value):
        return [event for event in self.events if event[key] == value]

    def place(self, event):
        """Its device, and its track without any number."""
        track = self.names[event["pid"], event["tid"]]
        return self.names[event["pid"], 0], track.rstrip("0123456789 ")

    def slices(self, category):
        return {(*self.place(event), event["name"]) for event in self.of("cat", category)}

    def slice_at(self, event):
        (found,) = (
            each
            for each in self.of("ph", "X")
            if each["tid"] == event["tid"] and each["ts"] < event["ts"] < each["ts"] + each["dur"]
        )
        return self.place(found)[0], found["name"]


def record(wire, work):
    """A trace that holds all of `work`, however slow the machine is."""
    for milliseconds in (500, 5_000, 30_000):
        responses = begin(wire, milliseconds)
        work()
        trace = Trace(responses)
        if trace.of("cat", "failure"):
            return trace
    raise AssertionError("no trace held the failure that ends the work")


@pytest.mark.parametrize("transport", ["local", "grpc"])
def test_a_trace_shows_queues_lanes_arrows_and_failures(
    daemon, wire, sample_module, transport, monkeypatch
):
    if transport == "grpc":
        monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with shunter.connect(daemon.address) as client:
        model = client.load(sample_module).using(device="cpu:0")
        first, second = client.queue("cpu:0"), client.queue("cpu:1")
        here, there, beside = (client.buffer(f"cpu:{n}", 1 << 20) for n in (0, 1, 1))

        def work():
            model(np.ones(4, np.float32))
            timeline = client.timeline()
            waiting = second.copy(there, beside, wait=[(timeline, 1)])
            # Once this has ended, the copy has reached its worker.
            client.queue("cpu:1").barrier().wait()
            first.fill(here, 1, signal=[(timeline, 2)])
            waiting.wait()
            with fails("OUT_OF_RANGE"):
                first.fill(here, 1, size=1 << 21).wait()

        trace = record(wire, work)

    assert trace.slices("running") >= {
        ("cpu:0", "no queue", "sample/forward"),
        ("cpu:0", "queue", "fill"),
        ("cpu:1", "queue", "copy"),
    }
    assert ("cpu:1", "queue", "waiting: copy") in trace.slices("waiting")
    assert ("cpu:0", "compute lane", "sample/forward") in trace.slices("device")
    (failure,) = trace.of("cat", "failure")
    assert failure["args"]["code"] == "OUT_OF_RANGE" and "2097152" in failure["args"]["cause"]

    (start,), (finish,) = trace.of("ph", "s"), trace.of("ph", "f")
    assert start["id"] == finish["id"] and start["ts"] < finish["ts"]
    assert [trace.slice_at(start), trace.slice_at(finish)] == [("cpu:0", "fill"), ("cpu:1", "copy")]

    slices = sorted(trace.of("ph", "X"), key=lambda event: (event["tid"], event["ts"]))
    for one, other in itertools.pairwise(slices):
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] < other["ts"]


def test_a_host_call_has_a_track_of_its_own(daemon, wire, tmp_path):
    with shunter.connect(daemon.address) as client:
        model = client.load(pack_pause(tmp_path)).using(device="cpu:0")

        def work():
            model(attach={"pause": lambda y: None})
            with fails("ABORTED"):
                model(attach={"pause": lambda y: 1 / 0})

        trace = record(wire, work)
    assert ("cpu:0", "host", 'callback "pause"') in trace.slices("host")


def test_work_that_outlasts_the_trace_is_marked(daemon, wire):
    with shunter.connect(daemon.address) as client:
        gate, queue = client.timeline(), client.queue("cpu:0")
        queue.barrier(wait=[(gate, 3)])
        client.queue("cpu:0").barrier().wait()
        (waiting,) = Trace(begin(wire, 1)).of("cat", "waiting")
        gate.signal(3)
    assert waiting["args"]["waits"].endswith("at 3") and "unfinished" in waiting["args"]


def test_one_trace_runs_at_a_time_and_cancelling_ends_it(daemon, wire):
    responses = begin(wire, LONGEST)
    with refused("FAILED_PRECONDITION", "another trace"):
        begin(wire, 1)
    responses.cancel()
    eventually(
        lambda: 'shunter_requests_total{code="CANCELLED",method="Trace"}' in daemon.metrics()
    )
    for _ in range(2):
        assert set(Trace(begin(wire, 1)).names.values()) == {"cpu:0", "cpu:1"}


@pytest.mark.parametrize("milliseconds", [0, LONGEST + 1])
def test_a_length_outside_the_limits_is_refused(wire, milliseconds):
    with refused("INVALID_ARGUMENT", f"from 1 to {LONGEST} ms, not {milliseconds}"):
        begin(wire, milliseconds)


def test_a_worker_that_dies_leaves_a_notice(wire):
    pid = wire.call("ListDevices").devices[1].worker_pid
    # Stopped, it cannot answer before it is killed.
    os.kill(pid, signal.SIGSTOP)
    responses = begin(wire, 1)
    os.kill(pid, signal.SIGKILL)
    (notice,) = Trace(responses).of("cat", "notice")
    assert "no record: cpu:1's worker was killed" in notice["name"]


def test_stopping_the_daemon_ends_a_trace(daemon, wire):
    responses = begin(wire, LONGEST)
    daemon.stop()
    with refused("UNAVAILABLE"):
        next(responses)
