"""Queues and programs read and write the client's files, on every device."""

import bz2
import contextlib
import gzip
import lzma
import os
import socket

import numpy as np
import pytest
import shunter

from tests.conformance.calls import PATIENCE
from tests.support.errors import fails

X = np.arange(4, dtype=np.float32)


@pytest.fixture
def device(each_device):
    return each_device


@pytest.fixture
def client(whole_daemon):
    with shunter.connect(whole_daemon.address) as client:
        yield client


@pytest.fixture
def queue(client, device):
    return client.queue(device)


@pytest.fixture
def exchange(client, host_module, device):
    """Reads y from `source`, as far in as x is long, and writes x at the start of `sink`."""
    return client.load(host_module, device=device).using(entry="exchange", timeout=PATIENCE)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(b"0123456789")
    return tmp_path / "data"


@pytest.fixture
def opened(client, device):
    """Gives a handle, whose file object is closed already."""

    def open_for(path, mode):
        with path.open(mode) as file:
            return client.file(device, file)

    return open_for


def test_a_file_goes_through_a_buffer_in_several_pieces(client, queue, device, opened, tmp_path):
    data = np.random.default_rng(0).bytes((17 << 20) + 3)
    (tmp_path / "in").write_bytes(data)
    buffer = client.buffer(device, len(data))
    queue.read_file(opened(tmp_path / "in", "rb"), buffer)
    queue.write_file(opened(tmp_path / "out", "wb"), buffer).wait(PATIENCE)
    assert buffer.read().tobytes() == data
    assert (tmp_path / "out").read_bytes() == data


def test_a_transfer_touches_only_its_ranges(client, queue, device, path):
    buffer = client.upload(device, np.frombuffer(b"abcdef", np.uint8)).buffer
    with path.open("r+b", buffering=0) as raw:
        raw.seek(1)
        file = client.file(device, raw.fileno())
        queue.read_file(file, buffer, position=7, offset=1, size=3)
        queue.write_file(file, buffer, position=12, offset=3)
        queue.read_file(file, buffer, size=0).wait(PATIENCE)
        assert raw.tell() == 1
    assert buffer.read().tobytes() == b"a789ef"
    assert path.read_bytes() == b"0123456789" + bytes(2) + b"9ef"


def test_transfers_keep_their_place_among_other_work(client, queue, device, opened, path):
    file, gate, written = opened(path, "r+b"), client.timeline(), client.timeline()
    source, target = queue.allocate(4), client.buffer(device, 6)
    read = client.queue(device).read_file(file, target, wait=[(written, 1)])
    queue.fill(source, ord("x"), wait=[(gate, 1)])
    queue.write_file(file, source, position=1, signal=[(written, 1)])
    queue.fill(source, ord("y"))
    queue.free(source)
    file.release()
    assert path.read_bytes() == b"0123456789"
    gate.signal(1)
    read.wait(PATIENCE)
    assert target.read().tobytes() == b"0xxxx5"


def test_a_program_reads_and_writes_files(client, exchange, device, tmp_path):
    with (tmp_path / "source").open("w+b") as source, open(os.memfd_create("sink"), "rb") as sink:
        # It is still in the file object's buffer.
        source.write(np.concatenate([X, 5 * X]).tobytes())
        for attach in (
            {"source": source, "sink": sink.fileno()},
            {"source": client.file(device, source), "sink": client.file(device, sink)},
        ):
            os.ftruncate(sink.fileno(), 0)
            np.testing.assert_array_equal(exchange(X, attach=attach), 5 * X)
            assert os.pread(sink.fileno(), 100, 0) == X.tobytes()


def test_a_short_file_fails_the_read_and_what_waits_for_it(
    client, queue, exchange, device, opened, path
):
    file, buffer, timeline = opened(path, "r+b"), client.buffer(device, 8), client.timeline()
    with fails("OUT_OF_RANGE", "ends"):
        queue.read_file(file, buffer, position=3, signal=[(timeline, 1)]).wait(PATIENCE)
    with fails("OUT_OF_RANGE", "ends"):
        timeline.wait(1, PATIENCE)
    with fails("OUT_OF_RANGE", '"source"', "ends"):
        exchange(X, attach={"source": file, "sink": file})
    queue.read_file(file, buffer, position=2).wait(PATIENCE)
    assert buffer.read().tobytes() == b"23456789"


