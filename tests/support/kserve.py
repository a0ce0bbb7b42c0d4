"""Shorthand for calling a server with Triton's own client library."""

import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import pytest
import tritonclient.grpc
import tritonclient.http
from numpy.typing import NDArray
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

Arrays = Mapping[str, NDArray[Any]]
GrpcClient = tritonclient.grpc.InferenceServerClient

# Far longer than anything should take, so that a hang fails its test.
PATIENCE_SECONDS = 120
CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
]


def grpc_client(server: Any) -> GrpcClient:
    return GrpcClient(server.address, channel_args=CHANNEL_OPTIONS)


def http_client(server: Any, **options: Any) -> tritonclient.http.InferenceServerClient:
    return tritonclient.http.InferenceServerClient(
        server.http_address, network_timeout=PATIENCE_SECONDS, **options
    )


def api_of(client: Any) -> Any:
    """The module whose InferInput and InferRequestedOutput the client takes."""
    return tritonclient.grpc if isinstance(client, GrpcClient) else tritonclient.http


def tensors(api: Any, arrays: Arrays, **options: Any) -> list[Any]:
    inputs = []
    for name, array in arrays.items():
        inputs.append(api.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, **options)
    return inputs


def infer(client: Any, model: str, arrays: Arrays, **options: Any) -> Any:
    if isinstance(client, GrpcClient):
        options["client_timeout"] = PATIENCE_SECONDS
    return client.infer(model, tensors(api_of(client), arrays), **options)


def call(client: Any, model: str, x: NDArray[Any], **options: Any) -> NDArray[Any]:
    """For a model that takes x and gives y."""
    return infer(client, model, {"x": x}, **options).as_numpy("y")


def start(
    client: GrpcClient, model: str, inputs: Arrays | list[Any], **options: Any
) -> Future[Any]:
    """Sends a request without waiting for its answer."""
    future: Future[Any] = Future()

    def settle(result: Any, error: Exception | None) -> None:
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)

    if not isinstance(inputs, list):
        inputs = tensors(tritonclient.grpc, inputs)
    client.async_infer(model, inputs, settle, client_timeout=PATIENCE_SECONDS, **options)
    return future


def index(client: GrpcClient, model: str) -> list[Any]:
    """The repository's entries for one model."""
    return [each for each in client.get_model_repository_index().models if each.name == model]


def why_unavailable(client: GrpcClient, model: str) -> str:
    return "\n".join(each.reason for each in index(client, model) if each.state == "UNAVAILABLE")


def statistics(client: GrpcClient, model: str) -> Any:
    (counts,) = client.get_inference_statistics(model).model_stats
    return counts


@contextlib.contextmanager
def rejected(*mentions: str, code: str | None = None) -> Iterator[None]:
    """Expects the server's error to have each of `mentions`.

    `code` is a gRPC status. Over HTTP it stands for any of those that blame the request.
    """
    with pytest.raises(InferenceServerException) as raised:
        yield
    error = raised.value
    assert error.status(), f"the request never left the client: {error}"
    if code and error.status().isdigit():
        assert error.status().startswith("4"), str(error)
    elif code:
        assert error.status() == f"StatusCode.{code}", str(error)
    for text in mentions:
        assert text in error.message(), f"{text!r} is not in: {error}"
