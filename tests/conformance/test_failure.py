"""Failure, deadlines and cancellation flow down timelines, and nothing hangs."""

import numpy as np
import pytest
import shunter

from tests.conformance.calls import PATIENCE, slow_work
from tests.support.errors import fails


def test_failure_stops_dependants_with_the_first_cause(client, queue):
    first, second = client.timeline(), client.timeline()
    buffer = client.buffer(queue.device, 4)
    last = client.queue(queue.device).fill(buffer, 1, wait=[(second, 1)])
    middle = client.queue(queue.device).fill(buffer, 2, wait=[(first, 1)], signal=[(second, 1)])
    cause = queue.fill(buffer, 3, size=12345, signal=[(first, 1)])
    for submission in (cause, middle, last):
        with fails("OUT_OF_RANGE", "12345"):
            submission.wait(PATIENCE)
    with fails("OUT_OF_RANGE", "12345"):
        second.wait(1, PATIENCE)
    assert not buffer.read().any()


def test_a_queue_carries_on_after_a_failure(client, queue):
    buffer = client.buffer(queue.device, 1)
    failed = queue.fill(buffer, 1, size=2)
    queue.fill(buffer, 2).wait(PATIENCE)
    with fails("OUT_OF_RANGE"):
        failed.wait(PATIENCE)
    assert buffer.read() == 2


def test_values_reached_before_a_failure_stay_good(client, queue):
    timeline = client.timeline()
    timeline.signal(3)
    early = queue.barrier(wait=[(timeline, 4)])
    timeline.fail("the camera was unplugged")
    assert timeline.wait(3) == 3
    queue.barrier(wait=[(timeline, 3)]).wait(PATIENCE)
    for submission in (early, queue.barrier(wait=[(timeline, 4)])):
        with fails("ABORTED", "the camera was unplugged"):
            submission.wait(PATIENCE)


def test_failure_does_not_overtake_earlier_work_on_its_timeline(client, queue, general):
    model, steps, result, answer = slow_work(client, general, queue.device)
    timeline = client.timeline()
    queue.call(model, [steps], [result], signal=[(timeline, 1)])
    queue.fill(result.buffer, 0, size=12345, signal=[(timeline, 2)])
    with fails("OUT_OF_RANGE", "12345"):
        timeline.wait(2, PATIENCE)
    assert timeline.wait(1, PATIENCE) == 1
    assert result.numpy() == answer


def test_a_kernel_can_fail_its_call(client, device, call, module_files):
    if not device.startswith("cpu"):
        pytest.skip("only CPU kernels return a status")
    model, like = client.load(module_files["cpu_only"]), {"y": np.int32(0)}
    with fails("ABORTED", "report", "4242"):
        call(model, {"code": np.int32(4242)}, like)
    assert call(model, {"code": np.int32(0)}, like) == like


def test_failure_crosses_devices(pair):
    client, _, producer, consumer = pair
    timeline, buffer = client.timeline(), client.buffer(consumer, 1)
    dependant = client.queue(consumer).fill(buffer, 1, wait=[(timeline, 1)])
    client.queue(producer).fill(client.buffer(producer, 1), 1, size=12345, signal=[(timeline, 1)])
    with fails("OUT_OF_RANGE", "12345"):
        dependant.wait(PATIENCE)
    assert buffer.read() == 0


def test_work_that_misses_its_deadline_never_runs(client, queue):
    gate, done, buffer = client.timeline(), client.timeline(), client.buffer(queue.device, 1)
    late = queue.fill(buffer, 1, wait=[(gate, 1)], signal=[(done, 1)], timeout=0.01)
    with fails("DEADLINE_EXCEEDED", "timeout"):
        late.wait(PATIENCE)
    with fails("DEADLINE_EXCEEDED", "timeout"):
        done.wait(1, PATIENCE)
    gate.signal(1)
    queue.barrier(timeout=PATIENCE).wait(PATIENCE)
    assert buffer.read() == 0


def test_a_deadline_passes_behind_blocked_work(client, queue):
    gate = client.timeline()
    blocked = queue.barrier(wait=[(gate, 1)])
    with fails("DEADLINE_EXCEEDED", "timeout"):
        queue.barrier(timeout=0).wait(PATIENCE)
    gate.signal(1)
    blocked.wait(PATIENCE)


def test_giving_up_on_a_wait_harms_nothing(client, queue):
    gate = client.timeline()
    submission = queue.barrier(wait=[(gate, 1)])
    with fails("DEADLINE_EXCEEDED", "has not ended"):
        submission.wait(0.01)
    with fails("DEADLINE_EXCEEDED"):
        gate.wait(1, 0.01)
    gate.signal(1)
    submission.wait(PATIENCE)


def test_cancelled_work_fails_its_signals_and_frees_its_queue(client, queue):
    gate, done, buffer = client.timeline(), client.timeline(), client.buffer(queue.device, 2)
    cancelled = queue.fill(buffer, 1, wait=[(gate, 1)], signal=[(done, 1)])
    behind = queue.fill(buffer, 2, size=1)
    cancelled.cancel()
    with fails("CANCELLED", "cancel"):
        cancelled.wait(PATIENCE)
    with fails("CANCELLED", "cancel"):
        done.wait(1, PATIENCE)
    behind.wait(PATIENCE)
    behind.cancel()
    behind.wait(PATIENCE)
    assert list(buffer.read()) == [2, 0]


def test_a_timeline_that_nothing_can_signal_fails_its_waiters(client, queue):
    timeline = client.timeline()
    waiter = queue.barrier(wait=[(timeline, 1)])
    del timeline
    with fails("CANCELLED", "released"):
        waiter.wait(PATIENCE)


def test_a_released_timeline_still_carries_the_signals_submitted(client, queue):
    gate, link = client.timeline(), client.timeline()
    waiter = client.queue(queue.device).barrier(wait=[(link, 1)], signal=[(gate, 2)])
    queue.barrier(wait=[(gate, 1)], signal=[(link, 1)])
    link.release()
    gate.signal(1)
    waiter.wait(PATIENCE)
    assert gate.value == 2


def test_a_client_that_leaves_mid_work_disturbs_no_other(client, address, device, general):
    with shunter.connect(address) as leaver:
        model, steps, result, answer = slow_work(leaver, general, device)
        queue, gate = leaver.queue(device), leaver.timeline()
        queue.call(model, [steps], [result])
        blocked = queue.call(model, [steps], [result], wait=[(gate, 1)])
        leaver.queue(device).barrier().wait(PATIENCE)
        count = steps.numpy()
    with fails("FAILED_PRECONDITION", "closed"):
        blocked.wait(PATIENCE)
    assert model.using(device=device)(count) == answer


def test_a_buffer_on_another_device_is_refused(pair):
    client, _, here, there = pair
    with fails("INVALID_ARGUMENT", here, there):
        client.queue(here).fill(client.buffer(there, 1), 1).wait(PATIENCE)
