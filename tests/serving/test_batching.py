"""Requests that wait for a busy model run together.

A batch never waits on an idle device, so each test first occupies the model.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shunter

from tests.serving.configs import gated, tensor, x_to_y
from tests.serving.gate import FAILS, FAILURE_CODE, rows
from tests.support import onnx_models
from tests.support.daemon import eventually
from tests.support.kserve import call, http_client, rejected, start, statistics

PENDING = 'shunter_pending_requests{device="cpu:0"}'
BATCHING = "dynamic_batching {}\n"
ONE_INSTANCE = "instance_group { count: 1 kind: KIND_CPU }\n"
AN_HOUR = "dynamic_batching { max_queue_delay_microseconds: 3600000000 }\n"


@pytest.fixture
def remote(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SHUNTER_TRANSPORT", "grpc")
        with shunter.connect(server.address) as client:
            assert not client.local
            patch.undo()
            yield client


@pytest.fixture
def await_pending(server, remote):
    """Waits until the worker has this many of the front's calls."""

    def await_pending(count):
        eventually(lambda: server.metrics()[PENDING] == count)
        # The worker answers this only after it has read what the front sent before.
        remote.buffer("cpu:0", 1).release()

    return await_pending


@pytest.fixture
def line_up(server, grpc, await_pending):
    """Sends requests, each once the last has reached the worker, and gives their futures."""

    def line_up(model, *inputs, **options):
        futures, before = [], server.metrics()[PENDING]
        for x in inputs:
            futures.append(start(grpc, model, {"x": x}, **options))
            await_pending(before + len(futures))
        return futures

    return line_up


@pytest.fixture
def full_device(grpc, gate, await_pending):
    """Occupies every lane, which is how a model that has no gate is made to wait."""

    @contextlib.contextmanager
    def full_device():
        with gate.closed() as ticket:
            # More than any CPU device has lanes.
            futures = [start(grpc, "gate", {"x": rows(ticket)}) for _ in range(16)]
            await_pending(len(futures))
            eventually(lambda: len(gate.batches()) >= 2)
            yield
        for future in futures:
            future.result()

    return full_device


def answers(futures):
    return [future.result().as_numpy("y").flatten().tolist() for future in futures]


def batch_sizes(grpc, model):
    return {
        each.batch_size: each.compute_infer.count for each in statistics(grpc, model).batch_stats
    }


def test_waiting_requests_run_as_one_and_each_gets_its_own_rows(grpc, gate, deploy, line_up):
    model = deploy(gate.module, gated(BATCHING))
    with gate.occupying(grpc, model):
        futures = line_up(model, rows(10), rows(20, 30), rows(40))
    assert answers(futures) == [[11], [21, 31], [41]]
    assert gate.batches() == [[10, 20, 30, 40]]
    counts = statistics(grpc, model)
    assert (counts.inference_count, counts.execution_count) == (5, 2)
    assert batch_sizes(grpc, model) == {1: 1, 4: 1}


def test_an_idle_device_starts_a_lone_request_whatever_the_delay(grpc, gate, deploy):
    model = deploy(gate.module, gated(AN_HOUR))
    assert call(grpc, model, rows(10)).tolist() == [[11]]
    assert gate.batches() == [[10]]


def test_a_partial_batch_starts_once_the_device_falls_idle(grpc, gate, deploy, line_up):
    model = deploy(gate.module, gated(AN_HOUR))
    with gate.occupying(grpc, model):
        futures = line_up(model, rows(10), rows(20))
    assert answers(futures) == [[11], [21]]
    assert gate.batches() == [[10, 20]]


def test_a_preferred_size_starts_without_waiting_out_the_delay(grpc, gate, deploy, line_up):
    model = deploy(gate.module, gated(AN_HOUR.replace("{", "{ preferred_batch_size: 2")))
    with gate.occupying(grpc, "gate"):
        futures = [*line_up(model, rows(10)), start(grpc, model, {"x": rows(20)})]
        assert answers(futures) == [[11], [21]]
    assert gate.batches() == [[10, 20]]


def test_a_busy_device_holds_a_request_no_longer_than_the_delay(grpc, gate, deploy):
    model = deploy(gate.module, gated("dynamic_batching { max_queue_delay_microseconds: 20000 }"))
    with gate.occupying(grpc, "gate"):
        assert call(grpc, model, rows(10)).tolist() == [[11]]


