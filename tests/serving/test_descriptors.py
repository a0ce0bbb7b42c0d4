"""The protocol that the server describes by reflection is the one in tritonclient's wheel."""

import contextlib

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from tritonclient.grpc import model_config_pb2, service_pb2

from tests.support.wire import Wire

SERVICE = "inference.GRPCInferenceService"


def facts_of_types(scope, messages, enums):
    for enum in enums:
        for value in enum.value:
            yield f"{scope}.{enum.name}.{value.name}", value.number
    for message in messages:
        name = f"{scope}.{message.name}"
        yield name, message.options.map_entry
        for field in message.field:
            group = field.HasField("oneof_index") and message.oneof_decl[field.oneof_index].name
            yield (
                f"{name}.{field.name}",
                (field.number, field.label, field.type, field.type_name, group),
            )
        yield from facts_of_types(name, message.nested_type, message.enum_type)


def facts(*files):
    """By full name, all that the binary, text and JSON forms depend on."""
    found = {}
    for descriptor in files:
        file = FileDescriptorProto.FromString(descriptor.serialized_pb)
        found.update(facts_of_types(file.package, file.message_type, file.enum_type))
        for service in file.service:
            for method in service.method:
                found[f"{file.package}.{service.name}.{method.name}"] = (
                    (method.input_type, method.client_streaming),
                    (method.output_type, method.server_streaming),
                )
    return found


@pytest.fixture
def ours(server):
    wire = Wire(server.address)
    with contextlib.closing(wire.channel):
        file = wire.pool.FindServiceByName(SERVICE).file
        return facts(file, *file.dependencies)


def test_every_name_number_and_type_is_tritons(ours):
    assert f"{SERVICE}.ModelInfer" in ours
    assert ours == facts(service_pb2.DESCRIPTOR, model_config_pb2.DESCRIPTOR)
