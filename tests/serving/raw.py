"""Requests that tritonclient would not build: bare protobuf messages, and HTTP as curl sends it."""

import contextlib
import http.client
import json

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.kserve import CHANNEL_OPTIONS, PATIENCE_SECONDS

JSON_LENGTH = "Inference-Header-Content-Length"


def model_infer(server, **fields):
    with grpc.insecure_channel(server.address, CHANNEL_OPTIONS) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return stub.ModelInfer(service_pb2.ModelInferRequest(**fields), timeout=PATIENCE_SECONDS)


def connect(server):
    connection = http.client.HTTPConnection(server.http_address, timeout=PATIENCE_SECONDS)
    return contextlib.closing(connection)


def post(server, path, body, headers=None):
    """Sends a dict as JSON, and anything else as it is. Gives the status and the JSON answer."""
    with connect(server) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("POST", path, data, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read() or "null")


def post_binary(server, path, header, data):
    text = json.dumps(header).encode()
    return post(server, path, text + data, {JSON_LENGTH: str(len(text))})
