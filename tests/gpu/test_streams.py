"""A client's own CUDA streams and arrays meet the daemon's."""

import asyncio
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import shunter
import torch

from tests.conformance import manifests
from tests.support.daemon import Daemon
from tests.support.errors import fails
from tests.support.gpu import needs_gpu
from tests.support.modules import pack

pytestmark = needs_gpu

X = np.arange(1000, dtype=np.float32)


@pytest.fixture(scope="session")
def general(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("general"), manifests.GENERAL, manifests.FILES)


@pytest.fixture
def client(shared_daemon):
    with shunter.connect(shared_daemon.address) as client:
        yield client


@pytest.fixture
def increment(client, general):
    return client.load(general, name="streams").using(entry="increment")


@pytest.fixture
def stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        yield stream


def behind_a_gate(client, stream, chain):
    """Runs `chain` once to load its kernels, which can wait for the GPU, and once behind a gate."""
    x = torch.tensor(X, device="cuda")
    chain(x, 0)
    stream.synchronize()
    x += 1000
    gate = client.timeline()
    gate.wait_on(stream, 1)
    result = chain(x, 2)
    assert not stream.query()
    gate.signal(1)
    np.testing.assert_array_equal(result.cpu(), 10 * (2 * (X + 1000) + 1))


def test_kernel_model_kernel_all_return_while_a_gate_is_shut(client, increment, stream):
    behind_a_gate(client, stream, lambda x, _: 10 * increment(2 * x))
    client.synchronize()


def test_the_same_with_the_daemons_tensors_and_a_timeline(client, increment, stream):
    tensors = [client.zeros("cuda:0", X.shape, X.dtype) for _ in range(2)]
    given, taken = map(torch.from_dlpack, tensors)
    queue, timeline = client.queue("cuda:0"), client.timeline()

    def chain(x, value):
        torch.mul(x, 2, out=given)
        timeline.signal_from(stream, value + 1)
        queue.call(
            increment,
            tensors[:1],
            tensors[1:],
            wait=[(timeline, value + 1)],
            signal=[(timeline, value + 2)],
        )
        timeline.wait_on(stream, value + 2)
        assert value == 0 or timeline.value == 2
        return 10 * taken

    behind_a_gate(client, stream, chain)


def test_many_calls_on_two_streams_keep_their_order(client, increment):
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    values = [torch.full([size], 0.0, device="cuda") for size in (7, 1 << 20)]
    torch.cuda.synchronize()
    for _ in range(30):
        for index, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                values[index] = increment(values[index]) + 1
    torch.cuda.synchronize()
    client.synchronize()
    assert [value.unique().tolist() for value in values] == [[60], [60]]


def test_pytorch_tensors_of_any_layout_go_in_and_come_out(client, increment):
    x = torch.tensor(X, device="cuda")
    shared = torch.from_dlpack(client.upload("cuda:0", X))
    for given in (x, x[1:], x[::3], x[:0], shared, shared[64:], shared[1:]):
        assert torch.equal(increment(given), given + 1)
    with fails("INVALID_ARGUMENT", "f16"):
        increment(x.half())
    np.testing.assert_array_equal(increment(client.upload("cuda:0", X)).numpy(), X + 1)
    ones = client.zeros("cuda:0", [2], shunter.bfloat16)
    assert torch.from_dlpack(ones).dtype == torch.bfloat16


def test_cupy_arrays_go_in_and_come_out(client, increment):
    cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        result = increment(cupy.asarray(X)[::2])
        assert isinstance(result, cupy.ndarray)
        np.testing.assert_array_equal(result.get(), X[::2] + 1)
        tensor, timeline = client.upload("cuda:0", X), client.timeline()
        cupy.from_dlpack(tensor)[...] *= 2
        timeline.signal_from(stream, 1)
    timeline.wait(1, 120)
    np.testing.assert_array_equal(tensor.numpy(), 2 * X)


def test_jax_arrays_go_in_and_come_out(client, increment):
    jax = pytest.importorskip("jax", reason="JAX is not installed")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX lacks its CUDA plug-in: pip install 'jax[cuda13]'")
    result = increment(jax.numpy.asarray(X) * 2)
    assert isinstance(result, jax.Array) and result.device == jax.devices()[0]
    np.testing.assert_array_equal(result, 2 * X + 1)
    np.testing.assert_array_equal(jax.dlpack.from_dlpack(client.upload("cuda:0", X)), X)


def test_a_failed_call_lets_the_stream_go_and_is_raised_later(client, increment, stream):
    # Its input lies outside the buffer, which shows only when it is planned.
    increment.using(entry="overreach")(torch.zeros(5, dtype=torch.uint8, device="cuda"))
    stream.synchronize()
    with fails("INVALID_ARGUMENT", "peek"):
        client.synchronize()
    assert increment(torch.zeros(1, device="cuda")).item() == 1


def keep_busy():
    """Holds up the current stream for about 0.2 s."""
    torch.cuda._sleep(400_000_000)


def test_an_awaited_call_is_on_the_callers_stream_and_raises_its_own_error(increment, stream):
    x = torch.zeros(1000, device="cuda")
    increment(x.add_(1))
    keep_busy()
    assert asyncio.run(increment.call_async(x.add_(1))).unique().tolist() == [3]
    with fails("INVALID_ARGUMENT", "peek"):
        bad = torch.zeros(5, dtype=torch.uint8, device="cuda")
        asyncio.run(increment.using(entry="overreach").call_async(bad))


