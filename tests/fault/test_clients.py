"""Clients die or fall silent, and the daemon takes back all that they had."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import shunter

from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails
from tests.support.processes import cpu_seconds, held_by, resident_bytes

X = np.arange(4, dtype=np.float32)

# It forks before it connects, which makes each victim cheap.
KILLER = """
import os, random, signal, sys, time, numpy as np, shunter

def victim(transport, worked):
    os.environ["SHUNTER_TRANSPORT"] = transport
    client = shunter.connect(sys.argv[1])
    model, queue, never = client.model("sample"), client.queue("cpu:0"), client.timeline()
    while True:
        x, y = (client.zeros("cpu:0", [1 << 16], "f4") for _ in range(2))
        done, blocked = client.timeline(), client.queue("cpu:0")
        if client.local:
            np.from_dlpack(x)[:] = 1
            never.notify(1), client.buffer("cpu:0", 1 << 16, host=True)
        x.buffer.grant(), model(x.numpy())
        for value in range(1, 20):
            queue.call(model, [x], [y], signal=[(done, value)])
            blocked.fill(y.buffer, 1, wait=[(never, 1)])
        done.wait(10)
        os.write(worked, b".")

generator = random.Random(1)
for index in range(int(sys.argv[2])):
    heard, worked = os.pipe()
    if (pid := os.fork()) == 0:
        victim("grpc" if index % 5 == 0 else "", worked)
    os.close(worked)
    # However slow the machine, some die in the middle of their work.
    if index % 4 == 0:
        assert os.read(heard, 1)
    time.sleep(generator.uniform(0, 0.04))
    os.kill(pid, signal.SIGKILL)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL
    os.close(heard)
"""


def test_a_thousand_killed_clients_leave_nothing_and_disturb_nobody(own_daemon, sample_module):
    with shunter.connect(own_daemon.address) as client:
        model = client.load(sample_module, name="sample")
        processes = own_daemon.pid, client.devices()[0].worker_pid
        stop, answers = threading.Event(), []

        def stand_by():
            while not stop.wait(0.002):
                try:
                    answers.append(np.array_equal(model(X), 2 * X))
                except shunter.Error as error:
                    answers.append(error)

        def gauges():
            names = "shunter_sessions", "shunter_handles", "shunter_buffer", "shunter_pending"
            return {key: n for key, n in own_daemon.metrics().items() if key.startswith(names)}

        def kill(count):
            subprocess.run(
                [sys.executable, "-c", KILLER, own_daemon.address, str(count)], check=True
            )
            eventually(lambda: gauges() == quiet)

        model(X)
        quiet = gauges()
        bystander = threading.Thread(target=stand_by)
        bystander.start()
        try:
            # Pools and the allocator's arenas grow to their working size.
            kill(100)
            before = {pid: (held_by(pid), resident_bytes(pid)) for pid in processes}
            kill(1000)
        finally:
            stop.set()
            bystander.join()
        assert len(answers) > 1000 and set(answers) == {True}
        assert client.devices()[0].worker_pid == processes[1]
        for pid, (held, resident) in before.items():
            eventually(lambda: held_by(pid)[0] <= held[0])  # noqa: B023
            print(pid, held, held_by(pid), resident, resident_bytes(pid))
            # The pool of staging may have gained a block.
            assert held_by(pid)[1] <= held[1] + 2
            assert resident_bytes(pid) - resident < 8 << 20


def start_owing(address, token):
    """A process that may signal the timeline, and has work waiting to do so."""
    script = """
