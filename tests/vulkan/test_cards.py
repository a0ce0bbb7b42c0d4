"""Drivers that differ from lavapipe, as played by stand_in_driver.cc."""

import contextlib

import numpy as np
import pytest
import shunter

from tests.conformance.calls import PATIENCE
from tests.support import vulkan
from tests.support.daemon import eventually
from tests.support.errors import fails
from tests.vulkan.shaders import scale
from tests.vulkan.test_gemm import load, outer, view

DEVICE = "vulkan:0"
X = np.arange(1000, dtype=np.float32)


@contextlib.contextmanager
def connect(directory, variant):
    with (
        vulkan.start(directory / "daemon", stand_in=variant) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        yield client


def test_a_card_comes_before_the_cpu_and_reports_its_own_memory(discrete):
    card = discrete.devices()[0]
    assert (card.name, card.memory_bytes) == (DEVICE, 1 << 30)
    with fails("RESOURCE_EXHAUSTED", "of the heap's 1.0 GiB"):
        discrete.buffer(DEVICE, 3 << 29)


def test_lanes_wait_for_each_other_and_have_their_own_scratch(discrete, tmp_path):
    """Each queue's calls and copies alternate between a compute queue and the transfer queue."""
    copy = 'commands { copy { from { buffer: "x" } to { buffer: "s" } } }'
    edits = {
        'read { buffer: "x"': 'read { buffer: "s"',
        "commands": f'scratch {{ name: "s" size: "4 * n" }} {copy} commands',
    }
    model, gate, chains = discrete.load(scale(tmp_path, edits)), discrete.timeline(), []
    for start in range(6):
        queue = discrete.queue(DEVICE)
        x, y = (discrete.upload(DEVICE, X + start) for _ in range(2))
        queue.barrier(wait=[(gate, 1)])
        for _ in range(10):
            queue.call(model, [x], [y])
            last = queue.copy(y.buffer, x.buffer)
        chains.append((last, x))
    gate.signal(1)
    for start, (last, x) in enumerate(chains):
        last.wait(PATIENCE)
        np.testing.assert_array_equal(x.numpy(), (X + start) * 2**10)


def test_shapes_of_many_sizes_share_scratch(tmp_path):
    """A block for each of these sizes on each lane would not fit."""
    fill = 'commands { fill { to { buffer: "s" } } }'
    edits = {"commands": f'scratch {{ name: "s" size: "1048576 * n" }} {fill} commands'}
    with connect(tmp_path, "plain") as client:
        model = client.load(scale(tmp_path, edits))
        for n in (192, 128, 64, 32):
            np.testing.assert_array_equal(model(X[:n]), 2 * X[:n])


def test_a_card_that_imports_host_memory_uses_it_in_place(tmp_path):
    with connect(tmp_path, "imports") as client:
        model = client.load(scale(tmp_path))
        y = client.buffer(DEVICE, X.nbytes, host=True).view(X.dtype, X.shape)
        client.queue(DEVICE).call(model, [client.upload(DEVICE, model(X))], [y]).wait(PATIENCE)
        np.testing.assert_array_equal(np.from_dlpack(y), 4 * X)


def test_a_bare_card_runs_what_it_can_and_names_what_it_lacks(tmp_path):
    with connect(tmp_path, "bare") as client:
        assert client.devices()[0].architecture == "vulkan1.2"
        np.testing.assert_array_equal(outer(client, tmp_path, "F32", X, 3), 3 * X)
        for name in ("F16", "BF16", "F64"):
            sizes = {"a": 1, "b": 1, "out": 1}
            with fails("FAILED_PRECONDITION", f"cannot run a gemm of {name.lower()}"):
                load(client, tmp_path, name, sizes, *(view(role, name, [1, 1]) for role in sizes))
        for edits, cause in [
            ({"factor * x[i]": "float(0.1LF * x[i])"}, "capability Float64"),
            ({'comp" }': 'comp" } architecture: "vulkan1.3"'}, "it is for vulkan1.3"),
            ({'read { buffer: "x" }': "null: true"}, "lacks the feature nullDescriptor"),
        ]:
            with fails("FAILED_PRECONDITION", cause):
                client.load(scale(tmp_path, edits))(X)


@pytest.mark.parametrize("variant", ["plain", "resets"])
def test_a_lost_device_fails_its_work_and_gets_a_new_worker(tmp_path, variant):
    with connect(tmp_path, variant) as client:
        good = client.load(scale(tmp_path / "good"))
        fatal = client.load(scale(tmp_path / "fatal", {'"cdiv(n, 64)"': '["1", "1", "13"]'}))
        worker = client.devices()[0].worker_pid
        with fails("INTERNAL", "the GPU is lost", "VK_ERROR_DEVICE_LOST"):
            fatal(X)
        eventually(lambda: client.devices()[0].worker_pid not in (0, worker))
        np.testing.assert_array_equal(good(X), 2 * X)
