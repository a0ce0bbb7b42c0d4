"""What becomes of clients' buffers when their worker dies."""

import os
import signal

import numpy as np
import pytest
import shunter

from tests.fault.faults import PATIENCE, WEIGHT, Victim, X, milliseconds
from tests.support import vulkan
from tests.support.card import Card, needs_stand_in
from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails


@pytest.fixture
def suspect(victim, guilty):
    """It holds X, and a call that crashed had its first element for an output."""
    tensor, time = victim.client.upload("cpu:0", X), victim.client.upload("cpu:0", milliseconds(0))
    output = tensor.buffer.view(np.uint32, [])
    with fails("UNAVAILABLE"):
        victim.client.queue("cpu:0").call(guilty.using(entry="crash"), [time], [output]).wait()
    victim.await_restarts(1)
    assert time.numpy() == 0
    return tensor


def outputs_for_innocent(client):
    return [client.zeros("cpu:0", like.shape, like.dtype) for like in (X, WEIGHT)]


def test_nothing_reads_a_suspect_buffer_until_it_is_trusted(victim, innocent, suspect):
    client, queue = victim.client, victim.client.queue("cpu:0")
    outputs = outputs_for_innocent(client)
    with shunter.connect(victim.daemon.address) as other:
        attempts = [
            suspect.numpy,
            lambda: queue.copy(suspect.buffer, outputs[0].buffer).wait(PATIENCE),
            lambda: queue.call(innocent, [suspect], outputs).wait(PATIENCE),
            other.accept_buffer(suspect.buffer.grant()).read,
        ]
        # Twice, since a worker learns from the first what a local client's handles mean.
        for attempt in attempts * 2:
            with fails("DATA_LOSS", "suspect", "signal 11"):
                attempt()
        suspect.buffer.trust()
        for attempt in attempts:
            attempt()
    np.testing.assert_array_equal(outputs[0].numpy(), X)


def test_it_is_sound_once_all_of_it_has_been_overwritten(victim, suspect):
    queue, other = victim.client.queue("cpu:0"), victim.client.upload("cpu:0", X + 1)
    queue.fill(suspect.buffer, 0, size=64).wait(PATIENCE)
    suspect.buffer.write(X[:16], 192)
    with fails("DATA_LOSS"):
        suspect.numpy()
    queue.copy(other.buffer, suspect.buffer, destination_offset=64, size=128).wait(PATIENCE)
    np.testing.assert_array_equal(suspect.numpy(), [*[0] * 16, *X[:32] + 1, *X[:16]])


def test_a_call_that_gives_all_of_it_clears_it_too(victim, innocent, suspect):
    client = victim.client
    outputs = suspect, outputs_for_innocent(client)[1]
    client.queue("cpu:0").call(innocent, [client.upload("cpu:0", -X)], outputs).wait(PATIENCE)
    np.testing.assert_array_equal(suspect.numpy(), -X)


def test_it_stays_suspect_through_the_next_death(victim, suspect):
    victim.replace_worker()
    with fails("DATA_LOSS"):
        suspect.numpy()


def test_work_that_had_not_started_or_had_ended_taints_nothing(victim):
    client, queue = victim.client, victim.client.queue("cpu:0")
    tensor, never = client.upload("cpu:0", X), client.timeline()
    queue.fill(tensor.buffer, 0, size=8).wait(PATIENCE)
    blocked = queue.fill(tensor.buffer, 1, wait=[(never, 1)])
    victim.await_work()
    for _ in range(2):
        victim.replace_worker()
        np.testing.assert_array_equal(tensor.numpy(), [0, 0, *X[2:]])
    with fails("UNAVAILABLE"):
        blocked.wait(PATIENCE)


def test_a_pooled_buffer_goes_with_its_worker(victim):
    pooled = victim.client.queue("cpu:0").allocate(64)
    pooled.write(X[:16])
    victim.replace_worker()
    with fails("UNAVAILABLE", "was lost"):
        pooled.read()