def test_a_file_is_used_only_as_it_was_opened(client, queue, exchange, device, opened, path):
    buffer, for_reading = client.buffer(device, 4), opened(path, "rb")
    with pytest.raises(shunter.Error, match="writing"):
        queue.write_file(for_reading, buffer).wait(PATIENCE)
    with pytest.raises(shunter.Error, match=r'"sink".*writing'):
        exchange(X[:1], attach={"source": for_reading, "sink": for_reading})
    assert path.read_bytes() == b"0123456789"
    with pytest.raises(shunter.Error, match="reading"):
        queue.read_file(opened(path, "wb"), buffer).wait(PATIENCE)


def test_a_range_must_lie_within_its_buffer_and_any_file(client, queue, device, opened, path):
    file, buffer = opened(path, "r+b"), client.buffer(device, 4)
    for transfer in (queue.read_file, queue.write_file):
        for where in ({"size": 5}, {"offset": 2**64 - 1, "size": 2}, {"position": 2**63 - 2}):
            with pytest.raises(shunter.Error) as raised:
                transfer(file, buffer, **where).wait(PATIENCE)
            assert raised.value.code.name in ("OUT_OF_RANGE", "INVALID_ARGUMENT")
    assert path.read_bytes() == b"0123456789"


def test_what_has_no_positions_is_refused(client, device, path):
    with contextlib.ExitStack() as stack:
        pipe, directory = os.pipe(), os.open(path.parent, os.O_RDONLY)
        for fd in (*pipe, directory):
            stack.callback(os.close, fd)
        for refused in (*pipe, directory, stack.enter_context(socket.socket(socket.AF_UNIX))):
            with fails("INVALID_ARGUMENT", "regular file"):
                client.file(device, refused)
    with path.open("ab") as appending, fails("INVALID_ARGUMENT", "append"):
        client.file(device, appending)
    with fails("INVALID_ARGUMENT", "fd -1 is not open"):
        client.file(device, -1)
    with pytest.raises(TypeError, match="open file"):
        client.file(device, path)


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
@pytest.mark.parametrize("mode", ["rb", "rt"])
def test_a_compressed_file_is_refused(client, path, library, mode):
    with library.open(path, mode) as file, pytest.raises(TypeError, match="compressed bytes"):
        client.file("cpu:0", file)


def test_an_unaligned_direct_read_names_its_cause(client, path):
    path.write_bytes(bytes(8192))
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
    except OSError:
        pytest.skip("the file system has no O_DIRECT")
    with os.fdopen(fd, "rb", buffering=0) as file:
        with contextlib.suppress(OSError):
            os.pread(fd, 16, 1)
            pytest.skip("the file system needs no alignment")
        read = client.queue("cpu:0").read_file(
            client.file("cpu:0", file), client.buffer("cpu:0", 16)
        )
    with fails("INVALID_ARGUMENT", "O_DIRECT"):
        read.wait(PATIENCE)


def test_one_session_cannot_take_all_of_a_devices_files(whole_daemon, client, host_module, path):
    exchange = client.load(host_module).using(entry="exchange")
    queue, x = client.queue("cpu:0"), client.upload("cpu:0", X)
    y, never = client.upload("cpu:0", X), client.timeline()
    queue.barrier(wait=[(never, 1)])
    with path.open("r+b") as file, shunter.connect(whole_daemon.address) as other:
        # These share one handle. The rest are released at once, but their work holds them.
        for _ in range(10):
            queue.call(exchange, [x], [y], attach={"source": file, "sink": file})
        with fails("RESOURCE_EXHAUSTED", "the session has its limit of 1024"):
            for made in range(1024):  # noqa: B007
                queue.read_file(client.file("cpu:0", file), y.buffer)
        assert made == 1023
        other.file("cpu:0", file)


def test_a_file_is_neither_a_callback_nor_a_buffer(client, queue, exchange, device, opened, path):
    file, buffer = opened(path, "r+b"), client.buffer(device, 4)
    with fails("INVALID_ARGUMENT", '"sink"', "file"):
        exchange(X, attach={"source": file, "sink": print})
    with fails("INVALID_ARGUMENT", '"sink"'):
        exchange(X, attach={"source": file})
    with pytest.raises(TypeError, match="File"):
        queue.read_file(client.callback(device, print), buffer)
    with pytest.raises(TypeError, match="in place of another"):
        queue.free(file)
    file.release()
    with fails("NOT_FOUND"):
        queue.read_file(file, buffer).wait(PATIENCE)


def test_a_remote_client_has_no_files(whole_daemon, path, monkeypatch):
    monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with (
        shunter.connect(whole_daemon.address) as client,
        path.open("rb") as file,
        fails("FAILED_PRECONDITION", "local connection"),
    ):
        client.file("cpu:0", file)
