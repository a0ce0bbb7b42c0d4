"""Which of a dead worker's calls are made again."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.fault.faults import PATIENCE, check_innocent, milliseconds
from tests.support.errors import fails

# Long enough to be caught in the act, and short enough to sit through when it is made again.
A_WHILE = milliseconds(1500)
TOO_LONG = milliseconds(20_000)


def killed_during(victim, call):
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(call)
        victim.await_work()
        victim.kill()
        return running.result(PATIENCE)


def warm(victim, model):
    """After this, the only request that the next call leaves pending is the call itself."""
    assert model(milliseconds(0)) == 2
    victim.await_idle()
    return model


def test_a_stateless_call_is_made_again(victim, guilty):
    linger = warm(victim, guilty.using(entry="linger"))
    assert killed_during(victim, lambda: linger(A_WHILE)) == 2
    victim.await_restarts(1)


def test_a_call_that_crashes_its_worker_is_not(victim, guilty, innocent):
    with fails("UNAVAILABLE", "cpu:0's worker was killed by signal 11"):
        guilty.using(entry="crash")(milliseconds(0))
    check_innocent(innocent)
    victim.await_restarts(1)


def test_a_call_with_a_host_call_is_not(victim, guilty):
    hosted = warm(victim, guilty.using(entry="hosted"))
    with fails("UNAVAILABLE", "signal 9"):
        killed_during(victim, lambda: hosted(TOO_LONG))
    assert hosted(milliseconds(0)) == 2


def test_a_sequence_does_not_go_on_from_a_call_that_may_have_run(victim, guilty):
    stateful = guilty.using(entry="stateful")
    sequence = warm(victim, stateful.sequence())
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(sequence, TOO_LONG)
        # A remote client first uploads the input.
        with pytest.raises(TimeoutError):
            running.result(0.5)
        victim.await_work()
        victim.replace_worker()
        with fails("UNAVAILABLE", "signal 9"):
            running.result(PATIENCE)
    with fails("FAILED_PRECONDITION", "lost its state"):
        sequence(milliseconds(0))
    assert stateful.sequence()(milliseconds(0)) == 2


def test_a_submission_is_not(victim, guilty):
    client = victim.client
    time, y = client.upload("cpu:0", TOO_LONG), client.zeros("cpu:0", [], np.uint32)
    victim.await_idle()
    submission = client.queue("cpu:0").call(guilty.using(entry="linger"), [time], [y])
    with fails("UNAVAILABLE", "signal 9"):
        killed_during(victim, lambda: submission.wait(PATIENCE))


def test_retries_end(victim, guilty):
    linger = warm(victim, guilty.using(entry="linger"))
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(linger, TOO_LONG)
        # A local client's first attempt is its own.
        for _ in range(4 + victim.client.local):
            with pytest.raises(TimeoutError):
                running.result(0.2)
            victim.await_work()
            victim.replace_worker()
        with fails("UNAVAILABLE", "signal 9"):
            running.result(10)
