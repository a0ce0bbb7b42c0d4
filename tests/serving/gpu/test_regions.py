"""Tensors that pass through regions of CUDA memory."""

import base64
import os
import signal

import numpy as np
import pytest
import shunter
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from tests.conformance import manifests
from tests.serving.catalogue import A, B
from tests.support import perf_analyzer
from tests.support.card import CardMemory, needs_real_card
from tests.support.daemon import eventually
from tests.support.kserve import api_of, grpc_client, rejected, start, statistics, tensors
from tests.support.modules import pack

SIZE = 16 << 20
X = np.array([0, 5, 0, 7], np.float32)
# Several of the pieces that a copy through the host is made of.
LARGE = np.arange(1_000_003, dtype=np.float32)


class Region(CardMemory):
    def __init__(self, card, name):
        super().__init__(card, SIZE)
        self.name = name

    def register(self, client, size=SIZE, name=None):
        client.register_cuda_shared_memory(name or self.name, self.handle, 0, size)

    def input(self, client, name, array, offset=0, size=None):
        """Writes the array there too."""
        tensor = api_of(client).InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        if array.dtype == object:
            array = np.frombuffer(serialize_byte_tensor(array).item(), np.uint8)
        self.write(array, offset)
        tensor.set_shared_memory(self.name, size or array.nbytes, offset)
        return tensor

    def output(self, client, name, size, offset, region=None):
        tensor = api_of(client).InferRequestedOutput(name)
        tensor.set_shared_memory(region or self.name, size, offset)
        return tensor

    def call(self, client, model, x, x_offset, y_offset, room=None):
        outputs = [self.output(client, "y", room or x.nbytes, y_offset)]
        return client.infer(model, [self.input(client, "x", x, x_offset)], outputs=outputs)


@pytest.fixture
def region(card, name, grpc):
    region = Region(card, name)
    yield region
    grpc.unregister_cuda_shared_memory()
    region.free()


