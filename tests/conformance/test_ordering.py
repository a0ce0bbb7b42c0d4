"""Queues keep their order, and timelines order work across queues and devices."""

import numpy as np

from tests.conformance.calls import PATIENCE, ramp, slow_work
from tests.support.errors import fails


def test_a_queue_runs_calls_copies_and_fills_in_order(client, queue, general):
    model = general.using(entry="double_and_increment")
    x, y = (client.upload(queue.device, ramp(1000)) for _ in range(2))
    submissions = []
    for _ in range(10):
        submissions.append(queue.fill(x.buffer, 0))
        for _ in range(20):
            submissions.append(queue.call(model, [x], [y]))
            submissions.append(queue.copy(y.buffer, x.buffer))
    for submission in submissions:
        submission.wait(PATIENCE)
    np.testing.assert_array_equal(x.numpy(), np.full(1000, 2**20 - 1))


def test_a_long_pipeline_loses_nothing(client, queue, increment):
    x, y = (client.zeros(queue.device, [1], np.float32) for _ in range(2))
    submissions = [queue.call(increment, [a], [b]) for a, b in [(x, y), (y, x)] * 1000]
    for submission in submissions:
        submission.wait(PATIENCE)
    assert x.numpy() == 2000


def test_a_timeline_only_rises(client):
    timeline = client.timeline()
    assert timeline.value == 0
    timeline.signal(5)
    assert timeline.wait(3) == 5
    for value in (5, 4):
        with fails("INVALID_ARGUMENT", f"to {value}", "5"):
            timeline.signal(value)
    timeline.signal(2**64 - 1)
    assert timeline.wait(2**64 - 1) == 2**64 - 1


def test_work_waits_for_the_host_and_holds_back_only_its_queue(client, queue):
    gate, buffer = client.timeline(), client.buffer(queue.device, 2)
    first = queue.fill(buffer, 1, size=1, wait=[(gate, 2)])
    second = queue.fill(buffer, 2, offset=1)
    gate.signal(1)
    client.queue(queue.device).fill(client.buffer(queue.device, 1), 3).wait(PATIENCE)
    assert not first.done and not second.done
    assert list(buffer.read()) == [0, 0]
    gate.signal(7)
    second.wait(PATIENCE)
    assert list(buffer.read()) == [1, 2]


def test_a_wait_may_come_before_its_signal(client, device, increment):
    timeline = client.timeline()
    tensors = [client.upload(device, ramp(100)) for _ in range(13)]
    for step in reversed(range(12)):
        client.queue(device).call(
            increment,
            [tensors[step]],
            [tensors[step + 1]],
            wait=[(timeline, step)],
            signal=[(timeline, step + 1)],
        )
    assert timeline.wait(12, PATIENCE) == 12
    np.testing.assert_array_equal(tensors[-1].numpy(), ramp(100) + 12)


def test_a_signal_comes_after_its_work_has_ended(client, queue, general):
    model, steps, middle, answer = slow_work(client, general, queue.device)
    timeline, result = client.timeline(), client.zeros(queue.device, (), np.uint64)
    queue.call(model, [steps], [middle], signal=[(timeline, 1)])
    consumer = client.queue(queue.device, priority=100)
    consumer.copy(middle.buffer, result.buffer, wait=[(timeline, 1)], signal=[(timeline, 2)])
    timeline.wait(2, PATIENCE)
    assert result.numpy() == answer


def test_work_needs_all_its_waits_and_gives_all_its_signals(client, queue):
    a, b, c, d = (client.timeline() for _ in range(4))
    join = queue.barrier(wait=[(a, 1), (b, 1)], signal=[(c, 3), (d, 4)])
    client.queue(queue.device).barrier(signal=[(a, 1)]).wait(PATIENCE)
    assert not join.done and c.value == 0
    b.signal(1)
    join.wait(PATIENCE)
    assert (c.value, d.value) == (3, 4)


def test_many_blocked_queues_leave_room_for_one_that_is_ready(client, device):
    gate, buffer = client.timeline(), client.buffer(device, 64)
    blocked = [
        client.queue(device).fill(buffer, i, offset=i, size=1, wait=[(gate, 1)]) for i in range(64)
    ]
    client.queue(device, priority=-100).fill(buffer, 0xFF, signal=[(gate, 1)])
    for submission in blocked:
        submission.wait(PATIENCE)
    assert list(buffer.read()) == list(range(64))


def test_devices_take_turns_on_one_timeline(pair):
    client, general, *devices = pair
    timeline, model = client.timeline(), general.using(entry="increment")
    results = []
    # All of the second device's work is submitted before any that it waits for.
    for turn, device in reversed(list(enumerate(devices))):
        queue = client.queue(device)
        x, y = (client.zeros(device, [4], np.float32) for _ in range(2))
        for step in range(turn, 40, 2):
            queue.call(model, [x], [y], wait=[(timeline, step)], signal=[(timeline, step + 1)])
            x, y = y, x
        results.append(x)
    assert timeline.wait(40, PATIENCE) == 40
    assert [list(result.numpy()) for result in results] == [[20] * 4] * 2


def test_a_wait_on_another_device_lasts_until_its_work_has_ended(pair):
    client, general, producer, consumer = pair
    model, steps, result, answer = slow_work(client, general, producer)
    timeline = client.timeline()
    after = client.queue(consumer).barrier(wait=[(timeline, 1)])
    client.queue(producer).call(model, [steps], [result], signal=[(timeline, 1)])
    after.wait(PATIENCE)
    assert result.numpy() == answer
