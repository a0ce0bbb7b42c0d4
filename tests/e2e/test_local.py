"""What a client on the daemon's machine can do with shared memory."""

import asyncio
import fcntl
import gc
import mmap
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import shunter

from tests.support.daemon import eventually
from tests.support.errors import fails
from tests.support.modules import DTYPES, pack

X = np.arange(4, dtype=np.float32)


@pytest.fixture
def client(shared_daemon):
    with shunter.connect(shared_daemon.address) as client:
        yield client


def memfd(size, seals=fcntl.F_SEAL_SHRINK):
    file = os.fdopen(os.memfd_create("test", os.MFD_ALLOW_SEALING), "r+b", buffering=0)
    file.truncate(size)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
    return file


def test_an_array_from_dlpack_is_the_daemons_own_memory(client, sample_module):
    x, y = (client.zeros("cpu:0", [4], np.float32) for _ in range(2))
    x_view, y_view = np.from_dlpack(x), np.from_dlpack(y)
    x_view[:] = X
    client.queue("cpu:0").call(client.load(sample_module), [x], [y]).wait()
    del x, y
    gc.collect()
    client.close()
    np.testing.assert_array_equal(y_view, 2 * X)


@pytest.mark.parametrize("dtype", [dtype for name, dtype in DTYPES.items() if name != "BF16"])
@pytest.mark.parametrize("shape", [(), (2, 0), (2, 3)])
def test_dlpack_keeps_the_type_and_shape(client, dtype, shape):
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    np.testing.assert_array_equal(np.from_dlpack(client.upload("cpu:0", array)), array, strict=True)


def test_dlpack_refuses_a_view_outside_its_buffer(client):
    buffer = client.buffer("cpu:0", 16)
    for shape, offset in (([5], 0), ([1], 13), ([1], -4), ([-1, -1], 0), ([2**62, 2**62], 0)):
        with pytest.raises(BufferError, match="not within"):
            np.from_dlpack(buffer.view(np.float32, shape, offset))


def test_a_model_takes_a_daemons_tensor_without_staging_it(own_daemon, sample_module):
    with shunter.connect(own_daemon.address) as client:
        tensor = client.zeros("cpu:0", [1 << 20], np.float32)
        np.from_dlpack(tensor)[:] = 3
        np.testing.assert_array_equal(client.load(sample_module)(tensor), 6)
        # The tensor, and staging for the output alone.
        assert own_daemon.metrics()['shunter_buffer_bytes{device="cpu:0"}'] == 2 * tensor.nbytes


def test_memory_is_exported_and_imported_as_fds(client):
    with memfd(4096) as file:
        imported = client.import_buffer("cpu:0", file.fileno(), 100)
        file.write(b"from the file")
    made = client.buffer("cpu:0", 100)
    client.queue("cpu:0").copy(imported, made).wait()
    exported = made.export()
    made.release()
    with open(exported.fd, "r+b") as file:
        assert (exported.size, exported.gpu_uuid) == (100, "")
        assert mmap.mmap(file.fileno(), 100)[:13] == b"from the file"


def test_memory_that_could_fail_the_worker_is_refused(client, tmp_path):
    (tmp_path / "file").write_bytes(bytes(4096))
    pipe = os.pipe()
    for file, size, code, mention in (
        (memfd(4096, 0), 4096, "INVALID_ARGUMENT", "sealed with F_SEAL_SHRINK"),
        (memfd(100), 4096, "OUT_OF_RANGE", "holds 100 bytes, not 4096"),
        (memfd(100), 2**64 - 1, "OUT_OF_RANGE", "holds 100 bytes"),
        (memfd(100), 0, "INVALID_ARGUMENT", "empty"),
        (memfd(2**45), 2**45, "RESOURCE_EXHAUSTED", "cannot allocate"),
        (memfd(9, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE), 9, "INVALID_ARGUMENT", "writable"),
        ((tmp_path / "file").open("r+b"), 4096, "INVALID_ARGUMENT", "memfd"),
        (os.fdopen(pipe[0]), 1, "INVALID_ARGUMENT", "neither a memfd"),
        (os.fdopen(pipe[1], "w"), 1, "INVALID_ARGUMENT", "neither a memfd"),
        (socket.socket(socket.AF_UNIX), 1, "INVALID_ARGUMENT", "neither a memfd"),
        (os.fdopen(os.open("/dev/zero", os.O_RDWR)), 1, "INVALID_ARGUMENT", "neither a memfd"),
    ):
        with file, fails(code, mention):
            client.import_buffer("cpu:0", file.fileno(), size)
    with fails("INVALID_ARGUMENT", "not open"):
        client.import_buffer("cpu:0", -1, 1)
    client.queue("cpu:0").barrier().wait()


