"""Programs call plug-ins in the worker and functions in the client, on every device."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import shunter

from tests.conformance.calls import PATIENCE
from tests.support.daemon import eventually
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
def anywhere(client, host_module):
    return client.load(host_module).using(timeout=PATIENCE)


@pytest.fixture
def model(anywhere, device):
    return anywhere.using(device=device)


@pytest.fixture
def held():
    """A callback that adds once it is let go."""

    class Held:
        entered, let_go = threading.Event(), threading.Event()

        def __call__(self, x, y):
            self.entered.set()
            self.let_go.wait()
            y += x

    yield Held()
    Held.let_go.set()


@pytest.fixture
def script(whole_daemon, host_module):
    """Starts a client process, which has `client`, `model`, `device` and `x`."""
    start = """import os, sys, threading, numpy, shunter
client, device, x = shunter.connect(sys.argv[1]), sys.argv[3], numpy.ones(4, "f")
model = client.load(sys.argv[2], device=device)
"""

    def run(code, device="cpu:0", *more):
        command = [sys.executable, "-c", start + code, whole_daemon.address, host_module, device]
        return subprocess.run([*command, *more], capture_output=True, text=True, timeout=PATIENCE)

    return run


def add(x, y):
    y += x


def submit(client, device, model, attach, **options):
    y = client.zeros(device, X.shape, X.dtype)
    queue = client.queue(device)
    return queue.call(model, [client.upload(device, X)], [y], attach=attach, **options), y


def test_a_callback_reads_and_changes_tensors_of_any_size(client, model, device):
    attached = model.using(attach={"f": client.callback(device, add)})
    for count in (4, 0, 1 << 20, 3):
        x = np.arange(count, dtype=np.float32)
        np.testing.assert_array_equal(attached(x), 2 * x, strict=True)


def test_a_callback_runs_on_a_queue(client, model, device):
    for attachment in (client.callback(device, add), add):
        submission, y = submit(client, device, model, {"f": attachment})
        submission.wait(PATIENCE)
        np.testing.assert_array_equal(y.numpy(), 2 * X)


def test_a_callback_sees_nothing_that_an_earlier_call_left_in_scratch(model):
    model(X + 1, attach={"f": add})
    seen = []
    y = model.using(entry="fresh")(X, attach={"f": lambda t: seen.append(t.tolist())})
    assert seen == [y.tolist()] == [[0] * 4]


def test_a_callback_may_have_no_tensors(model):
    calls = []
    model.using(entry="bare")(X, attach={"f": lambda: calls.append(1)})
    assert calls == [1]


def test_a_callback_steers_a_loop_from_one_thread(model):
    own = threading.local()

    def step(y, going):
        own.calls = getattr(own, "calls", 0) + 1
        y += 1
        going[...] = own.calls < 50

    np.testing.assert_array_equal(model.using(entry="loop")(X, attach={"f": step}), X + 50)


def test_the_daemon_or_the_handle_chooses_the_device(client, anywhere, device):
    for attachment in (add, client.callback(device, add)):
        np.testing.assert_array_equal(anywhere(X, attach={"f": attachment}), 2 * X)
    np.testing.assert_array_equal(asyncio.run(anywhere.call_async(X, attach={"f": add})), 2 * X)


def test_an_input_may_be_named_attach(anywhere):
    named = anywhere.using(entry="named", attach={"f": lambda y: np.negative(y, out=y)})
    np.testing.assert_array_equal(named(attach=X), -X)


def test_a_callback_changes_a_sequences_state(model):
    with model.using(entry="update", attach={"f": add}).sequence() as sequence:
        for calls in range(3):
            np.testing.assert_array_equal(sequence(X), calls * X)


def test_read_tensors_cannot_be_written(model):
    with fails("ABORTED", "read-only"):
        model(X, attach={"f": lambda x, y: add(y, x)})


def test_a_kept_array_outlives_its_callback(anywhere):
    kept = []

    def keep(x, y):
        kept.extend([x, y])

    gone = weakref.ref(keep)
    anywhere(X, attach={"f": keep})
    del keep
    eventually(lambda: gone() is None)
    gc.collect()
    assert kept[0].tolist() == X.tolist()
    kept[1][:] = 7
    assert kept[1].sum() == 28


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (KeyError("absent"), "KeyError: 'absent'"),
        (SystemExit(3), "SystemExit: 3"),
        (ValueError("\udcff" + "long" * 100_000 + "end"), "longend"),
    ],
    ids=["plain", "exit", "huge"],
)
def test_an_exception_fails_only_its_call(client, model, device, error, text):
    errors = [error]

    def once(x, y):
        if errors:
            raise errors.pop()
        y += x

    attach = {"f": client.callback(device, once)}
    timeline = client.timeline()
    submission, _ = submit(client, device, model, attach, signal=[(timeline, 1)])
    with fails("ABORTED", '"f"', text):
        submission.wait(PATIENCE)
    with fails("ABORTED", text):
        timeline.wait(1, PATIENCE)
    np.testing.assert_array_equal(model(X, attach=attach), 2 * X)


def test_a_callback_that_hangs_fails_its_call_and_is_broken(client, model, device, held):
    attach = {"f": client.callback(device, held)}
    with fails("DEADLINE_EXCEEDED", '"f"', "100"):
        model.using(entry="hurried")(X, attach=attach)
    held.let_go.set()
    with pytest.raises(shunter.Error, match='"f"'):
        model(X, attach=attach)
    np.testing.assert_array_equal(model(X, attach={"f": add}), 2 * X)


def test_other_work_goes_on_while_a_callback_is_held(
    whole_daemon, host_module, client, model, device, held
):
    done = client.timeline()
    submission, y = submit(client, device, model, {"f": held}, signal=[(done, 1)])
    assert held.entered.wait(PATIENCE)

    other, z = submit(client, device, model, {"f": add})
    other.wait(PATIENCE)
    np.testing.assert_array_equal(z.numpy(), 2 * X)
    with shunter.connect(whole_daemon.address) as second:
        theirs = second.load(host_module, device=device).using(entry="add", timeout=PATIENCE)
        np.testing.assert_array_equal(theirs(X), 2 * X)
    with fails("DEADLINE_EXCEEDED", 'callback "f"'):
        submission.wait(0.01)

    held.let_go.set()
    submission.wait(PATIENCE)
    np.testing.assert_array_equal(y.numpy(), 2 * X)


def test_calls_that_share_a_callback_take_turns(client, model, device, held):
    attach = {"f": client.callback(device, held)}
    calls = [submit(client, device, model, attach) for _ in range(3)]
    assert held.entered.wait(PATIENCE)
    held.let_go.set()
    for submission, y in calls:
        submission.wait(PATIENCE)
        np.testing.assert_array_equal(y.numpy(), 2 * X)


def test_a_callback_can_use_the_client(model):
    def nested(x, y):
        y[:] = model(x, attach={"f": add})

    np.testing.assert_array_equal(model(X, attach={"f": nested}), 2 * X)


def test_a_callback_can_release_itself(client, model, device):
    def last(x, y):
        callback.release()
        y += x

    callback = client.callback(device, last)
    np.testing.assert_array_equal(model(X, attach={"f": callback}), 2 * X)
    with fails("NOT_FOUND"):
        model(X, attach={"f": callback})


def test_releasing_a_held_callback_lets_its_call_finish(client, model, device, held):
    callback = client.callback(device, held)
    submission, y = submit(client, device, model, {"f": callback})
    assert held.entered.wait(PATIENCE)
    callback.release()
    held.let_go.set()
    submission.wait(PATIENCE)
    np.testing.assert_array_equal(y.numpy(), 2 * X)


def test_closing_does_not_wait_for_a_held_callback(client, model, device, held):
    submission, _ = submit(client, device, model, {"f": held})
    assert held.entered.wait(PATIENCE)
    client.close()
    with fails("FAILED_PRECONDITION", "closed"):
        submission.wait(PATIENCE)


@pytest.mark.parametrize("end", ["release", "drop", "close"])
def test_a_callbacks_function_is_let_go(client, model, device, end):
    def function(x, y):
        y += x

    gone, callback = weakref.ref(function), client.callback(device, function)
    del function
    np.testing.assert_array_equal(model(X, attach={"f": callback}), 2 * X)
    if end == "drop":
        del callback
    else:
        (callback.release if end == "release" else client.close)()
    eventually(lambda: gone() is None)


def test_with_releases_a_callback_that_refers_to_itself(client, model, device):
    class Chat:
        def on_token(self, x, y):
            y += x

    chat = Chat()
    gone = weakref.ref(chat)
    with client.callback(device, chat.on_token) as chat.callback:
        np.testing.assert_array_equal(model(X, attach={"f": chat.callback}), 2 * X)
    with client.callback(device, add) as released:
        released.release()
    del chat
    eventually(lambda: gc.collect() >= 0 and gone() is None)


def test_a_pipeline_shares_one_handle_until_its_last_call_ends(client, model, device):
    class Stage:
        queue, threads = None, set()

        def run(self, x, y):
            self.threads.add(threading.get_ident())

    stage, go = Stage(), client.timeline()
    stage.queue = client.queue(device)
    tensors = [client.upload(device, X)], [client.upload(device, X)]
    stage.queue.barrier(wait=[(go, 1)])
    calls = [stage.queue.call(model, *tensors, attach={"f": stage.run}) for _ in range(50)]
    go.signal(1)
    for call in calls:
        call.wait(PATIENCE)
    assert len(stage.threads) == 1
    gone = weakref.ref(stage)
    del stage
    eventually(lambda: gone() is None)


def test_a_callback_whose_body_would_never_run_fails(anywhere):
    def generator(x, y):
        yield

    async def coroutine(x, y):
        pass

    async def both(x, y):
        yield

    for function in (generator, lambda x, y: coroutine(x, y), both):
        with fails("ABORTED", "which nothing will run"):
            anywhere(X, attach={"f": function})


def test_a_client_that_dies_in_its_callback_fails_its_signals(client, model, device, script):
    timeline = client.timeline()
    code = """
