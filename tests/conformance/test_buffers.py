"""Buffers: transfers, copies, fills and lifetime."""

import numpy as np
import pytest

from tests.conformance.calls import PATIENCE, ramp, slow_work


def noise(size):
    return np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)


@pytest.mark.parametrize("size", [0, 1, 1 << 20, (5 << 20) + 3])
def test_bytes_come_back_as_written(client, device, size):
    buffer = client.buffer(device, size)
    buffer.write(noise(size))
    np.testing.assert_array_equal(buffer.read(), noise(size))


def test_transfers_touch_only_their_range(client, device):
    expected = np.zeros(4 << 20, np.uint8)
    buffer = client.buffer(device, len(expected))
    data = noise((2 << 20) + 1)
    buffer.write(data, offset=13)
    expected[13 : 13 + len(data)] = data
    np.testing.assert_array_equal(buffer.read(), expected)
    np.testing.assert_array_equal(buffer.read(999, 77), expected[999:1076])
    assert buffer.read(len(expected)).size == 0


@pytest.mark.parametrize("size", [100, 3 << 20])
def test_new_buffers_hold_zeros_where_old_ones_were(client, queue, size):
    for _ in range(4):
        buffer = client.buffer(queue.device, size)
        assert not buffer.read().any()
        queue.fill(buffer, 0xFF).wait(PATIENCE)
        buffer.release()


@pytest.mark.parametrize("size", [0, 1, 4099])
def test_queues_copy_and_fill_at_any_byte(client, queue, size):
    data = noise(5000)
    source = client.upload(queue.device, data).buffer
    target = client.buffer(queue.device, 10_000)
    queue.fill(target, 9, offset=1, size=size)
    queue.copy(source, target, source_offset=3, destination_offset=5001, size=size).wait(PATIENCE)
    expected = np.zeros(10_000, np.uint8)
    expected[1 : 1 + size] = 9
    expected[5001 : 5001 + size] = data[3 : 3 + size]
    np.testing.assert_array_equal(target.read(), expected)


def test_one_buffer_can_hold_an_input_and_an_output(client, queue, increment):
    buffer = client.buffer(queue.device, 128)
    x, y = buffer.view(np.float32, [16]), buffer.view(np.float32, [16], 64)
    x.write(ramp(16))
    queue.call(increment, [x], [y])
    queue.copy(buffer, buffer, source_offset=64).wait(PATIENCE)
    np.testing.assert_array_equal(x.numpy(), ramp(16) + 1)


@pytest.mark.parametrize("explicitly", [True, False])
def test_waiting_work_keeps_what_was_released(client, device, increment, explicitly):
    gate, queue = client.timeline(), client.queue(device)
    x, y = client.upload(device, ramp(5000)), client.zeros(device, [5000], np.float32)
    submission = queue.call(increment, [x], [y], wait=[(gate, 1)])
    if explicitly:
        x.buffer.release()
        queue.release()
    del x, queue
    # This would take the place of the input, had that been freed.
    other = client.queue(device)
    other.barrier().wait(PATIENCE)
    other.fill(client.buffer(device, 20_000), 0xFF).wait(PATIENCE)
    gate.signal(1)
    submission.wait(PATIENCE)
    np.testing.assert_array_equal(y.numpy(), ramp(5000) + 1)


def test_running_work_keeps_what_was_released(client, queue, general):
    model, steps, middle, answer = slow_work(client, general, queue.device)
    result = client.zeros(queue.device, (), np.uint64)
    queue.call(model, [steps], [middle])
    last = queue.copy(middle.buffer, result.buffer)
    steps.buffer.release()
    middle.buffer.release()
    last.wait(PATIENCE)
    assert result.numpy() == answer