def test_a_notice_becomes_readable_at_the_value_or_a_failure(client):
    timeline = client.timeline()
    notices = [timeline.notify(value) for value in (0, 1, 2)]
    assert select.select(notices, [], [], 0)[0] == notices[:1]
    client.queue("cpu:0").barrier(signal=[(timeline, 1)])
    assert select.select(notices[1:], [], [], 60)[0] == notices[1:2]
    timeline.fail("stop")
    assert select.select(notices[2:], [], [], 60)[0] == notices[2:]


def test_waits_end_when_the_daemon_dies(own_daemon):
    with shunter.connect(own_daemon.address) as client:
        timeline = client.timeline()
        notice, waiting = timeline.notify(1), client.queue("cpu:0").barrier(wait=[(timeline, 1)])
        own_daemon.kill()
        assert select.select([notice], [], [], 60)[0]
        for wait in (waiting.wait, lambda: timeline.wait(1)):
            with fails("UNAVAILABLE"):
                wait()


def test_a_name_that_moves_on_is_followed_at_once(client, tmp_path):
    def constant(size):
        manifest = f"""name: "constant" entry_points {{ name: "forward"
          outputs {{ name: "y" type: U8 shape: "{size}" }} programs {{ targets: "cpu"
          commands {{ fill {{ to {{ buffer: "y" }} byte: {size} }} }} }} }}"""
        return client.load(pack(tmp_path, manifest), name="moving")

    model = constant(2)
    for size in (2, 3, 1):
        constant(size)
        assert [list(model()) for _ in range(3)] == [[size] * size] * 3
    model.unload()
    with fails("NOT_FOUND", "moving"):
        model()


@pytest.mark.parametrize("transport", ["grpc", ""])
def test_a_long_pipeline_waits_for_room(shared_daemon, monkeypatch, transport):
    monkeypatch.setenv("SHUNTER_TRANSPORT", transport)
    with shunter.connect(shared_daemon.address) as client:
        queue, gate, count = client.queue("cpu:0"), client.timeline(), client.timeline()
        queue.barrier(wait=[(gate, 1)])
        for value in range(1, 70_001):
            last = queue.barrier(signal=[(count, value)])
        # These are not behind the pipeline.
        np.testing.assert_array_equal(client.upload("cpu:0", X).numpy(), X)
        gate.signal(1)
        last.wait(120)
        assert count.value == 70_000


def test_outputs_follow_the_order_of_a_module_that_is_loaded_again(client, tmp_path):
    for names in ("ab", "ba"):
        outputs = "".join(f'outputs {{ name: "{n}" type: U8 shape: "1" }}' for n in names)
        fills = "".join(f'commands {{ fill {{ to {{ buffer: "{n}" }} }} }}' for n in names)
        manifest = f"""name: "pair" entry_points {{ name: "forward" {outputs}
          programs {{ targets: "cpu" {fills} }} }}"""
        assert "".join(client.load(pack(tmp_path, manifest), name="pair")()) == names
    client.unload("pair")


def test_a_tensor_is_copied_when_asked_and_when_numpy_lacks_its_type(client):
    tensor = client.upload("cpu:0", X)
    np.from_dlpack(tensor, copy=True)[:] = 0
    np.testing.assert_array_equal(tensor.numpy(), X)
    halves = np.uint16([1, 2]).view(shunter.bfloat16)
    again = client.upload("cpu:0", client.upload("cpu:0", halves))
    assert again.numpy().tobytes() == halves.tobytes()


def test_a_transfer_that_is_cut_into_slices_keeps_every_byte(client):
    data = np.frombuffer(np.random.default_rng(3).bytes(70_000_001), np.uint8)
    buffer = client.buffer("cpu:0", data.size + 5)
    buffer.write(data, 5)
    assert np.array_equal(buffer.read(5), data)


@pytest.mark.parametrize("transport", ["grpc", ""])
def test_many_tasks_await_a_timeline(shared_daemon, sample_module, monkeypatch, transport):
    monkeypatch.setenv("SHUNTER_TRANSPORT", transport)

    async def run(client):
        timeline = client.timeline()
        waiters = [asyncio.create_task(timeline.wait_async(1 + n % 2)) for n in range(60)]
        await asyncio.sleep(0)
        np.testing.assert_array_equal(await client.load(sample_module).call_async(X), 2 * X)
        assert not any(waiter.done() for waiter in waiters)
        timeline.signal(1)
        timeline.fail("no more")
        results = await asyncio.gather(*waiters, return_exceptions=True)
        assert results[::2] == [1] * 30
        assert all("no more" in error.message for error in results[1::2])

    with shunter.connect(shared_daemon.address) as client:
        asyncio.run(run(client))


