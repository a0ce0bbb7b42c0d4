"""State that Invoke keeps from call to call. tests/serving has KServe's sequences."""

import contextlib
import os
import signal
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving.stateful import FAILS, WAITS, pack_digits
from tests.support.daemon import Daemon, eventually
from tests.support.wire import Wire, refused

BALLAST = {"name": "ballast", "type": "U8", "shape": [2_000_000], "data": bytes(2_000_000)}


def request(x, id=None, start=False, end=False, **fields):
    inputs = [{"name": "x", "type": "I64", "shape": [1], "data": struct.pack("<q", x)}]
    if fields.get("entry_point") == "swap":
        inputs.append(BALLAST)
    sequence = None if id is None else {"id": id, "start": start, "end": end}
    return {"module": "digits", "inputs": inputs, "sequence": sequence} | fields


class Rig:
    def __init__(self, daemon, wire):
        self.daemon, self.wire = daemon, wire

    def load(self, module, name="digits"):
        self.wire.call("LoadModule", name=name, data=module.read_bytes())

    def invoke(self, *arguments, **fields):
        return self.wire.call("Invoke", **request(*arguments, **fields))

    def __call__(self, *arguments, **fields):
        (y,) = self.invoke(*arguments, **fields).outputs
        return struct.unpack("<q", y.data)[0]

    def held(self):
        """Sequences, and the bytes of their states."""
        metrics = self.daemon.metrics()
        sizes = [value for name, value in metrics.items() if name.startswith("shunter_buffer_b")]
        return metrics["shunter_sequences"], sum(sizes)


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    return pack_digits(tmp_path_factory.mktemp("digits"))


@pytest.fixture
def rig(tmp_path, module):
    # The kernel makes a file to say that it has been entered.
    with Daemon(tmp_path / "daemon", ["--devices", "cpu,cpu", "--no-sandbox"]) as daemon:
        rig = Rig(daemon, Wire(daemon.address))
        with contextlib.closing(rig.wire.channel):
            rig.load(module)
            yield rig


@contextlib.contextmanager
def held_up(rig, module, id):
    """Keeps a call of the sequence inside its kernel, and gives the call."""
    closed, entered = module.parent / "closed", module.parent / "entered"
    entered.unlink(missing_ok=True)
    closed.touch()
    try:
        call = rig.wire.stream("Invoke", [request(WAITS, id)])
        eventually(entered.exists)
        yield call
    finally:
        closed.unlink()


def test_each_sequence_keeps_its_own_state_until_it_ends(rig):
    assert [rig(1, "a", start=True), rig(5, "b", start=True), rig(2, "a")] == [1, 5, 12]
    assert rig.held() == (2, 16)
    assert [rig(6, "b", end=True), rig(3, "a")] == [56, 123]
    with refused("NOT_FOUND", 'no sequence "b"'):
        rig(7, "b")
    assert [rig(4, "a", start=True), rig(8, "a", end=True)] == [4, 48]
    eventually(lambda: rig.held() == (0, 0))


def test_without_a_sequence_the_state_is_zeros_and_is_not_kept(rig):
    assert [rig(1), rig(2), rig(3, "a", start=True, end=True)] == [1, 2, 3]
    eventually(lambda: rig.held() == (0, 0))


def test_states_are_not_outputs(rig):
    for method in ("Invoke", "Resolve"):
        assert [output.name for output in rig.wire.call(method, **request(1)).outputs] == ["y"]


def test_entry_points_share_a_state_by_its_name(rig):
    rig(4, "a", start=True)
    assert rig(7, "a", entry_point="swap") == 0
    assert rig(1, "a") == 71
    assert rig(0, "a", entry_point="swap") == 4


def test_modules_do_not_share_ids(rig, tmp_path):
    rig.load(pack_digits(tmp_path / "other", "other"), "other")
    rig(1, "a", start=True)
    with refused("NOT_FOUND"):
        rig(2, "a", module="other")


