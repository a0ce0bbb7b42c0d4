"""Buffers that are allocated and freed in a queue's order."""

import numpy as np
import pytest

from tests.conformance.calls import PATIENCE, ramp
from tests.support.errors import fails

X = ramp(1000)


def vector(buffer):
    return buffer.view(X.dtype, X.shape)


def test_work_between_an_allocation_and_its_free_needs_no_wait(client, queue, increment):
    x, y = client.upload(queue.device, X), client.zeros(queue.device, X.shape, X.dtype)
    gate = client.timeline()
    first = queue.allocate(X.nbytes, wait=[(gate, 1)])
    queue.call(increment, [x], [vector(first)])
    second = queue.allocate(X.nbytes)
    queue.call(increment, [vector(first)], [vector(second)])
    queue.free(first)
    queue.copy(second, y.buffer)
    freed = queue.free(second)
    gate.signal(1)
    freed.wait(PATIENCE)
    np.testing.assert_array_equal(y.numpy(), X + 2)


def test_memory_that_is_used_again_starts_as_zeros(queue):
    for size in (0, 1, 1000, 3 << 20):
        buffer = queue.allocate(size)
        queue.fill(buffer, 7).wait(PATIENCE)
        assert buffer.read().tobytes() == b"\7" * size
        queue.free(buffer)
        assert queue.allocate(buffer).read().tobytes() == bytes(size)


def test_a_buffer_without_memory_fails_only_the_work_that_uses_it(client, queue, increment):
    buffer, ordinary = queue.allocate(X.nbytes), client.upload(queue.device, X)
    queue.free(buffer)
    for work in (queue.fill(buffer, 1), queue.call(increment, [vector(buffer)], [ordinary])):
        with fails("FAILED_PRECONDITION", "pooled buffer", "freed"):
            work.wait(PATIENCE)
    with fails("FAILED_PRECONDITION", "no memory to free"):
        queue.free(buffer).wait(PATIENCE)
    with fails("INVALID_ARGUMENT", "only a pooled buffer"):
        queue.free(ordinary.buffer).wait(PATIENCE)
    with fails("RESOURCE_EXHAUSTED", "cannot allocate 64.0 TiB"):
        queue.fill(queue.allocate(1 << 46), 1).wait(PATIENCE)
    never = client.timeline()
    with fails("DEADLINE_EXCEEDED", "has no memory", "timeout passed"):
        queue.fill(queue.allocate(8, wait=[(never, 1)], timeout=0.01), 1).wait(PATIENCE)
    queue.copy(ordinary.buffer, queue.allocate(buffer))
    done = client.timeline()
    queue.allocate(buffer, signal=[(done, 1)])
    with fails("FAILED_PRECONDITION", "has memory already"):
        done.wait(1, PATIENCE)
    with fails("FAILED_PRECONDITION", "allocation", "has memory already"):
        buffer.read()
    np.testing.assert_array_equal(vector(buffer).numpy(), X)


def test_only_a_pooled_buffer_of_the_queues_device_is_allocated(pair):
    client, _, first, second = pair
    queue = client.queue(first)
    with pytest.raises(ValueError, match="is not pooled"):
        queue.allocate(client.buffer(first, 8))
    with pytest.raises(ValueError, match=f"by a queue on {first}"):
        queue.allocate(client.queue(second).allocate(8))


def test_a_pooled_buffer_can_be_copied_to_another_device(pair):
    client, _, first, second = pair
    here, there = client.queue(first), client.queue(second)
    source, target = here.allocate(X.nbytes), there.allocate(X.nbytes)
    source.write(X)
    there.copy(source, target).wait(PATIENCE)
    np.testing.assert_array_equal(vector(target).numpy(), X)
