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
