"""A killed worker that does not exit, as when a driver waits for its kernel."""

import contextlib
import ctypes
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from tests.fault.faults import PATIENCE, X, check_innocent, milliseconds
from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails

PTRACE_SEIZE = 0x4206
WAIT_ALL = 0x40000000
MOST_LINGERING = 4
# Twice the time after which a killed worker is left behind, if it can be.
PAUSE_SECONDS = 0.5


@pytest.fixture
def own_daemon(tmp_path):
    with Daemon(tmp_path, ["--devices", "cpu", "--watchdog", "0.3"]) as daemon:
        yield daemon


@contextlib.contextmanager
def held_exit(victim):
    """A parent hears of its child's end only after the child's tracer has."""
    pid, libc = victim.describe().worker_pid, ctypes.CDLL(None, use_errno=True)
    if libc.ptrace(PTRACE_SEIZE, pid, None, None) != 0:
        pytest.skip(f"ptrace is refused: {os.strerror(ctypes.get_errno())}")
    try:
        yield pid
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, WAIT_ALL)


def hang(victim, guilty_file, y):
    # Loading it again forgives the last fault.
    guilty = victim.client.load(guilty_file, name="guilty", device=victim.name)
    given = victim.client.upload(victim.name, milliseconds(1000 * PATIENCE))
    return victim.client.queue(victim.name).call(guilty.using(entry="linger"), [given], [y])


def output(victim):
    return victim.client.zeros(victim.name, [], np.uint32)


def check_it_is_waited_for(victim, submission):
    eventually(lambda: not victim.describe().ready)
    time.sleep(PAUSE_SECONDS)
    assert not victim.describe().ready
    with fails("DEADLINE_EXCEEDED", "has not ended"):
        submission.wait(0)


def test_the_device_serves_again_but_withholds_what_the_old_work_could_write(
    victim, innocent, guilty_file
):
    client, queue = victim.client, victim.client.queue(victim.name)
    y, other, kept = output(victim), output(victim), client.upload(victim.name, X)
    check_innocent(innocent)
    with held_exit(victim) as pid:
        with fails("UNAVAILABLE", "--watchdog"):
            hang(victim, guilty_file, y).wait(PATIENCE)
        victim.await_restarts(1)
        check_innocent(innocent)
        np.testing.assert_array_equal(kept.numpy(), X)
        attempts = [
            y.numpy,
            y.buffer.trust,
            lambda: y.write(np.array(7, np.uint32)),
            lambda: queue.fill(y.buffer, 0).wait(PATIENCE),
            lambda: queue.copy(other.buffer, y.buffer).wait(PATIENCE),
            lambda: queue.copy(y.buffer, other.buffer).wait(PATIENCE),
            *[lambda: np.from_dlpack(y)] * client.local,
        ]
        for attempt in attempts * 2:
            with fails("DATA_LOSS", "withheld"):
                attempt()
    eventually(lambda: not Path(f"/proc/{pid}").exists())
    with fails("DATA_LOSS", "overwrite all of it"):
        y.numpy()
    y.write(np.array(7, np.uint32))
    assert y.numpy() == 7


@pytest.mark.parametrize("victim", ["ring"], indirect=True)
def test_work_that_could_write_a_mapping_fails_only_once_its_process_has_gone(victim, guilty_file):
    y = output(victim)
    mapped = np.from_dlpack(y)
    with held_exit(victim):
        submission = hang(victim, guilty_file, y)
        check_it_is_waited_for(victim, submission)
    with fails("UNAVAILABLE", "--watchdog"):
        submission.wait(PATIENCE)
    victim.await_restarts(1)
    assert mapped == 1


@pytest.mark.parametrize("victim", ["ring"], indirect=True)
def test_only_a_few_are_left_behind_and_they_do_not_hold_up_a_shutdown(victim, guilty_file):
    y = [output(victim) for _ in range(MOST_LINGERING + 1)]
    with contextlib.ExitStack() as rest, contextlib.ExitStack() as first:
        for count in range(MOST_LINGERING):
            (rest if count else first).enter_context(held_exit(victim))
            with fails("UNAVAILABLE", "--watchdog"):
                hang(victim, guilty_file, y[count]).wait(PATIENCE)
            victim.await_restarts(count + 1)
        rest.enter_context(held_exit(victim))
        check_it_is_waited_for(victim, hang(victim, guilty_file, y[-1]))
        first.close()
        victim.await_restarts(MOST_LINGERING + 1)
        victim.daemon.stop()