def test_without_dynamic_batching_requests_run_apart(grpc, gate, deploy, line_up):
    model = deploy(gate.module, gated())
    with gate.occupying(grpc, model):
        futures = line_up(model, rows(10), rows(20, 30, 40))
    assert answers(futures) == [[11], [21, 31, 41]]
    assert gate.batches() == [[10], [20, 30, 40]]


def test_a_batch_stops_at_max_batch_size_and_splits_no_request(grpc, gate, deploy, line_up):
    model = deploy(gate.module, gated(BATCHING, max_batch_size=4))
    with gate.occupying(grpc, model):
        futures = line_up(model, rows(10), rows(20), rows(30, 40, 50), rows(60, 70, 80, 90))
    assert answers(futures) == [[11], [21], [31, 41, 51], [61, 71, 81, 91]]
    first, second, third = gate.batches()
    assert (first, second[:3], third) == ([10, 20], [30, 40, 50], [60, 70, 80, 90])


@pytest.mark.parametrize(
    ("settings", "limit", "count", "padded"),
    [("", 8, 3, 4), ("", 8, 5, 8), ("", 6, 5, 6), ("preferred_batch_size: [6]", 8, 5, 6)],
)
def test_a_modules_batch_is_padded_to_a_bucket(
    grpc, gate, deploy, line_up, settings, limit, count, padded
):
    model = deploy(gate.module, gated(f"dynamic_batching {{ {settings} }}", limit))
    values = range(10, 10 + count)
    with gate.occupying(grpc, model):
        futures = line_up(model, *map(rows, values))
    assert answers(futures) == [[value + 1] for value in values]
    assert [len(batch) for batch in gate.batches()] == [padded]
    assert batch_sizes(grpc, model) == {1: 1, count: 1}


def test_a_failing_kernel_fails_only_the_request_that_caused_it(grpc, gate, deploy, line_up):
    model = deploy(gate.module, gated(BATCHING))
    with gate.occupying(grpc, model):
        first, bad, last = line_up(model, rows(10), rows(FAILS), rows(20, 30))
    assert answers([first, last]) == [[11], [21, 31]]
    with rejected(str(FAILURE_CODE)):
        bad.result()
    assert gate.batches()[0] == [10, FAILS, 20, 30]


def test_an_onnx_batch_is_not_padded(deploy, line_up, full_device):
    adds_batch_size = onnx_models.parse("""
        (int64[n, 1] x) => (int64[n, 1] y) { size = Shape<end = 1>(x)  y = Add(x, size) }""")
    model = deploy(adds_batch_size, x_to_y("INT64", "1", 8) + AN_HOUR + ONE_INSTANCE)
    with full_device():
        futures = line_up(model, *(np.array([[value]]) for value in (10, 20, 30)))
    assert answers(futures) == [[13], [23], [33]]


def test_an_index_out_of_range_fails_only_its_own_request(deploy, line_up, full_device):
    signature = tensor("input", "x", "INT64", "1") + tensor("output", "y", dims="1")
    model = deploy(onnx_models.looks_up(), f"max_batch_size: 8 {signature}{AN_HOUR}{ONE_INSTANCE}")
    with full_device():
        first, bad, last = line_up(model, *(np.array([[value]]) for value in (1, 99, 3)))
    assert answers([first, last]) == [[10], [30]]
    with rejected("Gather"):
        bad.result()


def test_only_requests_of_one_shape_share_a_batch(grpc, deploy, line_up, full_device):
    config = x_to_y(max_batch_size=8) + AN_HOUR + ONE_INSTANCE
    model = deploy(onnx_models.adds(1, "[n, width]"), config)
    widths = 2, 2, 3, 3
    with full_device():
        futures = line_up(model, *(np.full((1, w), i, np.float32) for i, w in enumerate(widths)))
    assert answers(futures) == [[i + 1] * width for i, width in enumerate(widths)]
    assert batch_sizes(grpc, model) == {2: 2}


