"""A local client that breaks the rules hurts only itself."""

import fcntl
import mmap
import os
import random
import struct
import threading

import numpy as np
import pytest
import shunter

from tests.support import raw_ring
from tests.support.daemon import eventually
from tests.support.raw_ring import BARRIER, CALL, CANCEL, FENCE, FILL, RawClient, step

CODES = shunter.StatusCode
X = np.arange(4, dtype=np.float32)


@pytest.fixture
def bystander(shared_daemon, sample_module):
    """Checks that another client is served, and by the same worker, as it does again at the end."""
    with shunter.connect(shared_daemon.address) as client:
        model, devices = client.load(sample_module), client.devices()

        def check():
            np.testing.assert_array_equal(model(X), 2 * X)
            assert client.devices() == devices

        check()
        yield check
        check()


@pytest.fixture
def raw(shared_daemon, bystander):
    with RawClient(shared_daemon.address) as raw:
        raw.attach()
        yield raw


def fill(raw, id, buffer, **fields):
    return step(FILL, id, raw.encode("shunter.v1.Fill", buffer=buffer, **fields))


def test_the_specification_is_enough_to_write_a_client(raw):
    buffer, timeline = raw.create("Buffer", device="cpu:0", size=8), raw.create("Timeline")
    reply, (fd,) = raw.request(export_buffer=buffer)
    memory, page = mmap.mmap(fd, reply.memory.size), mmap.mmap(raw.page_fd, 0, prot=mmap.PROT_READ)
    raw.request(mirror_timeline={"timeline": timeline, "slot": 3})
    # The first goes by way of the front, and the worker runs the second by itself.
    for n in (1, 2):
        payload = raw.encode("shunter.v1.Fill", buffer=buffer, offset=2, size=3, byte=n)
        raw.send(step(FILL, 70 + n, payload, signals=[(timeline, n)]))
        assert raw.receive() == (70 + n, 0, "")
        assert list(memory[:]) == [0, 0, n, n, n, 0, 0, 0]
        assert struct.unpack_from("<QI", page, 64 + 16 * 3) == (n, 0)
    raw.send(step(BARRIER, 1, waits=[(timeline, 9)]))
    raw.send(step(FENCE, 2))
    assert raw.receive() == (2, 0, "")
    raw.send(step(CANCEL, 1))
    assert raw.receive()[:2] == (1, CODES.CANCELLED)