def test_a_mapping_is_still_the_buffer(own_daemon):
    with shunter.connect(own_daemon.address) as client:
        tensor = client.upload("cpu:0", X)
        mapped = np.from_dlpack(tensor)
        Victim(own_daemon, client).replace_worker()
        client.queue("cpu:0").fill(tensor.buffer, 0, offset=8).wait(PATIENCE)
        np.testing.assert_array_equal(mapped, [0, 1, *[0] * 62])


def test_a_copy_whose_source_loses_its_worker_taints_its_destination(tmp_path):
    """The stand-in's memory is its own worker's, so that worker is what the copy waits for."""
    with (
        vulkan.start(tmp_path, stand_in="plain") as daemon,
        shunter.connect(daemon.address) as client,
    ):
        card = Victim(daemon, client, "vulkan:0")
        source, destination = client.upload(card.name, X), client.upload("cpu:0", -X)
        np.testing.assert_array_equal(destination.numpy(), -X)
        card.await_idle()
        os.kill(card.describe().worker_pid, signal.SIGSTOP)
        copy = client.queue("cpu:0").copy(source.buffer, destination.buffer)
        card.await_work()
        card.replace_worker()
        with fails("UNAVAILABLE", "vulkan:0's worker"):
            copy.wait(PATIENCE)
        with fails("DATA_LOSS", "vulkan:0's worker"):
            destination.numpy()
        np.testing.assert_array_equal(source.numpy(), X)


@pytest.mark.parametrize("transport", ["ring", "grpc"])
def test_work_that_is_queued_behind_such_a_copy_does_not_read_its_destination(
    tmp_path, innocent_file, transport, monkeypatch
):
    monkeypatch.setenv("SHUNTER_TRANSPORT", transport)
    with (
        vulkan.start(tmp_path, stand_in="plain") as daemon,
        shunter.connect(daemon.address) as client,
    ):
        card, queue = Victim(daemon, client, "vulkan:0"), client.queue("cpu:0")
        model, done = client.load(innocent_file, device="cpu:0"), client.timeline()
        source, destination = client.upload(card.name, X), client.upload("cpu:0", -X)
        y, w = outputs_for_innocent(client)
        # The worker learns the handles, and then asks the front nothing.
        queue.call(model, [destination], [y, w]).wait(PATIENCE)
        queue.fill(y.buffer, 0).wait(PATIENCE)
        card.await_idle()
        os.kill(card.describe().worker_pid, signal.SIGSTOP)
        queue.copy(source.buffer, destination.buffer)
        queue.barrier(signal=[(done, 1)])
        readers = [
            queue.copy(destination.buffer, y.buffer, signal=[(done, 2)]),
            queue.call(model, [destination], [y, w]),
        ]
        writer = queue.call(model, [y], [destination, w])
        client.queue("cpu:0").barrier().wait(PATIENCE)
        card.await_work()
        card.replace_worker()
        for reader in readers:
            with fails("DATA_LOSS", "suspect"):
                reader.wait(PATIENCE)
        writer.wait(PATIENCE)
        done.wait(1, PATIENCE)
        assert not y.numpy().any()


@needs_stand_in
def test_cuda_memory_passes_to_the_spare_by_its_fd(tmp_path):
    with (
        Daemon(tmp_path, ["--devices", "cuda"], Card().env) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        card, tensor = Victim(daemon, client, "cuda:0"), client.upload("cuda:0", X)
        spare = card.await_spare()
        card.replace_worker()
        assert card.describe().worker_pid == spare
        np.testing.assert_array_equal(tensor.numpy(), X)


def test_a_buffer_that_has_survived_counts_against_the_budget_until_it_is_released(tmp_path):
    with (
        Daemon(tmp_path, ["--devices", "cpu", "--memory-budget", str(16 << 20)]) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        victim, buffer = Victim(daemon, client), client.buffer("cpu:0", 10 << 20)
        victim.replace_worker()
        assert victim.metric("buffer_bytes") == buffer.size
        with fails("RESOURCE_EXHAUSTED"):
            client.buffer("cpu:0", buffer.size)
        buffer.release()
        eventually(lambda: victim.metric("memory_bytes") < buffer.size)
        client.buffer("cpu:0", buffer.size)