import sys, time, shunter
client = shunter.connect(sys.argv[1])
timeline, never = client.accept_timeline(input()), client.timeline()
client.queue("cpu:0").barrier(wait=[(never, 1)], signal=[(timeline, 2)])
timeline.signal(1)
time.sleep(600)"""
    process = subprocess.Popen([sys.executable, "-c", script, address], stdin=subprocess.PIPE)
    with process.stdin:
        process.stdin.write(token.encode())
    return process


def test_the_timelines_that_a_killed_client_owed_fail(own_daemon):
    with shunter.connect(own_daemon.address) as client:
        timeline = client.timeline()
        with start_owing(own_daemon.address, timeline.grant(may_signal=True)) as process:
            timeline.wait(1, 60)
            process.kill()
        with fails("CANCELLED"):
            timeline.wait(2, 60)


def test_a_silent_client_loses_its_lease_and_a_quiet_one_does_not(tmp_path):
    with (
        Daemon(tmp_path, ["--devices", "cpu", "--lease", "2"]) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        timeline = client.timeline()
        with start_owing(daemon.address, timeline.grant(may_signal=True)) as process:
            try:
                timeline.wait(1, 60)
                with fails("DEADLINE_EXCEEDED"):
                    timeline.wait(2, 3)
                process.send_signal(signal.SIGSTOP)
                with fails("CANCELLED"):
                    timeline.wait(2, 60)
            finally:
                process.kill()


def test_a_workers_death_fails_signals_that_it_had_not_read(own_daemon):
    with shunter.connect(own_daemon.address) as client:
        queue, timeline, worker = (
            client.queue("cpu:0"),
            client.timeline(),
            client.devices()[0].worker_pid,
        )
        queue.barrier(signal=[(timeline, 1)]).wait()
        os.kill(worker, signal.SIGSTOP)
        queue.barrier(signal=[(timeline, 2)])
        os.kill(worker, signal.SIGKILL)
        with fails("UNAVAILABLE", "signal 9"):
            timeline.wait(2, 60)
        eventually(lambda: client.devices()[0].ready)
        queue.barrier(wait=[(timeline, 1)]).wait(60)


def test_an_idle_daemon_sleeps(own_daemon, sample_module):
    """It neither wakes often nor spins. `./dev bench latency` gives the share of a core."""

    def wake_ups(pid):
        texts = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status")]
        return sum(int(line.split()[1]) for t in texts for line in t.splitlines() if "ctxt" in line)

    with shunter.connect(own_daemon.address) as client:
        client.load(sample_module)(X)
        client.queue("cpu:0").barrier(wait=[(never := client.timeline(), 1)])
        processes = own_daemon.pid, client.devices()[0].worker_pid
        time.sleep(0.5)
        before = [sum(map(count, processes)) for count in (wake_ups, cpu_seconds)]
        time.sleep(3)
        woken, used = (
            sum(map(count, processes)) - n
            for count, n in zip((wake_ups, cpu_seconds), before, strict=True)
        )
        assert never.value == 0
        assert woken < 300
        assert used < 0.3


def test_a_failure_with_many_signals_takes_little_memory(own_daemon):
    with shunter.connect(own_daemon.address) as client:
        queue, gate, timeline = client.queue("cpu:0"), client.timeline(), client.timeline()
        points = [(timeline, value) for value in range(1, 257)]
        for _ in range(500):
            last = queue.barrier(wait=[(gate, 1)], signal=points)
        client.timeline().release()  # Returns once the worker has them all.
        gate.fail("x" * 1900)
        with fails("ABORTED"):
            last.wait(120)
        status = Path(f"/proc/{client.devices()[-1].worker_pid}/status").read_text()
        # A copy of the reason for each signal would take 240 MiB.
        assert int(status.split("VmHWM:")[1].split()[0]) < 120 << 10


def test_released_buffers_that_work_still_uses_count_toward_the_limit(own_daemon):
    with shunter.connect(own_daemon.address) as client:
        queue, gate = client.queue("cpu:0"), client.timeline()
        kept = client.upload("cpu:0", X)
        with fails("RESOURCE_EXHAUSTED", "limit of 32768 buffers"):
            for _ in range(32768):
                last = queue.fill(client.buffer("cpu:0", 1, host=True), 0, wait=[(gate, 1)])
        np.testing.assert_array_equal(kept.numpy(), X)
        gate.signal(1)
        last.wait(120)
        assert client.buffer("cpu:0", 1).size == 1