@pytest.mark.parametrize(
    ("record", "mention"),
    [
        (b"", "too short"),
        (step(BARRIER, 2, waits=[(1, 1)])[:-1], "too short"),
        (step(0, 2), "unknown kind 0"),
        (step(99, 2), "unknown kind 99"),
        (step(CALL, 2, b"\xff" * 9), "not a valid shunter.v1.Call"),
        # As deep as Protobuf allows, and so too deep to pass on inside another message.
        (step(FILL, 2, b"\x7b" * 99 + b"\x7c" * 99), "not a valid shunter.v1.Fill"),
        (step(BARRIER, 1), "id 1 is already in use"),
        (step(BARRIER, 2, waits=[(2**64 - 1, 2**64 - 1)] * 16000), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_record_closes_its_ring_and_fails_what_it_owed(raw, record, mention):
    gate, owed = raw.create("Timeline"), raw.create("Timeline")
    raw.send(step(BARRIER, 1, waits=[(gate, 1)], signals=[(owed, 1)]))
    raw.send(record)
    eventually(raw.closure)
    assert raw.closure()[0] == CODES.INVALID_ARGUMENT and mention in raw.closure()[1]
    with pytest.raises(Exception, match="cancelled"):
        raw.wire.call("WaitTimeline", session=raw.session, timeline=owed, value=1)
    raw.attach()
    raw.send(step(BARRIER, 1))
    assert raw.receive() == (1, 0, "")


@pytest.mark.parametrize("written", [3, raw_ring.RING_BYTES + 1, 2**64 - 1])
def test_a_false_position_closes_the_ring(raw, written):
    raw.publish(written)
    eventually(raw.closure)
    assert "corrupt" in raw.closure()[1]


def test_records_rewritten_while_they_are_read_stay_within_their_buffer(raw):
    buffer = raw.create("Buffer", device="cpu:0", size=4096)
    record = fill(raw, 1, buffer, offset=2**35, size=2**35, byte=1)
    good = fill(raw, 1, buffer, offset=128, size=128, byte=1)
    # Repeating a field pads it to the same length.
    good += b"\x20\x01" * ((len(record) - len(good)) // 2)
    assert len(good) == len(record)
    stop, place = threading.Event(), [0]

    def rewrite():
        while not stop.is_set():
            for version in (record, good):
                raw.rings[place[0] : place[0] + len(version)] = version

    place[0] = raw_ring.TO_WORKER + raw_ring.DATA + 4
    thread = threading.Thread(target=rewrite)
    thread.start()
    codes = set()
    for index in range(100):
        place[0] = raw_ring.TO_WORKER + raw_ring.DATA + index * (4 + len(good)) + 4
        raw.send(good)
        eventually(lambda: raw.closure() or raw.has_completion())
        if raw.closure():
            break
        codes.add(raw.receive()[1])
    stop.set()
    thread.join()
    assert codes <= {0, CODES.OUT_OF_RANGE, CODES.NOT_FOUND, CODES.INVALID_ARGUMENT}


def test_garbage_over_all_the_shared_memory_harms_nobody_else(shared_daemon, bystander):
    generator = random.Random(5)
    for _ in range(10):
        with RawClient(shared_daemon.address) as raw:
            raw.attach()
            raw.send(step(BARRIER, 1))
            raw.rings[:] = generator.randbytes(len(raw.rings))
            os.eventfd_write(raw.doorbell, 1)
            bystander()


def test_a_range_that_wraps_is_refused(raw):
    buffer = raw.create("Buffer", device="cpu:0", size=8)
    for id in (1, 2):
        raw.send(fill(raw, id, buffer, offset=2**64 - 4, size=8))
        assert raw.receive()[:2] == (id, CODES.OUT_OF_RANGE)


def test_another_sessions_handles_are_refused(raw, shared_daemon):
    with RawClient(shared_daemon.address) as other:
        other.attach()
        buffer = other.create("Buffer", device="cpu:0", size=8)
        other.send(fill(other, 1, buffer, size=8))
        assert other.receive()[1] == 0
        raw.send(fill(raw, 1, buffer, size=8))
        assert raw.receive()[1] == CODES.PERMISSION_DENIED
        assert raw.request(export_buffer=buffer)[0].status.code == CODES.PERMISSION_DENIED


def test_a_client_that_never_reads_its_completions_is_not_read_from(raw, bystander):
    sent = 0

    def has_stalled():
        nonlocal sent
        before = sent
        while raw.send(step(BARRIER, sent)):
            sent += 1
        bystander()
        return sent == before

    eventually(has_stalled)
    # One ring of completions, and one of steps.
    assert sent < raw_ring.RING_BYTES // 20 + raw_ring.RING_BYTES // 36 + 100
    assert sorted(raw.receive()[0] for _ in range(sent)) == list(range(sent))


def test_a_completion_never_overtakes_the_signal_that_it_waited_for(raw, shared_daemon):
    with RawClient(shared_daemon.address) as other:
        other.attach()
        timeline = raw.create("Timeline")
        token = raw.wire.call("Grant", session=raw.session, handle=timeline).token
        seen = other.wire.call("Accept", session=other.session, token=token, kind="TIMELINE").handle
        other.request(mirror_timeline={"timeline": seen, "slot": 0})
        page = mmap.mmap(other.page_fd, 0, prot=mmap.PROT_READ)
        for value in range(1, 200):
            other.send(step(BARRIER, value, waits=[(seen, value)]))
            raw.send(step(BARRIER, value, signals=[(timeline, value)]))
            while not other.has_completion():
                os.sched_yield()
            assert struct.unpack_from("<Q", page, 64) == (value,)
            assert other.receive() == raw.receive() == (value, 0, "")


def test_settling_a_value_that_has_been_passed_changes_nothing(raw):
    timeline = raw.create("Timeline")
    for value in (5, 3, 6):
        settle = {"point": {"timeline": timeline, "value": value}}
        raw.socket.send(raw.encode("shunter.local.v1.Request", settle_timeline=settle))
    assert raw.wire.call("WaitTimeline", session=raw.session, timeline=timeline, value=6).value == 6


def test_shared_pages_cannot_be_resized_and_timelines_cannot_be_written(raw):
    _, (buffer_fd,) = raw.request(export_buffer=raw.create("Buffer", device="cpu:0", size=8192))
    for fd in (raw.rings_fd, raw.page_fd, buffer_fd):
        with pytest.raises(PermissionError):
            os.ftruncate(fd, 0)
    with pytest.raises(PermissionError):
        mmap.mmap(raw.page_fd, 0)
    with pytest.raises(PermissionError):
        fcntl.fcntl(buffer_fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)


def test_the_local_socket_refuses_bad_requests_by_cause(shared_daemon, bystander):
    with RawClient(shared_daemon.address, join=False) as raw:

        def refusal(**request):
            return raw.request(**request)[0].status.message

        assert "Join must be the first" in refusal(ping=True)
        assert "version 9" in refusal(join={"session": raw.session, "abi_version": 9})
        assert "never opened" in refusal(join={"session": "guess", "abi_version": 1})
        assert not refusal(join={"session": raw.session, "abi_version": 1})
        assert "no device" in refusal(attach="tpu:0")
        assert not refusal(attach="cpu:0")
        assert "has a ring" in refusal(attach="cpu:0")
        assert "0 arrived" in refusal(import_buffer={"device": "cpu:0", "size": 1})
        timeline = raw.create("Timeline")
        assert "no slot" in refusal(mirror_timeline={"timeline": timeline, "slot": 65536})
        raw.socket.send(b"\xff" * 20)
        assert "not a Request" in raw.reply()[0].status.message
