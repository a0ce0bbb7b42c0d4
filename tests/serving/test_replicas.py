"""Calls that name no device, by each way of calling, on a daemon with two devices."""

import contextlib
import functools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shunter

from tests.serving.gate import Gate, rows
from tests.support import kserve
from tests.support.daemon import Daemon, eventually

BOTH = ("cpu:0", "cpu:1")
WARMUP = """model_warmup { name: "w" inputs { key: "x"
  value { data_type: TYPE_INT32 dims: [1, 1] zero_data: true } } }"""


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


class Rig:
    """`call` calls the model "gate" by way of `route`."""

    def __init__(self, stack, daemon, gate, route):
        self.daemon, self._gate = daemon, gate
        self.client = stack.enter_context(shunter.connect(daemon.address))
        self.call = self.client.model("gate")
        if route == "kserve":
            client = stack.enter_context(kserve.grpc_client(daemon))
            self.call = functools.partial(kserve.call, client, "gate")

    def holders(self):
        return tuple(sorted(self.client.model("gate").info.devices))

    def await_calls(self, *counts):
        def pending():
            metrics = self.daemon.metrics()
            return tuple(metrics[f'shunter_pending_requests{{device="{name}"}}'] for name in BOTH)

        eventually(lambda: pending() == counts)

    def check_call(self):
        assert self.call(rows(1)).tolist() == [[2]]

    @contextlib.contextmanager
    def holding(self, call=None, make=rows):
        """Keeps one call inside the model."""
        with ThreadPoolExecutor(1) as pool:
            with self._gate.closed() as ticket:
                future = pool.submit(call or self.call, make(ticket))
                self._gate.await_entry(ticket)
                yield
            assert future.result().tolist() == [[ticket + 1]]

    def spread(self):
        with self.holding():
            eventually(lambda: self.check_call() or self.holders() == BOTH)


@pytest.fixture
def rig(gate, own_repository, tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:

        def rig(route, config=None):
            if route == "grpc":
                monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
            own_repository.add("gate", gate.module, config)
            flags = ["--devices", "cpu@0,cpu@0", *own_repository.flags]
            return Rig(
                stack,
                stack.enter_context(Daemon(tmp_path / "daemon", [*flags, "--no-sandbox"])),
                gate,
                route,
            )

        yield rig


@pytest.mark.parametrize("route", ["local", "grpc", "kserve"])
def test_a_module_spreads_only_under_load_and_calls_then_go_to_the_idle_device(rig, route):
    rig = rig(route)
    for _ in range(50):
        rig.check_call()
    assert rig.holders() == ("cpu:0",)
    rig.spread()
    with shunter.connect(rig.daemon.address) as other:
        # A local client learns of the replica when it next asks, and a new one asks at once.
        call = other.model("gate") if route == "local" else rig.call
        for busy, expected in (("cpu:0", (1, 0)), ("cpu:1", (0, 1))):
            with rig.holding(rig.client.model("gate").using(device=busy)):
                rig.await_calls(*expected)
                with rig.holding(call):
                    rig.await_calls(1, 1)


def test_a_local_call_goes_where_its_input_is(rig):
    rig = rig("local", "instance_group { kind: KIND_CPU count: 2 }")

    def on_second_device(ticket):
        return np.from_dlpack(rig.client.upload("cpu:1", rows(ticket)))

    with rig.holding(make=on_second_device):
        rig.await_calls(0, 1)


@pytest.mark.parametrize("config", ["instance_group { kind: KIND_CPU }", WARMUP], ids=["1", "warm"])
def test_a_configured_model_stays_where_it_was_put(rig, gate, config):
    rig = rig("kserve", config)
    with ThreadPoolExecutor(1) as pool, rig.holding(), gate.closed() as ticket:
        pool.submit(rig.call, rows(ticket))
        rig.await_calls(2, 0)
    assert rig.holders() == ("cpu:0",)


def test_every_instance_is_warmed_up(rig):
    rig = rig("kserve", "instance_group { kind: KIND_CPU count: 2 }" + WARMUP)
    metrics = rig.daemon.metrics()
    counts = [metrics[f'shunter_invoke_duration_seconds_count{{device="{name}"}}'] for name in BOTH]
    assert counts == [1, 1]


def test_a_replica_comes_back_after_its_worker_is_killed(rig):
    rig = rig("grpc")
    rig.spread()
    os.kill(rig.client.devices()[0].worker_pid, signal.SIGKILL)
    eventually(lambda: "has a new worker" in rig.daemon.log)
    rig.check_call()
    eventually(lambda: sorted(rig.holders()) == sorted(BOTH))
