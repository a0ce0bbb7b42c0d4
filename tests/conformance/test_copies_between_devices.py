"""A copy between two devices is work on a queue like any other."""

import numpy as np
import pytest

from tests.conformance.calls import PATIENCE, slow_work
from tests.support.errors import fails


@pytest.mark.parametrize("side", [0, 1])
def test_it_moves_its_range_and_nothing_else(pair, side):
    client, _, *devices = pair
    data = np.random.default_rng(0).integers(1, 256, 70_001, np.uint8)
    source, target = client.upload(devices[0], data).buffer, client.buffer(devices[1], data.size)
    queue = client.queue(devices[side])
    queue.copy(source, target, size=0)
    queue.copy(source, target, source_offset=3, destination_offset=5, size=69_990).wait(PATIENCE)
    np.testing.assert_array_equal(target.read(), np.pad(data[3:69_993], (5, 6)))


def test_it_keeps_its_place_on_its_queue(pair):
    client, general, here, there = pair
    model, steps, result, answer = slow_work(client, general, here)
    queue, copied = client.queue(here), client.zeros(there, (), np.uint64)
    queue.call(model, [steps], [result])
    queue.copy(result.buffer, copied.buffer)
    queue.fill(result.buffer, 0).wait(PATIENCE)
    assert (copied.numpy(), result.numpy()) == (answer, 0)


def test_a_pipeline_submitted_ahead_gives_each_item_its_own_result(pair):
    client, general, first, second = pair
    model, count = general.using(entry="increment"), 12
    made, moved, used = (client.timeline() for _ in range(3))
    producer, mover, consumer = client.queue(first), client.queue(second), client.queue(second)
    near, far = ([client.zeros(on, [4], np.float32) for _ in range(2)] for on in (first, second))
    results = [client.zeros(second, [4], np.float32) for _ in range(count)]
    for item in range(count):
        slot, free, done = item % 2, max(item - 1, 0), item + 1
        x = client.upload(first, np.full(4, 10 * item, np.float32))
        consumer.call(
            model, [far[slot]], [results[item]], wait=[(moved, done)], signal=[(used, done)]
        )
        waits = [(made, done), (used, free)]
        mover.copy(near[slot].buffer, far[slot].buffer, wait=waits, signal=[(moved, done)])
        producer.call(model, [x], [near[slot]], wait=[(moved, free)], signal=[(made, done)])
    used.wait(count, PATIENCE)
    assert [result.numpy()[0] for result in results] == [10 * item + 2 for item in range(count)]


@pytest.mark.parametrize("code", ["ABORTED", "CANCELLED", "DEADLINE_EXCEEDED", "OUT_OF_RANGE"])
def test_one_that_fails_copies_nothing_and_frees_its_queue(pair, code):
    client, _, here, there = pair
    source, target = client.upload(there, np.uint8(7)).buffer, client.buffer(here, 1)
    queue, gate, done = client.queue(here), client.timeline(), client.timeline()
    copy = queue.copy(
        source,
        target,
        size=2 if code == "OUT_OF_RANGE" else 1,
        wait=[(gate, 1)],
        signal=[(done, 1)],
        timeout=0.01 if code == "DEADLINE_EXCEEDED" else None,
    )
    if code == "ABORTED":
        gate.fail("no input")
    elif code == "CANCELLED":
        copy.cancel()
    for wait in (lambda: copy.wait(PATIENCE), lambda: done.wait(1, PATIENCE)):
        with fails(code):
            wait()
    queue.barrier().wait(PATIENCE)
    assert target.read() == 0


def test_it_keeps_buffers_that_are_released(pair):
    client, _, here, there = pair
    source, target = client.upload(there, np.uint8(7)).buffer, client.buffer(here, 1)
    gate = client.timeline()
    copy = client.queue(here).copy(source, target, wait=[(gate, 1)])
    source.release()
    gate.signal(1)
    copy.wait(PATIENCE)
    assert target.read() == 7
