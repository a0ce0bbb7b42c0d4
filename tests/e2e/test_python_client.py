"""What the Python package and the C++ core beneath it add to the protocol."""

import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shunter

from tests.support.daemon import Daemon
from tests.support.errors import fails

X = np.arange(4, dtype=np.float32)


@pytest.fixture
def client(shared_daemon):
    with shunter.connect(shared_daemon.address) as client:
        yield client


@pytest.fixture
def model(client, sample_module):
    return client.load(sample_module)


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)


def test_one_output_comes_bare_and_several_by_name(model):
    y = model(X)
    np.testing.assert_array_equal(y, 2 * X, strict=True)
    assert y.flags.writeable
    swap = model.using(entry="swap")
    assert swap(1, 2) == swap(1, self=2) == swap(self=2, a=1) == {"first": 2, "second": 1}
    assert model.signature.name == "forward"


def test_arrays_of_any_layout_are_accepted(model):
    class Foreign:
        def __array__(self, dtype=None, copy=None):
            return X

    for x in (X[::-2], X.astype(">f4"), np.broadcast_to(X[1], 3), Foreign()):
        np.testing.assert_array_equal(model(x), 2 * np.asarray(x))
    volume = np.arange(24, dtype=np.float32).reshape(2, 3, 4).T
    np.testing.assert_array_equal(model.using(entry="identity_F32")(volume), volume)


def test_mistakes_raise_pythons_own_errors(client, model):
    queue, x = client.queue("cpu:0"), client.upload("cpu:0", X)
    for error, text, attempt in (
        (TypeError, "2 were given", lambda: model(X, X)),
        (TypeError, "by position and by name", lambda: model(X, x=X)),
        (TypeError, "complex128", lambda: model(np.zeros(1, complex))),
        (TypeError, "must be Tensors", lambda: queue.call(model, [X], [x])),
        (TypeError, "in place of another", lambda: queue.barrier(wait=[(x.buffer, 1)])),
        (TypeError, "object", lambda: x.buffer.write([None])),
        (TypeError, "expected a str", lambda: client.queue(0)),
        (OverflowError, "-1 is not from 0", lambda: client.buffer("cpu:0", -1)),
        (OverflowError, "256 is not from 0 to 255", lambda: queue.fill(x.buffer, 256)),
        (ValueError, "nan", lambda: queue.barrier(timeout=float("nan"))),
        (ValueError, "negative", lambda: client.zeros("cpu:0", [-2, -2], np.uint8)),
        (ValueError, "float64", lambda: x.write(np.zeros(4))),
    ):
        with pytest.raises(error, match=text):
            attempt()
    queue.barrier(timeout=float("inf")).wait(float("inf"))


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(shunter.Error(5, "gone")))
    assert (error.code, str(error)) == (shunter.StatusCode.NOT_FOUND, "NOT_FOUND: gone")


def test_inputs_too_large_for_one_call_are_pointed_to_buffers(model):
    with fails("RESOURCE_EXHAUSTED", "2.0 GiB", "1.0 GiB", "buffers"):
        model(np.zeros(1 << 29, np.float32))


def test_a_name_that_cannot_be_sent_fails_only_its_submission(client, model):
    queue, x, timeline = client.queue("cpu:0"), client.upload("cpu:0", X), client.timeline()
    queue.call(model, {b"\xff": x}, [x], signal=[(timeline, 1)])
    with fails("INVALID_ARGUMENT", "xff"):
        timeline.wait(1)
    queue.barrier().wait()


def test_threads_share_a_client_and_a_queue(client, model):
    queue = client.queue("cpu:0")

    def work(seed):
        x, y = client.upload("cpu:0", X + seed), client.zeros("cpu:0", [4], np.float32)
        queue.call(model, [x], [y]).wait()
        np.testing.assert_array_equal(model(y.numpy()), 4 * (X + seed))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(200)))


def test_dropped_handles_and_refused_work_leave_nothing_behind(own_daemon):
    with shunter.connect(own_daemon.address) as client:
        queue = client.queue("cpu:0")
        for size in (8, 9):
            buffer = client.buffer("cpu:0", 8)
            client.queue("cpu:0").fill(buffer, 1, size=size, signal=[(client.timeline(), 1)])
        buffer.release()
        queue.barrier().wait()
        metrics = own_daemon.metrics()
    kinds = "buffer", "timeline", "queue"
    assert [metrics[f'shunter_handles{{kind="{kind}"}}'] for kind in kinds] == [0, 0, 1]


