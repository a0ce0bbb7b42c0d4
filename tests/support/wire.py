"""A gRPC client that shares no code with Shunter's: it learns the API by reflection."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

SERVICE = "shunter.v1.Shunter"


class _Bearer(grpc.StreamStreamClientInterceptor):
    def __init__(self, token: str) -> None:
        self._metadata = [("authorization", f"Bearer {token}")]

    def intercept_stream_stream(self, proceed: Any, details: Any, requests: Any) -> Any:
        return proceed(details._replace(metadata=self._metadata), requests)


class Wire:
    """Requests are dicts of fields, or bytes to send as they are."""

    def __init__(self, address: str, token: str | None = None) -> None:
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        if token:
            self.channel = grpc.intercept_channel(self.channel, _Bearer(token))
        self.pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(self.channel))
        self.methods = self.pool.FindServiceByName(SERVICE).methods_by_name

    def message(self, name: str) -> Any:
        return message_factory.GetMessageClass(self.pool.FindMessageTypeByName(name))

    def encode(self, name: str, request: dict[str, Any] | bytes) -> bytes:
        if isinstance(request, bytes):
            return request
        message = message_factory.GetMessageClass(self.methods[name].input_type)
        return message(**request).SerializeToString()

    def stream(self, name: str, requests: Iterable[Any], timeout: float = 60) -> Any:
        """The responses. On the wire every call is a stream each way."""
        response = message_factory.GetMessageClass(self.methods[name].output_type)
        call = self.channel.stream_stream(f"/{SERVICE}/{name}", None, response.FromString)
        return call((self.encode(name, request) for request in requests), timeout=timeout)

    def call(self, name: str, /, **fields: Any) -> Any:
        (response,) = self.stream(name, [fields])
        return response

    @contextlib.contextmanager
    def session(self) -> Iterator[str]:
        events = self.stream("OpenSession", [{}], timeout=600)
        try:
            yield next(events).session
        finally:
            events.cancel()


@contextlib.contextmanager
def refused(code: str, mention: str = "") -> Iterator[None]:
    with pytest.raises(grpc.RpcError) as raised:
        yield
    assert raised.value.code().name == code, raised.value.details()
    assert mention in raised.value.details()
