"""What only gRPC clients do: callbacks, asyncio, streams and typed contents."""

import asyncio
import contextlib
import queue

import numpy as np
import pytest
import tritonclient.grpc as api
import tritonclient.grpc.aio

from tests.serving.catalogue import OPERANDS, TYPES, assert_sum_and_difference, extremes
from tests.serving.gate import rows
from tests.serving.raw import model_infer
from tests.support.daemon import eventually
from tests.support.kserve import (
    CHANNEL_OPTIONS,
    PATIENCE_SECONDS,
    call,
    infer,
    rejected,
    start,
    statistics,
    tensors,
)

CONTENTS = {
    "BOOL": "bool_contents",
    **{f"INT{bits}": "int_contents" for bits in (8, 16, 32)},
    **{f"UINT{bits}": "uint_contents" for bits in (8, 16, 32)},
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


@contextlib.contextmanager
def streaming(client):
    """Opens the client's stream, and gives a function that waits for its next (result, error)."""
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put((result, error)), PATIENCE_SECONDS)
    try:
        yield lambda: answers.get(timeout=PATIENCE_SECONDS)
    finally:
        client.stop_stream()


def test_concurrent_calls_each_get_their_own_answer(grpc):
    futures = [start(grpc, "identity_INT32", {"x": np.full(n, n, np.int32)}) for n in range(1, 200)]
    for n, future in enumerate(futures, 1):
        assert future.result().as_numpy("y").tolist() == [n] * n


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_requests_may_be_compressed(grpc, algorithm):
    x = np.ones(10_000, np.float32)
    assert np.array_equal(call(grpc, "identity_FP32", x, compression_algorithm=algorithm), x)


@pytest.mark.parametrize("datatype", CONTENTS)
def test_typed_contents_are_answered_with_raw_ones(server, datatype):
    x = extremes(datatype)
    contents = {CONTENTS[datatype]: x.tolist()}
    given = {"name": "x", "datatype": datatype, "shape": x.shape, "contents": contents}
    response = model_infer(server, model_name=f"identity_{datatype}", inputs=[given])
    y = api.InferResult(response).as_numpy("y")
    assert len(response.raw_output_contents) == 1
    assert (y.dtype, y.tolist()) == (TYPES[datatype][1], x.tolist())


def test_an_empty_output_still_has_its_raw_entry(grpc):
    result = infer(grpc, "identity_FP32", {"x": np.zeros(0, np.float32)})
    assert result.get_response().raw_output_contents == [b""]


def test_the_asyncio_client_calls_and_streams(server):
    async def requests():
        for n in range(5):
            yield {"model_name": "gate", "inputs": tensors(api, {"x": rows(n)})}

    async def use():
        connect = tritonclient.grpc.aio.InferenceServerClient
        async with connect(server.address, channel_args=CHANNEL_OPTIONS) as client:
            assert await client.is_model_ready("add_sub")
            calls = [client.infer("add_sub", tensors(api, OPERANDS)) for _ in range(8)]
            for result in await asyncio.gather(*calls):
                assert_sum_and_difference(result)
            return [answer async for answer in client.stream_infer(requests())]

    streamed = asyncio.run(asyncio.wait_for(use(), PATIENCE_SECONDS))
    assert [error for _, error in streamed] == [None] * 5
    assert [result.as_numpy("y").item() for result, _ in streamed] == [1, 2, 3, 4, 5]


def test_a_stream_answers_all_that_was_sent_before_it_was_closed(grpc):
    with streaming(grpc) as receive:
        for n in range(300):
            x = {"x": np.array([n], np.int32)}
            grpc.async_stream_infer("identity_INT32", tensors(api, x), request_id=str(n))
    for n in range(300):
        result, error = receive()
        assert error is None
        assert (result.get_response().id, result.as_numpy("y").item()) == (str(n), n)


def test_a_stream_keeps_its_order_when_a_later_request_ends_first(grpc, gate):
    def finished():
        return statistics(grpc, "add_sub").inference_stats.success.count

    before = finished()
    with streaming(grpc) as receive, gate.closed() as ticket:
        grpc.async_stream_infer("gate", tensors(api, {"x": rows(ticket)}))
        gate.await_entry(ticket)
        grpc.async_stream_infer("add_sub", tensors(api, OPERANDS))
        eventually(lambda: finished() > before)
    assert [receive()[0].get_response().model_name for _ in range(2)] == ["gate", "add_sub"]


def test_a_stream_reports_an_error_and_carries_on(grpc):
    with streaming(grpc) as receive:
        for model in ("absent", "add_sub"):
            grpc.async_stream_infer(model, tensors(api, OPERANDS))
        assert "absent" in receive()[1].message()
        assert_sum_and_difference(receive()[0])


def test_a_streamed_answer_is_marked_final(grpc):
    with streaming(grpc) as receive:
        grpc.async_stream_infer("add_sub", tensors(api, OPERANDS), enable_empty_final_response=True)
        result, _ = receive()
    assert result.get_response().parameters["triton_final_response"].bool_param


def test_a_stream_cancelled_in_mid_call_leaves_the_model_serving(grpc, gate):
    with gate.closed() as ticket:
        grpc.start_stream(lambda result, error: None)
        for value in (ticket, 1, 2):
            grpc.async_stream_infer("gate", tensors(api, {"x": rows(value)}))
        gate.await_entry(ticket)
        grpc.stop_stream(cancel_requests=True)
    assert call(grpc, "gate", rows(5)).tolist() == [[6]]


def test_a_call_that_outlives_its_deadline_leaves_the_model_serving(grpc, gate):
    with gate.closed() as ticket, rejected(code="DEADLINE_EXCEEDED"):
        grpc.infer("gate", tensors(api, {"x": rows(ticket)}), client_timeout=0.2)
    assert call(grpc, "gate", rows(5)).tolist() == [[6]]
