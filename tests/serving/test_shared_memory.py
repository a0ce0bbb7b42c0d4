"""Tensors that pass through regions of shared memory."""

import os
import uuid

import numpy as np
import pytest
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor, shared_memory

from tests.serving.catalogue import A, B
from tests.serving.gate import rows
from tests.support import onnx_models
from tests.support.kserve import api_of, call, infer, rejected, start, tensors

SIZE = 8192


class Region:
    """A shared memory object, and the name to register it by."""

    def __init__(self, name):
        self.name, self.key = name, f"/shunter-test-{uuid.uuid4().hex}"
        self.handle = shared_memory.create_shared_memory_region(name, self.key, SIZE)

    def register(self, client, size=SIZE, offset=0):
        client.register_system_shared_memory(self.name, self.key, size, offset)

    def write(self, array, offset=0):
        shared_memory.set_shared_memory_region(self.handle, [array], offset)

    def read(self, like, offset):
        return shared_memory.get_contents_as_numpy(
            self.handle, like.dtype, like.shape, offset
        ).copy()

    def input(self, client, name, like, offset=0, size=None):
        tensor = api_of(client).InferInput(name, list(like.shape), np_to_triton_dtype(like.dtype))
        tensor.set_shared_memory(self.name, size or like.nbytes, offset)
        return tensor

    def output(self, client, name, size, offset):
        tensor = api_of(client).InferRequestedOutput(name)
        tensor.set_shared_memory(self.name, size, offset)
        return tensor


@pytest.fixture
def region(name, grpc):
    region = Region(name)
    yield region
    grpc.unregister_system_shared_memory()
    shared_memory.destroy_shared_memory_region(region.handle)


def registered(grpc):
    return set(grpc.get_system_shared_memory_status().regions)


def test_inputs_and_outputs_pass_through_a_region(client, region):
    region.register(client)
    region.write(A)
    region.write(B, 100)
    inputs = [region.input(client, "a", A), region.input(client, "b", B, 100)]
    outputs = [region.output(client, "sum", 32, 200), region.output(client, "difference", 99, 300)]
    result = client.infer("add_sub", inputs, outputs=outputs)
    np.testing.assert_array_equal(region.read(A, 200), A + B)
    np.testing.assert_array_equal(region.read(A, 300), A - B)
    described = result.get_output("sum")
    assert list(described["shape"] if isinstance(described, dict) else described.shape) == [2, 4]


def test_shared_and_inline_tensors_mix_in_one_call(client, region):
    api = api_of(client)
    region.register(client)
    region.write(A)
    inputs = [region.input(client, "a", A), *tensors(api, {"b": B})]
    outputs = [region.output(client, "sum", 32, 64), api.InferRequestedOutput("difference")]
    result = client.infer("add_sub", inputs, outputs=outputs)
    np.testing.assert_array_equal(region.read(A, 64), A + B)
    np.testing.assert_array_equal(result.as_numpy("difference"), A - B)


def test_a_shared_output_has_an_empty_raw_entry(grpc, region):
    region.register(grpc)
    result = infer(grpc, "matrix", {"x": A}, outputs=[region.output(grpc, "y", 32, 0)])
    assert result.get_response().raw_output_contents == [b""]


def test_offsets_count_from_the_regions_start_and_need_no_alignment(client, region):
    region.register(client, size=100, offset=4099)
    region.write(A, 4099 + 2)
    inputs, outputs = [region.input(client, "x", A, 2)], [region.output(client, "y", 32, 68)]
    client.infer("matrix", inputs, outputs=outputs)
    np.testing.assert_array_equal(region.read(A, 4099 + 68), A)


def test_each_call_reads_the_region_afresh(client, region):
    region.register(client)
    for x in (A, B):
        region.write(x)
        result = client.infer("matrix", [region.input(client, "x", x)])
        np.testing.assert_array_equal(result.as_numpy("y"), x)


def test_strings_pass_through_a_region(client, region):
    x = np.array([b"one", b"", b"three"], object)
    encoded = serialize_byte_tensor(x)
    region.register(client)
    region.write(encoded)
    inputs = [region.input(client, "x", x, size=len(encoded.item()))]
    client.infer("exclaims", inputs, outputs=[region.output(client, "y", 100, 200)])
    assert region.read(x, 200).tolist() == [b"one!", b"!", b"three!"]