@pytest.mark.parametrize("model", ["gpu", "cpu", "ensemble"])
@pytest.mark.parametrize(
    ("x", "x_offset", "y_offset"),
    [(X, 0, 256), (X, 3, 101), (X, 256, 256), (LARGE, 0, SIZE // 2), (LARGE, 4, 260)],
    ids=["aligned", "misaligned", "same place", "large", "large and overlapping"],
)
def test_any_model_takes_tensors_from_anywhere_in_a_region(
    client, region, model, x, x_offset, y_offset
):
    region.register(client)
    region.call(client, model, x, x_offset, y_offset)
    np.testing.assert_array_equal(region.read(x, y_offset), x + 1)


def test_a_model_on_the_same_gpu_copies_nothing_through_the_host(own_server, region):
    def staged():
        return own_server.metrics()['shunter_staging_bytes{device="cuda:0"}']

    with grpc_client(own_server) as client:
        region.register(client)
        response = region.call(client, "gpu", LARGE, 0, SIZE // 2, SIZE // 2).get_response()
        assert response.outputs[0].parameters["shared_memory_byte_size"].int64_param == LARGE.nbytes
        assert staged() < 1 << 20
        region.call(client, "gpu", LARGE, 4, SIZE // 2)
        assert staged() > LARGE.nbytes
        client.unregister_cuda_shared_memory()


def test_two_names_for_one_allocation_may_be_input_and_output(grpc, region):
    region.register(grpc)
    region.register(grpc, name="other")
    outputs = [region.output(grpc, "y", LARGE.nbytes, 256, region="other")]
    grpc.infer("gpu", [region.input(grpc, "x", LARGE)], outputs=outputs)
    np.testing.assert_array_equal(region.read(LARGE, 256), LARGE + 1)


def test_shared_and_inline_tensors_mix_in_calls_that_are_batched(grpc, region):
    region.register(grpc)
    inline, offsets = api_of(grpc).InferRequestedOutput("difference"), range(0, 64 * 512, 512)
    futures = [
        start(
            grpc,
            "add_sub",
            [*tensors(api_of(grpc), {"b": B}), region.input(grpc, "a", A + offset, offset)],
            outputs=[inline, region.output(grpc, "sum", A.nbytes, offset + 256)],
        )
        for offset in offsets
    ]
    for offset, future in zip(offsets, futures, strict=True):
        np.testing.assert_array_equal(future.result().as_numpy("difference"), A + offset - B)
        np.testing.assert_array_equal(region.read(A, offset + 256), A + offset + B)


def test_outputs_that_only_the_run_can_size_are_written_too(client, region):
    region.register(client)
    region.call(client, "nonzero", X, 0, 256, room=100)
    assert region.read(np.empty(2, np.int64), 256).tolist() == [1, 3]
    region.call(client, "exclaims", np.array([b"ab"], object), 0, 512, room=100)
    assert region.read(np.empty(7, np.uint8), 512).tobytes() == b"\3\0\0\0ab!"


@pytest.mark.parametrize("model", ["gpu", "cpu"])
def test_tensors_of_the_wrong_size_are_refused_and_spill_nothing(client, region, model):
    region.register(client, size=1024)
    with rejected("12 bytes", code="INVALID_ARGUMENT"):
        client.infer(model, [region.input(client, "x", X, size=12)])
    with rejected(region.name, code="INVALID_ARGUMENT"):
        region.call(client, model, X, 0, 256, room=12)
    with rejected("past the end", code="INVALID_ARGUMENT"):
        region.call(client, model, X, 0, 1024)
    assert not region.read(np.empty(1024, np.uint8), 256).any()


def test_a_bad_registration_is_refused_with_its_cause(client, grpc, region):
    for handle, device, size, cause in [
        (base64.b64encode(b"short"), 0, 16, "5 bytes"),
        (b"", 0, 16, "0 bytes"),
        (base64.b64encode(bytes(64)), 0, 16, "names no memory"),
        (region.handle, 99, 16, "cuda:99"),
        (region.handle, 0, SIZE + 1, str(SIZE + 1)),
    ]:
        with rejected(region.name, cause):
            client.register_cuda_shared_memory(region.name, handle, device, size)
    assert not grpc.get_cuda_shared_memory_status().regions
    region.register(client)
    with rejected("already registered"):
        region.register(client)


def test_regions_are_listed_and_dropped_apart_from_system_ones(grpc, http, region):
    region.register(http, size=64)
    expected = {"name": region.name, "device_id": 0, "byte_size": 64}
    grpc.unregister_system_shared_memory()
    assert not grpc.get_system_shared_memory_status().regions
    assert http.get_cuda_shared_memory_status() == [expected]
    assert grpc.get_cuda_shared_memory_status(region.name).regions[region.name].byte_size == 64
    http.unregister_cuda_shared_memory(region.name)
    with rejected("not registered"):
        region.call(grpc, "gpu", X, 0, 32)


def test_a_region_that_went_with_its_worker_can_be_registered_again(own_server, region):
    with grpc_client(own_server) as client, shunter.connect(own_server.address) as native:
        region.register(client)
        old = native.devices()[0].worker_pid
        os.kill(old, signal.SIGKILL)
        eventually(lambda: native.devices()[0].worker_pid not in (0, old))
        with rejected(region.name, "register it again"):
            region.call(client, "gpu", X, 0, 256)
        client.unregister_cuda_shared_memory(region.name)
        region.register(client)
        region.call(client, "gpu", X, 0, 256)
        np.testing.assert_array_equal(region.read(X, 256), X + 1)
        client.unregister_cuda_shared_memory()


@needs_real_card
def test_a_compiled_module_uses_regions(server, grpc, region, name, tmp_path):
    with shunter.connect(server.address) as native:
        native.load(pack(tmp_path, manifests.GENERAL, manifests.FILES), name=name)
    region.register(grpc)
    for offset in (0, 4, 256):
        region.call(grpc, f"{name}:increment", LARGE + offset, offset, SIZE // 2)
        np.testing.assert_array_equal(region.read(LARGE, SIZE // 2), LARGE + offset + 1)


@needs_real_card
@pytest.mark.skipif(not perf_analyzer.PROGRAM, reason=perf_analyzer.WHY_MISSING)
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_perf_analyzer_uses_regions(server, grpc, protocol):
    flags = *perf_analyzer.BRIEFLY, "--shared-memory", "cuda"
    report = perf_analyzer.profile(server, "add_sub", *flags, protocol=protocol, clients=4)
    assert report["Inferences/Second"] > 0
    assert statistics(grpc, "add_sub").inference_stats.fail.count == 0