@pytest.mark.parametrize("stopped", ["worker", "front"])
def test_timeouts_hold_while_the_daemon_is_stopped(own_daemon, sample_module, stopped):
    with shunter.connect(own_daemon.address) as client:
        model, timeline = client.load(sample_module, device="cpu:0"), client.timeline()
        pid = own_daemon.pid if stopped == "front" else client.devices()[-1].worker_pid
        os.kill(pid, signal.SIGSTOP)
        try:
            for wait in (lambda: model.using(timeout=0.1)(X), lambda: timeline.wait(1, 0.1)):
                with fails("DEADLINE_EXCEEDED"):
                    wait()
        finally:
            os.kill(pid, signal.SIGCONT)
        timeline.signal(1)
        assert timeline.wait(1, 60) == 1
        np.testing.assert_array_equal(model(X), 2 * X)


def test_a_forked_child_does_not_hide_its_parents_death(client, shared_daemon):
    script = """
import os, sys, shunter
held = shunter.connect(sys.argv[1]).accept_timeline(sys.argv[2])
if os.fork() == 0:
    sys.stdin.read()
os._exit(0)"""
    timeline = client.timeline()
    arguments = shared_daemon.address, timeline.grant(may_signal=True)
    command = [sys.executable, "-W", "ignore", "-c", script, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE), fails("CANCELLED", "has ended"):
        timeline.wait(1, 25)


def test_a_remote_client_is_told_what_needs_a_local_one(shared_daemon, monkeypatch):
    monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with shunter.connect(shared_daemon.address) as client, fails("FAILED_PRECONDITION", "local"):
        np.from_dlpack(client.zeros("cpu:0", [1], np.uint8))


def test_a_handle_from_before_a_restart_is_refused(own_daemon):
    with shunter.connect(own_daemon.address) as before:
        old = before.buffer("cpu:0", 4)
        own_daemon.restart()
        with shunter.connect(own_daemon.address) as after:
            new = after.buffer("cpu:0", 4)
            with fails("NOT_FOUND", "never issued"):
                after.queue("cpu:0").fill(old, 7).wait()
            assert not new.read().any()


def test_the_child_of_a_fork_is_refused_and_leaves_its_parent_alone(shared_daemon):
    script = """
import os, sys, shunter
client = shunter.connect(sys.argv[1])
queue, buffer = client.queue("cpu:0"), client.buffer("cpu:0", 1)
if os.fork() == 0:
    for attempt in (shunter.connect, buffer.read, queue.barrier().wait, client.timeline):
        try:
            attempt()
        except shunter.Error as error:
            print("spawn" in error.message)
    sys.exit()
os.wait()
queue.fill(buffer, 7).wait()
print(buffer.read())"""
    command = [sys.executable, "-W", "ignore", "-c", script, shared_daemon.address]
    assert subprocess.check_output(command, text=True, timeout=60).split() == [*["True"] * 4, "[7]"]


def test_a_container_needs_only_the_sockets_directory(client, shared_daemon):
    isolate = [
        "unshare",
        "--user",
        "--map-root-user",
        "--net",
        "--ipc",
        "--pid",
        "--fork",
        "--mount",
    ]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("this user cannot make namespaces")
    script = """
import sys, numpy, shunter
client = shunter.connect(sys.argv[1])
buffer = client.accept_buffer(input())
numpy.from_dlpack(buffer.view("u1", [2]))[0] = 5
client.queue("cpu:0").fill(buffer, 6, offset=1).wait()"""
    buffer = client.buffer("cpu:0", 2)
    command = [*isolate, sys.executable, "-c", script, shared_daemon.unix_address]
    subprocess.run(command, input=buffer.grant(), text=True, check=True, timeout=60)
    assert list(buffer.read()) == [5, 6]


def test_a_buffer_dropped_during_use_stays_until_that_use_ends(own_daemon):
    with shunter.connect(own_daemon.address) as client:
        queue, gate, target = client.queue("cpu:0"), client.timeline(), client.buffer("cpu:0", 4)
        copy = queue.copy(
            client.upload("cpu:0", np.uint8([1, 2, 3, 4])).buffer, target, wait=[(gate, 1)]
        )
        eventually(lambda: own_daemon.metrics()['shunter_handles{kind="buffer"}'] == 2)
        gate.signal(1)
        copy.wait()
        assert list(target.read()) == [1, 2, 3, 4]


def test_the_pipeline_example(shared_daemon):
    example = Path(__file__).parents[2] / "clients/examples/pipeline/pipeline.py"
    environment = os.environ | {"SHUNTER_ADDRESS": shared_daemon.address}
    output = subprocess.check_output(
        [sys.executable, example], env=environment, text=True, timeout=120
    )
    assert "saw 30 of 30 frames" in output