def test_closing_ends_waits_in_other_threads_and_all_later_calls(client, model):
    queue, timeline = client.queue("cpu:0"), client.timeline()
    blocked = queue.barrier(wait=[(timeline, 1)])
    with ThreadPoolExecutor(2) as threads:
        waits = [threads.submit(blocked.wait), threads.submit(timeline.wait, 1)]
        with fails("DEADLINE_EXCEEDED"):
            blocked.wait(0.05)
        client.close()
    later = [queue.barrier().wait, client.devices, client.timeline, lambda: model(X)]
    for attempt in [wait.result for wait in waits] + later:
        with fails("FAILED_PRECONDITION", "closed"):
            attempt()
    client.close()


def test_nothing_hangs_when_the_daemon_dies(own_daemon, sample_module):
    with shunter.connect(own_daemon.address) as client, ThreadPoolExecutor(2) as threads:
        model = client.load(sample_module, name="sample")
        queue, timeline, buffer = (
            client.queue("cpu:0"),
            client.timeline(),
            client.buffer("cpu:0", 1),
        )
        blocked = queue.barrier(wait=[(timeline, 1)])
        waits = [threads.submit(timeline.wait, 1), threads.submit(model.using(entry="stall"))]
        own_daemon.kill()
        later = [blocked.wait, queue.barrier().wait, buffer.read, lambda: buffer.write(b"1")]
        for attempt in [wait.result for wait in waits] + later:
            with fails("UNAVAILABLE"):
                attempt()
        with fails("UNAVAILABLE", "no daemon answers", own_daemon.address):
            client.devices()

        # Calls that need no session find the daemon again.
        own_daemon.restart()
        np.testing.assert_array_equal(model(X), 2 * X)


def test_connecting_to_a_frozen_daemon_times_out(own_daemon):
    os.kill(own_daemon.pid, signal.SIGSTOP)
    try:
        with fails("UNAVAILABLE", "no daemon answers"):
            shunter.connect(own_daemon.address, timeout=0.1)
    finally:
        os.kill(own_daemon.pid, signal.SIGCONT)


INTERRUPTED = """
import signal, sys, shunter
client = shunter.connect(sys.argv[1])
stall, timeline = client.load(sys.argv[2]).using(entry="stall"), client.timeline()
blocked = client.queue("cpu:0").barrier(wait=[(timeline, 1)])
signal.signal(signal.SIGALRM, signal.default_int_handler)
for wait in (blocked.wait, lambda: timeline.wait(1), stall):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        wait()
    except KeyboardInterrupt:
        print("interrupted")
timeline.signal(1)
print(timeline.value)
"""


def test_ctrl_c_interrupts_each_kind_of_wait(own_daemon, sample_module):
    result = run_python(INTERRUPTED, own_daemon.address, sample_module)
    assert result.stdout.split() == ["interrupted"] * 3 + ["1"]
    own_daemon.kill()  # Its kernel will never end.


CARELESS = """
import sys, threading
sys.modules["ml_dtypes"] = None
import numpy, shunter
client = shunter.connect(sys.argv[1])
x = numpy.arange(8, dtype="u2").reshape(2, 2, 2).view(shunter.bfloat16)
assert (client.load(sys.argv[2]).using(entry="identity_BF16")(x) == x).all()
timeline = client.timeline()
blocked = client.queue("cpu:0").barrier(wait=[(timeline, 1)])
threading.Thread(target=blocked.wait, daemon=True).start()
print([name for name in ("torch", "shunter.compile") if name in sys.modules])
"""


def test_a_bare_program_needs_no_extras_and_may_exit_without_closing(shared_daemon, sample_module):
    result = run_python(CARELESS, shared_daemon.address, sample_module)
    assert (result.stdout, result.stderr) == ("[]\n", "")


@pytest.fixture(params=["local", "grpc"])
def either(request, shared_daemon, monkeypatch):
    monkeypatch.setenv("SHUNTER_TRANSPORT", request.param)
    with shunter.connect(shared_daemon.address) as client:
        assert client.local == (request.param == "local")
        yield client


def test_state_is_hidden_and_starts_afresh_without_a_sequence(either, host_module):
    swap = either.load(host_module).using(entry="swap")
    assert [(each.name, each.state) for each in swap.signature.outputs] == [
        ("kept", True),
        ("y", False),
    ]
    assert [swap(X).tolist() for _ in range(2)] == [[0] * 4] * 2