def test_both_protocols_see_the_same_regions(grpc, http, region):
    region.register(grpc, size=64, offset=16)
    expected = {"name": region.name, "key": region.key, "offset": 16, "byte_size": 64}
    assert http.get_system_shared_memory_status(region.name) == [expected]
    status = grpc.get_system_shared_memory_status(region.name).regions[region.name]
    assert {field: getattr(status, field) for field in expected} == expected
    http.unregister_system_shared_memory(region.name)
    assert not registered(grpc)


def test_unregistering_without_a_name_drops_every_region(client, grpc, region):
    region.register(client)
    client.register_system_shared_memory("second", region.key, 16)
    assert registered(grpc) == {region.name, "second"}
    client.unregister_system_shared_memory()
    assert not registered(grpc)


def test_a_region_unregistered_during_a_request_stays_until_it_ends(grpc, gate, region):
    region.register(grpc)
    with gate.closed() as ticket:
        x = rows(ticket)
        region.write(x)
        outputs = [region.output(grpc, "y", 4, 64)]
        future = start(grpc, "gate", [region.input(grpc, "x", x)], outputs=outputs)
        gate.await_entry(ticket)
        grpc.unregister_system_shared_memory(region.name)
    future.result()
    assert region.read(x, 64).item() == ticket + 1
    with rejected(region.name):
        grpc.infer("gate", [region.input(grpc, "x", x)])


@pytest.mark.parametrize("offset", [33, 64, 2**63 - 1, -8])
def test_an_input_that_leaves_its_region_is_refused(client, region, offset):
    region.register(client, size=64)
    with rejected(region.name if offset > 0 else "offset", code="INVALID_ARGUMENT"):
        client.infer("matrix", [region.input(client, "x", A, offset)])


def test_an_input_whose_size_is_not_its_shapes_is_refused(client, region):
    region.register(client)
    with rejected("28", code="INVALID_ARGUMENT"):
        client.infer("matrix", [region.input(client, "x", A, size=28)])


@pytest.mark.parametrize(("size", "offset"), [(28, 0), (32, 48)], ids=["too small", "past the end"])
def test_an_output_that_does_not_fit_is_refused_and_spills_nothing(client, region, size, offset):
    region.register(client, size=64)
    with rejected(code="INVALID_ARGUMENT"):
        call(client, "matrix", A + 1, outputs=[region.output(client, "y", size, offset)])
    assert not region.read(np.empty(64, np.uint8), min(offset + size, 64)).any()


@pytest.mark.parametrize(("size", "offset"), [(SIZE + 1, 0), (16, SIZE - 8), (16, 2**64 - 8)])
def test_a_region_that_leaves_its_object_is_refused(client, grpc, region, size, offset):
    with rejected(region.name):
        region.register(client, size, offset)
    assert not registered(grpc)


def test_a_key_that_does_not_exist_is_named(client, region):
    with rejected(f"{region.key}-absent"):
        client.register_system_shared_memory(region.name, f"{region.key}-absent", 16)


def test_a_name_cannot_be_registered_twice(client, region):
    region.register(client)
    with rejected(region.name):
        region.register(client)


def test_an_object_that_shrinks_after_registration_fails_only_the_request(client, region):
    region.register(client)
    os.truncate(f"/dev/shm{region.key}", 0)
    with rejected(region.name):
        client.infer("matrix", [region.input(client, "x", A, 4096)])
    np.testing.assert_array_equal(call(client, "matrix", A), A)


def test_shared_memory_is_off_until_a_flag_allows_it(own_repository, launch, region):
    own_repository.add("model", onnx_models.identity())
    _, client = launch()
    with rejected("--allow-system-shared-memory"):
        region.register(client)


def test_cuda_regions_are_off_until_a_flag_allows_them_but_can_be_listed_and_cleared(grpc, http):
    with rejected("--allow-cuda-shared-memory", code="FAILED_PRECONDITION"):
        grpc.register_cuda_shared_memory("region", b"AAAA", 0, 16)
    grpc.unregister_cuda_shared_memory()
    http.unregister_cuda_shared_memory()
    assert not grpc.get_cuda_shared_memory_status().regions
    assert http.get_cuda_shared_memory_status() == []