def test_strings_are_right_when_their_requests_wait_together(deploy, line_up, full_device):
    model = deploy(onnx_models.identity("string", "[n, 1]"), x_to_y("STRING", "1", 8) + AN_HOUR)
    words = [[b"a"], [b"", b"longer"], [b"end"]]
    with full_device():
        futures = line_up(model, *(np.array(each, object).reshape(-1, 1) for each in words))
    assert answers(futures) == words


def test_one_batch_spans_every_protocol_and_transport(
    server, grpc, gate, deploy, remote, await_pending
):
    model = deploy(gate.module, gated(BATCHING))

    def over_rest(x):
        with http_client(server) as client:
            return call(client, model, x)

    def all_ran_together():
        with gate.occupying(grpc, model):
            futures = [pool.submit(way, rows(value)) for value, way in enumerate(ways, 1)]
            queued = [queue.call(each, [x], [y]) for queue, each, x, y in queues]
            # The occupier, three calls and the remote queue go through the front.
            await_pending(5)
            local.queue("cpu:0").barrier().wait()
        assert [future.result().item() for future in futures] == [2, 3, 4, 5]
        for submission in queued:
            submission.wait()
        assert [y.numpy().item() for *_, y in queues] == [6, 7]
        return set(gate.batches()[0]) >= {1, 2, 3, 4, 5, 6}

    with shunter.connect(server.address) as local, ThreadPoolExecutor(4) as pool:
        assert local.local
        ways = local.model(model), remote.model(model), over_rest, lambda x: call(grpc, model, x)
        queues = [
            (
                client.queue("cpu:0"),
                client.model(model),
                client.upload("cpu:0", rows(value)),
                client.upload("cpu:0", rows(0)),
            )
            for client, value in ((local, 5), (remote, 6))
        ]
        # A first call sets up what later ones use, so it may go another way.
        for way in ways:
            way(rows(0))
        for queue, each, x, y in queues:
            queue.call(each, [x], [y]).wait()
        # Nothing shows when a local client's direct call has arrived, so it may miss one batch.
        eventually(all_ran_together)


def test_a_more_urgent_request_overtakes_those_that_wait(grpc, gate, deploy, line_up):
    levels = "dynamic_batching { priority_levels: 3 default_priority_level: 2 }"
    model = deploy(gate.module, gated(levels, max_batch_size=2))
    with gate.occupying(grpc, model):
        futures = line_up(model, rows(30, 30), priority=3)
        futures += line_up(model, rows(20, 20))
        futures += line_up(model, rows(10, 10), priority=1)
    assert answers(futures) == [[31, 31], [21, 21], [11, 11]]
    assert gate.batches() == [[10, 10], [20, 20], [30, 30]]


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ("default_timeout_microseconds: 500000", {}),
        ("allow_timeout_override: true", {"timeout": 1000}),
    ],
    ids=["the model's", "its own"],
)
def test_a_request_that_waits_past_a_timeout_never_runs(grpc, gate, deploy, policy, options):
    model = deploy(
        gate.module, gated(f"dynamic_batching {{ default_queue_policy {{ {policy} }} }}")
    )
    with gate.occupying(grpc, model), rejected():
        call(grpc, model, rows(10), **options)
    assert call(grpc, model, rows(20)).tolist() == [[21]]
    assert gate.batches() == [[20]]


def test_one_instance_runs_one_request_at_a_time_and_holds_up_no_other_model(
    grpc, gate, deploy, line_up
):
    model = deploy(gate.module, gated(instances=1))
    with gate.occupying(grpc, model):
        futures = line_up(model, rows(10))
        assert call(grpc, "gate", rows(20)).tolist() == [[21]]
        assert gate.batches() == [[20]]
    assert answers(futures) == [[11]]


def test_two_instances_run_two_requests_at_once(grpc, gate, deploy):
    model = deploy(gate.module, gated(instances=2))
    with gate.occupying(grpc, model):
        assert call(grpc, model, rows(10)).tolist() == [[11]]


def test_a_long_string_can_head_a_batch_of_many_short_ones(deploy, line_up, full_device):
    config = x_to_y("STRING", "1", 65536) + AN_HOUR
    model = deploy(onnx_models.identity("string", "[n, 1]"), config)
    words = [[b"a" * (16 << 20)], [b"b"] * 60_000]
    with full_device():
        futures = line_up(model, *(np.array(each, object).reshape(-1, 1) for each in words))
    assert answers(futures) == words
