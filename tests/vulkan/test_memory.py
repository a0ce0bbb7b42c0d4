"""Buffers that are shared, carved out of slabs, or reached through a copy."""

import os

import numpy as np
import pytest
import shunter

from tests.conformance.calls import PATIENCE
from tests.support.errors import fails
from tests.support.modules import pack
from tests.vulkan.shaders import scale
from tests.vulkan.test_cards import connect

DEVICE = "vulkan:0"
X = np.arange(1000, dtype=np.float32)


def host_tensor(client, count):
    """A tensor in host memory, and a view of it."""
    tensor = client.buffer(DEVICE, 4 * count, host=True).view(np.float32, [count])
    return tensor, np.from_dlpack(tensor)


def test_a_software_devices_buffer_is_a_memfd(client, lavapipe, tmp_path):
    x, y = client.upload(lavapipe, X), client.zeros(lavapipe, X.shape, X.dtype)
    view = np.from_dlpack(y)
    client.queue(lavapipe).call(client.load(scale(tmp_path)), [x], [y]).wait(PATIENCE)
    np.testing.assert_array_equal(view, 2 * X)
    exported = y.buffer.export()
    with os.fdopen(exported.fd, "rb") as file:
        assert file.read() == (2 * X).tobytes()


def test_a_buffer_is_copied_if_its_card_exports_nothing(tmp_path):
    with connect(tmp_path, "bare") as client:
        x = client.upload(DEVICE, X)
        for attempt in (x.buffer.export, lambda: np.from_dlpack(x)):
            with fails("FAILED_PRECONDITION", DEVICE, "cannot be mapped or exported"):
                attempt()
        np.testing.assert_array_equal(x.numpy(), X)


@pytest.mark.parametrize(("variant", "allocated"), [("plain", 4096), ("pads", 65536)])
def test_a_cards_buffer_has_an_opaque_fd_and_is_zeroed_to_its_end(tmp_path, variant, allocated):
    """Lavapipe's opaque fd is a file with a header, and the stand-in fills new memory with A5."""
    with connect(tmp_path, variant) as client:
        x = client.upload(DEVICE, X)
        exported = x.buffer.export()
        assert (exported.size, exported.vulkan_memory_type) == (allocated, 1)
        assert exported.gpu_uuid == client.devices()[0].uuid and exported.vulkan_driver_uuid
        with os.fdopen(exported.fd, "rb") as file:
            file.seek(0)
            assert X.tobytes().ljust(allocated, b"\0") in file.read()
        with fails("FAILED_PRECONDITION", "only a Vulkan application can map"):
            np.from_dlpack(x)


