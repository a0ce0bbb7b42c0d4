"""The time between one worker and the next."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import shunter

from tests.fault.faults import PATIENCE, Victim, X, check_innocent
from tests.support import vulkan
from tests.support.daemon import eventually
from tests.support.errors import fails


@pytest.fixture
def card(tmp_path):
    """The stand-in for a Vulkan card, which has a spare."""
    with (
        vulkan.start(tmp_path, stand_in="plain") as daemon,
        shunter.connect(daemon.address) as client,
    ):
        yield Victim(daemon, client, "vulkan:0")


def test_a_device_is_unready_and_calls_wait_until_it_has_a_worker(card, innocent_file):
    daemon, client = card.daemon, card.client
    model, kept = client.load(innocent_file, device=card.name), client.upload(card.name, X)
    queue, spare = client.queue(card.name), card.await_spare()
    with ThreadPoolExecutor(3) as threads:
        os.kill(spare, signal.SIGSTOP)
        try:
            card.kill()
            eventually(lambda: daemon.get("/readyz")[0] == 503)
            assert [device.ready for device in client.devices()] == [
                device.target == "cpu" for device in client.devices()
            ]
            assert daemon.get("/healthz")[0] == 200
            waiting = [
                threads.submit(check_innocent, model),
                threads.submit(lambda: np.testing.assert_array_equal(kept.numpy(), X)),
                threads.submit(client.buffer, card.name, 8),
            ]
            with fails("DEADLINE_EXCEEDED"):
                model.using(timeout=0.2)(X)
            with fails("UNAVAILABLE", "signal 9", "is being replaced"):
                queue.barrier().wait(PATIENCE)
            check_innocent(model.using(device="cpu:0"))
            assert not any(call.done() for call in waiting)
        finally:
            os.kill(spare, signal.SIGCONT)
        for call in waiting:
            call.result(PATIENCE)
    assert daemon.get("/readyz")[0] == 200
    assert card.describe().worker_pid == spare
    queue.barrier().wait(PATIENCE)


def test_a_dead_spare_only_delays_the_next_worker(card):
    os.kill(card.await_spare(), signal.SIGKILL)
    card.replace_worker()
    np.testing.assert_array_equal(card.client.upload(card.name, X).numpy(), X)


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_no_spare_outlives_the_daemon(card, ending):
    # A zombie has no command line.
    command = Path(f"/proc/{card.await_spare()}/cmdline")

    def gone():
        try:
            return not command.read_bytes()
        except OSError:
            return True

    assert not gone()
    getattr(card.daemon, ending)()
    eventually(gone)


def test_modules_come_back_without_a_call(victim, innocent):
    victim.replace_worker()
    eventually(lambda: victim.client.model("innocent").info.devices == ("cpu:0",))


def test_workers_that_keep_dying_are_replaced_ever_more_slowly(own_daemon):
    with shunter.connect(own_daemon.address) as client:
        victim, started = Victim(own_daemon, client), time.monotonic()
        for _ in range(7):
            victim.replace_worker()
        # Pauses of 25 to 800 ms, unless a worker has lived for a second.
        assert time.monotonic() - started > 1
