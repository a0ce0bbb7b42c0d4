"""The gRPC API as a client in another language meets it, and what our own client would not send."""

import contextlib
import queue
import struct
from pathlib import Path

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.daemon import eventually
from tests.support.raw_ring import RawClient
from tests.support.wire import SERVICE, Wire, refused

X = {"name": "x", "type": "F32", "shape": [2], "data": struct.pack("<2f", 1.5, -2)}


@pytest.fixture
def wire(own_daemon, sample_module):
    wire = Wire(own_daemon.address)
    with contextlib.closing(wire.channel):
        wire.call("LoadModule", name="sample", data=sample_module.read_bytes())
        yield wire


@pytest.fixture
def session(wire):
    with wire.session() as session:
        yield session


def create(wire, session, kind, **fields):
    return wire.call(f"Create{kind}", session=session, **fields).value


def outcomes(responses):
    return {each.id: each.status for response in responses for each in response.completions}


def test_invoke_needs_nothing_but_reflection(wire):
    response = wire.call("Invoke", module="sample", inputs=[X])
    assert struct.unpack("<2f", response.outputs[0].data) == (3, -4)
    assert response.device == "cpu:0"


@pytest.mark.parametrize("service", ["", SERVICE])
def test_health_says_serving(wire, service):
    answer = health_pb2_grpc.HealthStub(wire.channel).Check(
        health_pb2.HealthCheckRequest(service=service), timeout=30
    )
    assert answer.status == answer.SERVING


@pytest.mark.parametrize(
    ("change", "mention"),
    [
        ({"shape": [-2]}, "-2"),
        ({"shape": [2**62]}, str(2**62)),
        ({"shape": [1] * 5000}, "expected f32[n]"),
        ({"type": 99}, "expected f32[n]"),
        ({"data": b"123"}, "has 3 bytes of data, but f32[2] takes 8"),
        ({"name": "x\n\x1b"}, '"x\\n\\x1b"'),
    ],
)
def test_a_tensor_that_lies_is_refused(wire, change, mention):
    with refused("INVALID_ARGUMENT", mention):
        wire.call("Invoke", module="sample", inputs=[X | change])


def test_a_handle_works_only_as_its_own_kind_in_its_own_session(wire, session):
    buffer = create(wire, session, "Buffer", device="cpu:0", size=4)
    with refused("INVALID_ARGUMENT", "is a buffer, not a timeline"):
        wire.call("WaitTimeline", session=session, timeline=buffer)
    for unknown in (0, buffer + 4000, 2**62 | 1, 2**64 - 1):
        with refused("NOT_FOUND", "never issued"):
            wire.call("Download", session=session, buffer=unknown, size=1)
    with wire.session() as other:
        for method in ("Download", "Upload"):
            with refused("PERMISSION_DENIED", "another client"):
                wire.call(method, session=other, buffer=buffer)
        with refused("PERMISSION_DENIED", "another client"):
            wire.call("Release", session=other, handle=buffer)
    with refused("INVALID_ARGUMENT", "needs a session"):
        wire.call("Release", handle=buffer)
    with refused("NOT_FOUND", "session has ended"):
        wire.call("Release", session="guess", handle=buffer)
    assert wire.call("Download", session=session, buffer=buffer, size=4).data == bytes(4)


def test_an_upload_past_the_end_keeps_its_earlier_chunks(wire, session):
    where = {"session": session, "buffer": create(wire, session, "Buffer", device="cpu:0", size=4)}
    with refused("OUT_OF_RANGE", "holds 4"):
        list(wire.stream("Upload", [where | {"offset": 1, "data": b"ab"}, {"data": b"cd"}]))
    assert wire.call("Download", **where, size=4).data == b"\0ab\0"


def test_closing_the_request_side_ends_submit_after_the_last_completion(wire, session):
    line = create(wire, session, "Queue", device="cpu:0")
    steps = [{"submit": {"id": number, "queue": line}} for number in range(60_000)]
    done = outcomes(wire.stream("Submit", [{"session": session, "steps": steps}]))
    assert len(done) == len(steps) and not any(status.code for status in done.values())


def test_a_repeated_id_ends_the_stream_and_cancels_its_work(wire, session):
    never, owed = create(wire, session, "Timeline"), create(wire, session, "Timeline")
    stuck = {
        "id": 7,
        "queue": create(wire, session, "Queue", device="cpu:0"),
        "waits": [{"timeline": never, "value": 1}],
        "signals": [{"timeline": owed, "value": 1}],
    }
    with refused("INVALID_ARGUMENT", "id 7 is already in use"):
        list(wire.stream("Submit", [{"session": session, "steps": [{"submit": stuck}] * 2}]))
    with refused("CANCELLED"):
        wire.call("WaitTimeline", session=session, timeline=owed, value=1)


def test_unfinished_submissions_are_limited(wire, session):
    never = {"timeline": create(wire, session, "Timeline"), "value": 1}
    stuck = {"queue": create(wire, session, "Queue", device="cpu:0"), "waits": [never]}
    steps = [{"submit": stuck | {"id": number}} for number in range(65_537)]
    responses = wire.stream("Submit", [{"session": session, "steps": steps}])
    (refusal,) = next(responses).completions
    assert refusal.id == 65_536 and "65536 unfinished submissions" in refusal.status.message
    wire.call("SignalTimeline", session=session, **never)
    assert len(outcomes(responses)) == 65_536