def test_each_sequence_keeps_its_own_state_across_entry_points(either, host_module):
    swap = either.load(host_module).using(entry="swap")
    with swap.sequence() as first, swap.sequence() as second:
        assert not first(X).any() and not second(2 * X).any()
        with fails("INVALID_ARGUMENT", '"x"'):
            first(X[:3])
        np.testing.assert_array_equal(first.using(entry="identity")(X[:2]), X[:2])
        np.testing.assert_array_equal(first(3 * X), X)
        peek = second.using(entry="peek")
        np.testing.assert_array_equal(peek(), 2 * X)
    with fails("FAILED_PRECONDITION", "sequence has ended"):
        peek()


def test_a_sequences_calls_run_one_at_a_time(either, host_module):
    with either.load(host_module).using(entry="swap").sequence() as swap:
        with ThreadPoolExecutor(4) as threads:
            held = list(threads.map(lambda n: swap(np.full(4, n, "f"))[0], range(1, 41)))
        assert sorted([*held, swap(X)[0]]) == list(range(41))


def test_a_queue_binds_state_as_any_output(either, host_module):
    swap = either.load(host_module).using(entry="swap")
    x, kept, y = (either.upload("cpu:0", n * X) for n in (1, 2, 3))
    either.queue("cpu:0").call(swap, [x], [kept, y]).wait()
    assert [kept.numpy().tolist(), y.numpy().tolist()] == [X.tolist(), (2 * X).tolist()]


def test_an_output_is_cut_to_its_length(either, host_module):
    first, rows = either.load(host_module).using(entry="first"), X.reshape(2, 2)
    assert [each.length for each in first.signature.outputs] == ["count", None, None]
    for model in (first, first.sequence()):
        for count in range(3):
            outputs = model(rows, np.int32(count))
            assert list(outputs) == ["y", "count"]
            np.testing.assert_array_equal(outputs["y"], rows[:count], strict=True)
        for count in (3, -1):
            with fails("OUT_OF_RANGE", '"count"', str(count), '"y"'):
                model(rows, np.int32(count))


def test_a_pooled_buffers_transfers_wait_for_its_allocation(either):
    queue, gate = either.queue("cpu:0"), either.timeline()
    buffer = queue.allocate(4, wait=[(gate, 1)])
    with ThreadPoolExecutor(1) as threads:
        written = threads.submit(buffer.write, b"abcd")
        gate.signal(1)
        written.result()
    assert buffer.read().tobytes() == b"abcd"
    queue.free(buffer).wait()
    with fails("FAILED_PRECONDITION"):
        buffer.read()
    assert queue.allocate(buffer).read().tobytes() == bytes(4)


def test_a_failed_allocation_fails_later_work_with_its_cause(tmp_path):
    with (
        Daemon(tmp_path, ["--devices", "cpu", "--memory-budget", str(64 << 20)]) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        queue = client.queue("cpu:0")
        first, second = queue.allocate(40 << 20), queue.allocate(40 << 20)
        for use in (queue.fill(second, 1).wait, second.read, lambda: second.write(b"a")):
            with pytest.raises(shunter.Error, match="budget"):
                use()
        queue.free(first)
        assert not queue.allocate(second).read(size=4).any()


def test_a_pooled_buffer_is_not_shared(client):
    buffer = client.queue("cpu:0").allocate(4)
    for share in (buffer.export, lambda: np.from_dlpack(buffer.view("u1", [4]))):
        with fails("FAILED_PRECONDITION", "pooled"):
            share()


def test_a_queue_can_look_for_nans(either, host_module):
    identity = either.load(host_module).using(entry="identity")
    tensors = [either.upload("cpu:0", X * np.nan)], [either.upload("cpu:0", X)]
    either.queue("cpu:0", debug="synchronous").call(identity, *tensors).wait()
    with pytest.raises(shunter.Error, match="NaN"):
        either.queue("cpu:0", debug="nans").call(identity, *tensors).wait()
    with pytest.raises(ValueError, match="synchronous"):
        either.queue("cpu:0", debug="nan")


def test_a_wait_that_times_out_says_why_but_a_poll_does_not(either):
    queue, gate, done = either.queue("cpu:0"), either.timeline(), either.timeline()
    first = queue.barrier(wait=[(gate, 777)], signal=[(done, 1)])
    behind = queue.barrier()
    for wait in (first.wait, behind.wait, lambda seconds: done.wait(1, seconds)):
        with fails("DEADLINE_EXCEEDED", "\n", "777"):
            wait(0.05)
        with pytest.raises(shunter.Error) as raised:
            wait(0)
        assert "\n" not in raised.value.message
