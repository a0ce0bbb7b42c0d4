"""Workers, clients and the daemon die at bad moments."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import shunter

from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails
from tests.support.modules import pack

X = np.arange(4, dtype=np.float32)
PENDING = 'shunter_pending_requests{device="cpu:0"}'
RESTARTS = 'shunter_worker_restarts_total{device="cpu:0"}'


@pytest.fixture
def client(own_daemon):
    with shunter.connect(own_daemon.address) as client:
        yield client


@pytest.fixture
def model(client, sample_module):
    return client.load(sample_module, name="sample")


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] == "Z"
    except OSError:
        return True


def test_a_crashing_kernel_costs_one_worker(own_daemon, client, model, sample_module):
    for crashes in (1, 2, 3):
        client.load(sample_module, name="sample")  # Or it would be quarantined.
        with fails("UNAVAILABLE", "cpu:0's worker was killed by signal 11"):
            model.using(entry="crash")()
        eventually(lambda: own_daemon.metrics()[RESTARTS] == crashes)  # noqa: B023
        assert own_daemon.get("/readyz")[0] == 200
        np.testing.assert_array_equal(model(X), 2 * X)


def test_a_workers_death_fails_its_dependants_on_other_devices_and_no_more(tmp_path, sample_module):
    two_nodes = {"HWLOC_SYNTHETIC": "pack:2 numa:1 core:1 pu:1"}
    with (
        Daemon(tmp_path, ["--devices", "cpu"], two_nodes) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        stall, owed = client.load(sample_module).using(entry="stall"), client.timeline()
        kept, y = client.upload("cpu:1", X), client.zeros("cpu:0", [], np.uint8)
        running = client.queue("cpu:0").call(stall, [], [y], signal=[(owed, 1)])
        dependant = client.queue("cpu:1").fill(kept.buffer, 0, wait=[(owed, 1)])
        eventually(lambda: daemon.metrics()[PENDING] == 1)
        os.kill(client.devices()[0].worker_pid, signal.SIGKILL)
        for attempt in (running.wait, dependant.wait, lambda: owed.wait(1)):
            with fails("UNAVAILABLE", "cpu:0's worker was killed by signal 9"):
                attempt()
        np.testing.assert_array_equal(kept.numpy(), X)


def test_transfers_and_calls_end_rightly_while_workers_are_killed(own_daemon, model):
    stop = threading.Event()

    def call(seed):
        with shunter.connect(own_daemon.address) as client:
            while not stop.is_set():
                x = client.upload("cpu:0", X + seed)
                np.testing.assert_array_equal(model(x.numpy()), 2 * (X + seed))

    with shunter.connect(own_daemon.address) as client, ThreadPoolExecutor(3) as threads:
        callers = [threads.submit(call, seed) for seed in range(3)]
        try:
            for kills in range(1, 7):
                np.testing.assert_array_equal(model(X), 2 * X)
                os.kill(client.devices()[0].worker_pid, signal.SIGKILL)
                eventually(lambda: own_daemon.metrics()[RESTARTS] == kills)  # noqa: B023
        finally:
            stop.set()
        for caller in callers:
            caller.result()


@pytest.mark.parametrize("ending", [Daemon.stop, Daemon.kill])
def test_a_stuck_kernel_keeps_no_process_alive(own_daemon, client, model, ending):
    worker = client.devices()[0].worker_pid
    with ThreadPoolExecutor(1) as threads:
        stuck = threads.submit(model.using(entry="stall"))
        eventually(lambda: own_daemon.metrics()[PENDING] == 1)
        ending(own_daemon)
        with fails("UNAVAILABLE"):
            stuck.result()
    eventually(lambda: has_ended(worker))


def test_a_killed_client_leaves_nothing(own_daemon, sample_module):
    script = """
import os, signal, sys, shunter
client = shunter.connect(sys.argv[1])
model, buffer = client.load(sys.argv[2]), client.buffer("cpu:0", 1 << 20)
never, queue = client.timeline(), client.queue("cpu:0")
blocked = queue.fill(buffer, 1, wait=[(never, 1)])
client.queue("cpu:0").barrier().wait()
os.kill(os.getpid(), signal.SIGKILL)"""
    ended = subprocess.run([sys.executable, "-c", script, own_daemon.address, sample_module])
    assert ended.returncode == -signal.SIGKILL
    held = ("shunter_sessions", "shunter_modules", "shunter_handles", "shunter_buffer", PENDING)
    eventually(
        lambda: not any(n for key, n in own_daemon.metrics().items() if key.startswith(held))
    )


def constant_module(directory, byte):
    manifest = """name: "constant" weights { name: "w" data { file: "w.bin" } }
      entry_points { name: "forward" outputs { name: "y" type: U8 shape: "1000000" } programs {
        targets: "cpu" commands { copy { from { buffer: "w" } to { buffer: "y" } } } } }"""
    return pack(directory / str(byte), manifest, {"w.bin": bytes([byte]) * 1_000_000})


def test_kill_9_during_loads_leaves_the_old_module_or_the_new(own_daemon, tmp_path):
    files = [constant_module(tmp_path, byte) for byte in range(3)]
    delays, stored = random.Random(1), 0
    with shunter.connect(own_daemon.address) as client:
        client.load(files[stored], name="model")
    for _ in range(25):
        killer = threading.Timer(delays.uniform(0, 0.06), own_daemon.kill)
        with shunter.connect(own_daemon.address) as client, contextlib.suppress(shunter.Error):
            killer.start()
            while True:
                client.load(files[(stored + 1) % 3], name="model")
                stored = (stored + 1) % 3
        killer.join()
        own_daemon.restart()
        with shunter.connect(own_daemon.address) as client:
            (found,) = np.unique(client.model("model")())
        assert found in (stored, (stored + 1) % 3)
        stored = found
        assert len(list((own_daemon.state_dir / "modules").iterdir())) == 1
        assert not any((own_daemon.state_dir / "uploads").iterdir())