def test_a_module_with_no_state_ignores_sequences(rig, sample_module):
    rig.load(sample_module, "sample")
    x = {"name": "x", "type": "F32", "shape": [1], "data": struct.pack("<f", 2)}
    assert rig.invoke(0, "a", module="sample", inputs=[x]).outputs[0].data == struct.pack("<f", 4)


def test_a_sequence_stays_on_its_first_device(rig):
    rig(1, "a", start=True, device="cpu:1")
    assert rig.invoke(2, "a").device == "cpu:1"
    with refused("INVALID_ARGUMENT", "is on cpu:1, but the call is for cpu:0"):
        rig(3, "a", device="cpu:0")
    assert rig(4, "a", device="cpu:1") == 124


def test_concurrent_calls_of_a_sequence_run_one_at_a_time(rig):
    rig(0, "a", start=True)
    with ThreadPoolExecutor(8) as pool:
        results = sorted(pool.map(lambda _: rig(1, "a"), range(16)))
    assert results == [int("1" * count) for count in range(1, 17)]


def test_a_busy_sequence_holds_up_no_other(rig, module):
    rig(1, "a", start=True, device="cpu:0")
    with held_up(rig, module, "a") as call:
        assert rig(2, "b", start=True, device="cpu:1") == 2
    assert next(call).outputs[0].data == struct.pack("<q", 19)


def test_a_refused_call_leaves_the_state_alone(rig):
    rig(1, "a", start=True)
    with refused("INVALID_ARGUMENT", '"x"'):
        rig(2, "a", end=True, inputs=[])
    assert rig(3, "a") == 13


def test_a_failed_call_spoils_the_sequence_until_it_starts_again(rig):
    rig(1, "a", start=True)
    with refused("ABORTED", "77"):
        rig(FAILS, "a")
    for _ in range(2):
        with refused("FAILED_PRECONDITION", "lost its state; start it again: an earlier call fail"):
            rig(2, "a")
    eventually(lambda: rig.held() == (1, 0))
    assert rig(3, "a", start=True) == 3


def test_a_cancelled_call_spoils_the_sequence(rig, module):
    rig(1, "a", start=True)
    with held_up(rig, module, "a") as call:
        call.cancel()
        # The cancellation is ahead of this on the connection.
        rig.wire.call("ListDevices")
    with refused("FAILED_PRECONDITION", "an earlier call was cancelled"):
        rig(2, "a")


def test_a_dead_worker_takes_its_sequences_and_no_others(rig):
    rig(1, "a", start=True, device="cpu:0"), rig(2, "b", start=True, device="cpu:1")
    os.kill(rig.wire.call("ListDevices").devices[0].worker_pid, signal.SIGKILL)
    eventually(lambda: rig.daemon.metrics()['shunter_worker_restarts_total{device="cpu:0"}'])
    with refused("FAILED_PRECONDITION", "cpu:0's worker was killed"):
        rig(3, "a")
    assert [rig(4, "b"), rig(5, "a", start=True, device="cpu:0")] == [24, 5]


def test_a_sequence_goes_with_its_module(rig, module, tmp_path):
    rig(1, "a", start=True)
    rig.load(module)
    assert rig(2, "a") == 12
    rig.load(pack_digits(tmp_path / "next", "next"))
    with refused("NOT_FOUND", "replaced"):
        rig(3, "a")
    rig(4, "b", start=True)
    rig.wire.call("UnloadModule", module="digits")
    eventually(lambda: rig.held() == (0, 0))


def test_a_bad_id_is_refused(rig):
    with refused("INVALID_ARGUMENT", "has no id"):
        rig(1, "", start=True)
    with refused("INVALID_ARGUMENT", "257 bytes; the limit is 256"):
        rig(1, "a" * 257, start=True)
    with refused("NOT_FOUND", '"a\\n\\x1b"'):
        rig(1, "a\n\x1b")
    assert rig(1, "a" * 256, start=True) == 1


def test_the_number_of_sequences_is_limited(rig):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: rig(1, str(n), start=True), range(4096)))
    with refused("RESOURCE_EXHAUSTED", "4096 sequences"):
        rig(1, "more", start=True)
    assert [rig(2, "0", end=True), rig(3, "more", start=True)] == [12, 3]