@pytest.mark.parametrize("ending", ["exit", "drop", "unload", "release"])
def test_nothing_overtakes_a_call_that_its_stream_has_yet_to_reach(
    ending, shared_daemon, general, stream
):
    client = shunter.connect(shared_daemon.address)
    model, tensor = client.load(general).using(entry="increment"), client.upload("cuda:0", X)
    x = torch.from_dlpack(tensor) if ending == "release" else torch.tensor(X, device="cuda")
    model(torch.zeros_like(x))
    keep_busy()
    y = model(x)
    if ending == "exit":
        client.__exit__(None, None, None)
    elif ending == "unload":
        model.unload()
    elif ending == "release":
        tensor.buffer.release()
    del client, model, tensor
    gc.collect()
    np.testing.assert_array_equal(y.cpu(), X + 1)


def test_a_release_waits_for_a_streams_signal_and_for_nothing_else(client, shared_daemon, stream):
    gate, timeline = client.timeline(), client.timeline()
    with shunter.connect(shared_daemon.address) as other:
        seen = other.accept_timeline(timeline.grant())
        gate.wait_on(stream, 1)
        timeline.signal_from(stream, 1)
        client.timeline().release()
        threading.Timer(0.2, gate.signal, [1]).start()
        timeline.release()
        assert seen.wait(1, 120) == 1


@pytest.mark.parametrize("cause", ["fail", "close", "worker", "daemon"])
def test_a_stream_is_let_go_when_its_timeline_cannot_be_reached(cause, stream, tmp_path):
    with (
        Daemon(tmp_path, ["--devices", "cuda"]) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        gate, timeline = client.timeline(), client.timeline()
        client.queue("cuda:0").barrier(wait=[(gate, 1)], signal=[(timeline, 1)])
        timeline.wait_on(stream, 1)
        assert not stream.query()
        end, code = {
            "fail": (lambda: gate.fail("no"), "ABORTED"),
            "close": (client.close, "FAILED_PRECONDITION"),
            "worker": (
                lambda: os.kill(client.devices()[0].worker_pid, signal.SIGKILL),
                "UNAVAILABLE",
            ),
            "daemon": (daemon.kill, "UNAVAILABLE"),
        }[cause]
        end()
        stream.synchronize()
        with fails(code):
            timeline.wait(1, 120)


def test_cuda_memory_is_exported_and_imported_as_an_fd(client):
    tensor = client.upload("cuda:0", X)
    exported = tensor.buffer.export()
    tensor.buffer.release()
    assert exported.gpu_uuid == client.devices()[0].uuid
    imported = client.import_buffer("cuda:0", exported.fd, X.nbytes).view(X.dtype, X.shape)
    np.testing.assert_array_equal(imported.numpy(), X)
    np.testing.assert_array_equal(torch.from_dlpack(imported).cpu(), X)
    with fails("INVALID_ARGUMENT", "cannot map"):
        client.import_buffer("cuda:0", exported.fd, 2 * exported.size)
    with fails("INVALID_ARGUMENT", "not a memfd"):
        client.import_buffer("cpu:0", exported.fd, exported.size)
    os.close(exported.fd)
    with (
        open("/dev/nvidiactl", "r+b", buffering=0) as file,
        fails("INVALID_ARGUMENT", "not exported"),
    ):
        client.import_buffer("cuda:0", file.fileno(), 1)


def test_a_host_buffer_is_the_source_of_a_copy_and_an_input(client, increment):
    host = client.buffer("cuda:0", X.nbytes, host=True).view(X.dtype, X.shape)
    np.from_dlpack(host)[:] = X
    queue, y = client.queue("cuda:0"), client.zeros("cuda:0", X.shape, X.dtype)
    queue.call(increment, [host], [y])
    queue.copy(y.buffer, host.buffer).wait()
    np.testing.assert_array_equal(np.from_dlpack(host), X + 1)


@pytest.mark.parametrize("visible", [True, False])
def test_a_client_with_other_visible_devices_finds_the_gpu_by_uuid(client, shared_daemon, visible):
    script = """
import sys, shunter
buffer = shunter.connect(sys.argv[1]).accept_buffer(sys.argv[2])
print(buffer.read())
try:
    print(buffer.view("u1", [1]).__dlpack_device__())
except shunter.Error as error:
    print(error.code.name)"""
    buffer = client.upload("cuda:0", np.uint8([7])).buffer
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": client.devices()[0].uuid * visible}
    command = [sys.executable, "-c", script, shared_daemon.address, buffer.grant()]
    output = subprocess.check_output(command, env=environment, text=True)
    assert output.splitlines() == ["[7]", "(2, 0)" if visible else "FAILED_PRECONDITION"]


def test_the_cuda_example(increment, shared_daemon):
    if not shutil.which("shunter-example-cuda-stream"):
        pytest.skip("it was not built, since nvcc was not found")
    environment = os.environ | {"SHUNTER_ADDRESS": shared_daemon.address}
    command = ["shunter-example-cuda-stream", "streams", "increment"]
    output = subprocess.check_output(command, env=environment, text=True, timeout=300)
    assert output.count("100000 of 100000 right") == 2
