"""Grants, back-pressure and asyncio, which work over every transport."""

import asyncio
import threading

import numpy as np
import pytest
import shunter

from tests.conformance.calls import PATIENCE, ramp
from tests.support.errors import fails


@pytest.fixture
def other(address):
    with shunter.connect(address) as other:
        yield other


def test_a_granted_buffer_is_the_same_memory_and_outlives_its_maker(client, other, device):
    mine = client.upload(device, ramp(100))
    theirs = other.accept_buffer(mine.buffer.grant())
    assert (theirs.device, theirs.size) == (device, 400)
    queue = other.queue(device)
    for byte in (7, 8):
        queue.fill(theirs, byte, size=4).wait(PATIENCE)
        assert list(mine.buffer.read(0, 4)) == [byte] * 4
    client.close()
    np.testing.assert_array_equal(theirs.view(np.float32, [99], 4).numpy(), ramp(100)[1:])


def test_a_token_works_once_for_its_kind_while_its_handle_lasts(client, other, device):
    buffer = client.buffer(device, 8)
    token, lapsing = buffer.grant(), buffer.grant()
    with fails("INVALID_ARGUMENT", "for a buffer, not a timeline"):
        other.accept_timeline(token)
    other.accept_buffer(token)
    buffer.release()
    for bad in (token, lapsing, "", "x", lapsing[:-1] + "-"):
        with fails("NOT_FOUND", "no grant has this token"):
            other.accept_buffer(bad)


def test_a_granted_timeline_orders_two_clients_queues(client, other, queue, device):
    mine = client.timeline()
    theirs, their_queue = other.accept_timeline(mine.grant(may_signal=True)), other.queue(device)
    for turn in range(0, 20, 2):
        answer = their_queue.barrier(wait=[(theirs, turn + 1)], signal=[(theirs, turn + 2)])
        assert not answer.done
        queue.barrier(signal=[(mine, turn + 1)])
        assert mine.wait(turn + 2, PATIENCE) == turn + 2


def test_a_client_that_may_only_wait_can_neither_signal_nor_fail_it(client, other, device):
    mine = client.timeline()
    theirs, queue = other.accept_timeline(mine.grant()), other.queue(device)
    queue.barrier(wait=[(theirs, 0)]).wait(PATIENCE)
    for attempt in (
        lambda: theirs.signal(1),
        lambda: theirs.fail("no"),
        lambda: theirs.grant(may_signal=True),
        lambda: queue.barrier(signal=[(theirs, 1)]).wait(PATIENCE),
    ):
        with fails("PERMISSION_DENIED", "waiting only"):
            attempt()
    other.close()
    mine.signal(1)
    assert mine.value == 1


def test_a_timeline_fails_when_a_client_that_may_signal_it_ends(client, other, queue):
    mine = client.timeline()
    theirs = other.accept_timeline(mine.grant(may_signal=True))
    theirs.signal(1)
    waiting = queue.barrier(wait=[(mine, 2)])
    other.close()
    with fails("CANCELLED", "could signal the timeline has ended"):
        waiting.wait(PATIENCE)
    assert mine.wait(1) == 1


def test_a_timeline_lasts_until_its_last_signaller_lets_go(client, other):
    mine = client.timeline()
    signaller = other.accept_timeline(mine.grant(may_signal=True))
    watcher = other.accept_timeline(mine.grant())
    mine.release()
    signaller.signal(1)
    signaller.release()
    assert watcher.wait(1) == 1
    with fails("CANCELLED", "released at 1"):
        watcher.wait(2, PATIENCE)


def test_a_handle_stops_working_at_its_release_though_it_has_been_used(client, queue, device):
    buffer, timeline = client.buffer(device, 8), client.timeline()
    for value in (1, 2):
        queue.fill(buffer, 1, signal=[(timeline, value)]).wait(PATIENCE)
        assert timeline.value == value
    buffer.release()
    timeline.release()
    with fails("NOT_FOUND", "released"):
        queue.fill(buffer, 1).wait(PATIENCE)
    with fails("NOT_FOUND", "released"):
        queue.barrier(wait=[(timeline, 1)]).wait(PATIENCE)


def test_threads_submit_together_and_each_keeps_its_order(client, device, increment):
    results = {}

    def count(start):
        queue = client.queue(device)
        pair = [client.upload(device, np.float32([start])), client.zeros(device, [1], np.float32)]
        for step in range(400):
            submission = queue.call(increment, [pair[step % 2]], [pair[1 - step % 2]])
            if step % 7 == 0:
                submission.wait(PATIENCE)
        submission.wait(PATIENCE)
        results[start] = pair[0].numpy()[0]

    threads = [threading.Thread(target=count, args=[start]) for start in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {start: start + 400 for start in range(4)}


def test_asyncio_waits_without_blocking_its_loop(client, queue, increment):
    async def main():
        gate, done = client.timeline(), client.timeline()
        submission = queue.barrier(wait=[(gate, 1)], signal=[(done, 5)])
        waits = asyncio.gather(submission.wait_async(), done.wait_async(5))
        np.testing.assert_array_equal(await increment.call_async(ramp(3)), ramp(3) + 1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(gate.wait_async(1), 0.01)
        assert not waits.done()
        gate.signal(1)
        assert await waits == [None, 5]
        gate.fail("no more")
        with fails("ABORTED", "no more"):
            await gate.wait_async(2)

    asyncio.run(main())