def test_a_card_serves_a_remote_client(discrete_daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with shunter.connect(discrete_daemon.address) as client:
        model = client.load(scale(tmp_path))
        x, y = client.upload(DEVICE, model(X)), client.zeros(DEVICE, X.shape, X.dtype)
        client.queue(DEVICE).call(model, [x], [y]).wait(PATIENCE)
        np.testing.assert_array_equal(y.numpy(), 4 * X)


@pytest.mark.parametrize("kind", ["client", "discrete"])
def test_chained_work_on_host_memory_sees_every_write(request, tmp_path, kind):
    """The writes of the host between rounds, and those of unfinished work within one."""
    client = request.getfixturevalue(kind)
    model, queue = client.load(scale(tmp_path)), client.queue(DEVICE)
    (x, x_view), (y, _) = host_tensor(client, len(X)), host_tensor(client, len(X))
    for start in range(3):
        expected, gate = X + start, client.timeline()
        queue.barrier(wait=[(gate, 1)])
        for _ in range(8):
            queue.fill(x.buffer, 0, offset=400, size=40)
            queue.call(model, [x], [y])
            last = queue.copy(y.buffer, x.buffer, size=2000)
        x.write(expected)
        gate.signal(1)
        last.wait(PATIENCE)
        expected[100:110] = 0
        expected[:500] *= 2**8
        np.testing.assert_array_equal(x_view, expected)


def test_a_kernel_that_writes_part_of_host_memory_leaves_the_rest(discrete, tmp_path):
    model = discrete.load(scale(tmp_path, {"i < n": "i < n / 2"}))
    y, view = host_tensor(discrete, len(X))
    with os.fdopen(y.buffer.export().fd, "r+b") as file:
        file.write((-X).tobytes())
    discrete.queue(DEVICE).call(model, [discrete.upload(DEVICE, X)], [y]).wait(PATIENCE)
    np.testing.assert_array_equal(view, np.concatenate([2 * X[:500], -X[500:]]))


@pytest.fixture
def bare(tmp_path):
    """A client of a card that exports nothing, and so carves its clients' buffers."""
    with connect(tmp_path, "bare") as client:
        yield client


def test_carved_buffers_start_as_zeros_and_never_overlap(bare):
    random, queue, held = np.random.default_rng(0), bare.queue(DEVICE), {}
    for byte in range(1, 150):
        # From one byte to more than is ever carved, and enough for several slabs.
        size = int(2 ** random.uniform(0, 20)) if byte % 8 else int(random.uniform(9, 18) * 2**20)
        held[byte] = bare.buffer(DEVICE, size)
        assert not held[byte].read().any()
        queue.fill(held[byte], byte).wait(PATIENCE)
        if random.random() < 0.4:
            held.pop(random.choice(list(held))).release()
    for byte, buffer in held.items():
        assert (buffer.read() == byte).all()


def test_fills_of_every_alignment(discrete):
    queue, cases = discrete.queue(DEVICE), [(at, size) for at in range(4) for size in range(10)]
    buffer, expected = discrete.buffer(DEVICE, 16 * len(cases)), np.zeros((len(cases), 16), "u1")
    for row, (at, size) in enumerate(cases):
        last = queue.fill(buffer, 255 - row, offset=16 * row + at, size=size)
        expected[row, at : at + size] = 255 - row
    last.wait(PATIENCE)
    np.testing.assert_array_equal(buffer.read(), expected.ravel())


def test_a_weight_is_uploaded_in_pieces(discrete, tmp_path):
    weight = np.random.default_rng(1).integers(256, size=(17 << 20) + 1, dtype=np.uint8)
    manifest = f"""name: "weight" weights {{ name: "w" data {{ file: "w.npy" }} }}
      entry_points {{ name: "get" outputs {{ name: "y" type: U8 shape: "{len(weight)}" }}
        programs {{ targets: "vulkan"
          commands {{ copy {{ from {{ buffer: "w" }} to {{ buffer: "y" }} }} }} }} }}"""
    assert np.array_equal(discrete.load(pack(tmp_path, manifest, {"w.npy": weight}))(), weight)


def test_a_full_heap_refuses_and_recovers(client, lavapipe):
    """Lavapipe's buffers take no pages until they are touched."""
    (device,) = [each for each in client.devices() if each.name == lavapipe]
    size, held = 1 << 29, []
    with fails("RESOURCE_EXHAUSTED", lavapipe, "is free"):
        for _ in range(device.memory_bytes // size + 1):
            held.append(client.buffer(lavapipe, size))
    held.pop().release()
    assert client.buffer(lavapipe, size).read(size - 1) == 0


def test_cached_commands_follow_their_buffers(discrete, tmp_path):
    """More bindings than are kept, twice over, and then new buffers where released ones were."""
    model, queue = discrete.load(scale(tmp_path)), discrete.queue(DEVICE)
    for start in range(3):
        values = np.arange(300 * 4, dtype=np.float32) + start
        x, y = discrete.upload(DEVICE, values), discrete.zeros(DEVICE, values.shape, np.float32)
        for row in [*range(300), *range(299, -1, -1)]:
            views = [[each.buffer.view(np.float32, [4], 16 * row)] for each in (x, y)]
            last = queue.call(model, *views)
        last.wait(PATIENCE)
        np.testing.assert_array_equal(y.numpy(), 2 * values)
        x.buffer.release()
        y.buffer.release()