signal = [(client.accept_timeline(sys.argv[4]), 1)]
tensors = [client.upload(device, x)], [client.upload(device, x)]
die = lambda x, y: os.kill(os.getpid(), 9)
client.queue(device).call(model, *tensors, attach={"f": die}, signal=signal).wait()
"""
    workers = [each.worker_pid for each in client.devices()]
    assert script(code, device, timeline.grant(may_signal=True)).returncode == -9
    with pytest.raises(shunter.Error) as raised:
        timeline.wait(1, PATIENCE)
    assert raised.value.code != shunter.StatusCode.DEADLINE_EXCEEDED
    np.testing.assert_array_equal(model(X, attach={"f": add}), 2 * X)
    assert [each.worker_pid for each in client.devices()] == workers


@pytest.mark.parametrize("then", ["pass", "threading.Event().wait()", "while True: pass"])
def test_the_interpreter_exits_cleanly_beside_a_callback(script, then):
    code = f"""
entered = threading.Event()
def step(y, going):
    entered.set()
    {then}
tensors = [client.upload(device, x)], [client.upload(device, x)]
client.queue(device).call(model.using(entry="loop"), *tensors, attach={{"f": step}})
entered.wait()
"""
    result = script(code)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_fork_leaves_the_parents_callback_working(script):
    code = """