def test_work_from_a_later_release_is_not_taken_for_no_work(wire, session):
    line = create(wire, session, "Queue", device="cpu:0")
    known = wire.message("shunter.v1.Submission")(id=1, queue=line).SerializeToString()
    submission = known + bytes([0x7A, 0])  # An empty field 15.
    step = bytes([0x0A, len(submission)]) + submission
    request = wire.encode("Submit", {"session": session}) + bytes([0x12, len(step)]) + step
    assert "does not know" in outcomes(wire.stream("Submit", [request]))[1].message


@pytest.mark.parametrize("ending", ["cancel", "close"])
def test_a_load_that_is_cut_short_changes_nothing(wire, own_daemon, sample_module, ending):
    uploads, chunks = own_daemon.state_dir / "uploads", queue.Queue()
    call = wire.stream("LoadModule", iter(chunks.get, None))
    chunks.put({"name": "sample", "data": sample_module.read_bytes()[:-1]})
    eventually(lambda: any(uploads.iterdir()))
    if ending == "cancel":
        call.cancel()
    chunks.put(None)
    with refused(*(["CANCELLED"] if ending == "cancel" else ["INVALID_ARGUMENT", "truncated"])):
        list(call)
    eventually(lambda: not any(uploads.iterdir()))
    assert wire.call("Invoke", module="sample", inputs=[X]).outputs


def test_a_load_needs_a_safe_name_or_a_session(wire, sample_module):
    with refused("INVALID_ARGUMENT", "needs a name, or a session"):
        wire.call("LoadModule", data=sample_module.read_bytes())
    with refused("INVALID_ARGUMENT", "cannot be a module's name"):
        wire.call("LoadModule", name="../escape", data=sample_module.read_bytes())


@pytest.mark.parametrize("malformed", [b"\xff\xff\xff", b"\x0a\x01\xff"], ids=["tag", "utf8"])
def test_a_malformed_message_is_not_taken_for_the_end(own_daemon, wire, session, malformed):
    buffer = create(wire, session, "Buffer", device="cpu:0", size=4)
    log = own_daemon.log
    for method, first in {"Upload": {"buffer": buffer}, "Submit": {}, "LoadModule": {}}.items():
        with refused("INVALID_ARGUMENT", f"not a valid shunter.v1.{method}Request"):
            list(wire.stream(method, [first | {"session": session}, malformed]))
    assert own_daemon.log == log


def test_an_invoke_from_a_later_release_is_refused(wire):
    request = wire.encode("Invoke", {"module": "sample", "inputs": [X]}) + bytes([0x7A, 0])
    with refused("UNIMPLEMENTED", "does not know"):
        list(wire.stream("Invoke", [request]))


def test_an_unknown_debug_mode_is_refused(wire, session):
    with refused("INVALID_ARGUMENT", "debug mode 3"):
        create(wire, session, "Queue", device="cpu:0", debug=3)


def test_a_pooled_buffer_is_written_and_granted_but_not_exported(own_daemon):
    with RawClient(own_daemon.address) as raw:
        wire, session = raw.wire, raw.session
        buffer = raw.create("Buffer", device="cpu:0", size=4, pooled=True)
        with refused("FAILED_PRECONDITION"):
            wire.call("Upload", session=session, buffer=buffer, data=b"abcd")
        allocate = {"id": 1, "queue": raw.create("Queue", device="cpu:0"), "allocate": buffer}
        done = outcomes(
            wire.stream("Submit", [{"session": session, "steps": [{"submit": allocate}]}])
        )
        assert done[1].code == 0
        wire.call("Upload", session=session, buffer=buffer, data=b"abcd")
        assert "is pooled" in raw.request(export_buffer=buffer)[0].status.message
        token = wire.call("Grant", session=session, handle=buffer).token
        with wire.session() as other:
            theirs = wire.call("Accept", session=other, token=token, kind="BUFFER").handle
            assert wire.call("Download", session=other, buffer=theirs, size=4).data == b"abcd"


def test_an_imported_file_is_no_buffer_and_the_front_keeps_no_fd(own_daemon, tmp_path):
    path = tmp_path / "imported"
    with RawClient(own_daemon.address) as raw, path.open("w+b") as file:
        for kind, fds, mention in [(0, [file.fileno()], "FILE or CALLBACK"), (1, [], "one fd")]:
            reply, _ = raw.request(fds, import_file={"device": "cpu:0", "kind": kind})
            assert mention in reply.status.message
        reply, _ = raw.request([file.fileno()], import_file={"device": "cpu:0", "kind": "FILE"})
        mention = f"handle {reply.buffer} is a file, not a buffer"
        assert raw.request(export_buffer=reply.buffer)[0].status.message == mention
        for method, field in [("Grant", "handle"), ("Upload", "buffer"), ("Download", "buffer")]:
            with refused("INVALID_ARGUMENT", mention):
                raw.wire.call(method, session=raw.session, **{field: reply.buffer})
        assert path not in {fd.resolve() for fd in Path(f"/proc/{own_daemon.pid}/fd").iterdir()}