callback = client.callback(device, lambda x, y: numpy.add(x, y, out=y))
if os.fork() == 0:
    try:
        client.callback(device, print)
    except shunter.Error as error:
        print(error.code.name)
    sys.exit()
print(os.wait()[1], model(x, attach={"f": callback}).sum())
"""
    assert script(code).stdout == "FAILED_PRECONDITION\n0 8.0\n"


def test_attachments_must_be_those_that_the_program_names(client, model, device):
    with fails("INVALID_ARGUMENT", '"f"'):
        model(X)
    with fails("INVALID_ARGUMENT", '"extra"'):
        model(X, attach={"f": add, "extra": add})
    with open(os.memfd_create("file"), "rb") as file, fails("INVALID_ARGUMENT", '"f"', "callback"):
        model(X, attach={"f": file})
    with fails("INVALID_ARGUMENT", '"f"'):
        submit(client, device, model, {})[0].wait(PATIENCE)


def test_an_attachment_serves_only_its_own_device(client, model, device):
    others = [each.name for each in client.devices() if each.name != device]
    if not others:
        pytest.skip("the daemon has one device")
    with fails("INVALID_ARGUMENT", others[0]):
        model(X, attach={"f": client.callback(others[0], add)})


def test_what_cannot_be_called_is_refused_at_once(client, anywhere):
    async def later(x, y):
        pass

    with pytest.raises(TypeError, match="'f' is a str"):
        anywhere(X, attach={"f": "name"})
    with pytest.raises(TypeError, match="async"):
        anywhere(X, attach={"f": later})
    with pytest.raises(TypeError, match="function"):
        client.callback("cpu:0", 3)
    with fails("NOT_FOUND", "cpu:99"):
        client.callback("cpu:99", add)


def test_a_remote_client_has_plugins_but_no_callbacks(whole_daemon, host_module, monkeypatch):
    monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with shunter.connect(whole_daemon.address) as client:
        model = client.load(host_module)
        np.testing.assert_array_equal(model.using(entry="add")(X), 2 * X)
        with fails("FAILED_PRECONDITION", "local connection"):
            model(X, attach={"f": add})


def test_a_plugin_reads_and_changes_tensors(model):
    for count in (4, 0, 1 << 20):
        x = np.arange(count, dtype=np.float32)
        np.testing.assert_array_equal(model.using(entry="add")(x), 2 * x, strict=True)


def test_a_plugins_code_fails_its_call(model):
    with fails("ABORTED", '"refuse"', "42"):
        model.using(entry="refuse")(X)


def test_a_plugin_that_hangs_fails_only_its_call(model):
    with fails("DEADLINE_EXCEEDED", '"hang"', "100"):
        model.using(entry="hang")(X)
    np.testing.assert_array_equal(model.using(entry="add")(X), 2 * X)


def test_no_number_of_hung_plugins_stops_another(own_daemon, host_module):
    with shunter.connect(own_daemon.address) as client:
        model = client.load(host_module, device="cpu:0")
        # Eight run at once, and then the plug-in is refused.
        calls = [submit(client, "cpu:0", model.using(entry="hang"), {})[0] for _ in range(40)]
        for call in calls:
            with pytest.raises(shunter.Error, match='"hang"'):
                call.wait(PATIENCE)
        with fails("RESOURCE_EXHAUSTED", "have hung"):
            model.using(entry="hang")(X)
        np.testing.assert_array_equal(model.using(entry="add")(X), 2 * X)


@pytest.mark.parametrize("kind", ["torch", "daemon"])
def test_arrays_on_a_gpu_have_callbacks_state_and_lengths(client, anywhere, kind):
    if "cuda:0" not in [each.name for each in client.devices()]:
        pytest.skip("it needs an NVIDIA GPU")

    def up(array):
        if kind == "daemon":
            return client.upload("cuda:0", array)
        return pytest.importorskip("torch").tensor(array, device="cuda")

    def down(array):
        return (array.numpy() if kind == "daemon" else array).tolist()

    assert down(anywhere(up(X), attach={"f": add})) == (2 * X).tolist()
    with fails("ABORTED", "ZeroDivisionError"):
        anywhere(up(X), attach={"f": lambda x, y: 1 / 0})

    swap = anywhere.using(entry="swap")
    assert [down(swap(up(X))) for _ in range(2)] == [[0] * 4] * 2
    with swap.sequence() as sequence:
        results = [sequence(up(X + step)) for step in range(3)]
        assert sequence.using(entry="peek")().tolist() == (X + 2).tolist()
    assert [down(each) for each in results] == [[0] * 4, X.tolist(), (X + 1).tolist()]

    first, rows = anywhere.using(entry="first"), up(X.reshape(2, 2))
    assert down(first(rows, up(np.int32(1)))["y"]) == [[0, 1]]
    assert down(asyncio.run(first.call_async(rows, up(np.int32(0))))["y"]) == []
    with fails("OUT_OF_RANGE", '"count" is 3'):
        first(rows, up(np.int32(3)))
