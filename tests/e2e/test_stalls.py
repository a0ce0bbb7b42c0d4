"""Cycles of waits, and ExplainWait. tests/unit/control has the graph's own tests."""

import contextlib
import threading

import pytest
import shunter

from tests.serving.stateful import pack_pause
from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails
from tests.support.wire import Wire, refused

PATIENCE = 30


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon"), ["--devices", "cpu,cpu"]) as daemon:
        yield daemon


@pytest.fixture(params=["local", "grpc"])
def client(request, daemon, monkeypatch):
    if request.param == "grpc":
        monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with shunter.connect(daemon.address) as client:
        yield client


def assert_cycle(submission, *mentions):
    with fails("FAILED_PRECONDITION", "a cycle of waits", *mentions):
        submission.wait(PATIENCE)


def outlast_a_check(client):
    """Returns once the daemon has found and failed a cycle that is later than all other work."""
    own = client.timeline()
    assert_cycle(client.queue("cpu:0").barrier(wait=[(own, 1)], signal=[(own, 1)]))


def test_a_wait_for_its_own_signal_fails_and_the_queue_goes_on(client):
    queue, timeline = client.queue("cpu:0"), client.timeline()
    # After this the worker knows the names, and a local client's work does not pass the front.
    queue.barrier(signal=[(timeline, 1)]).wait()
    stuck = queue.barrier(wait=[(timeline, 2)], signal=[(timeline, 2)])
    behind = queue.barrier()
    assert_cycle(stuck, "at 2, which is to be signalled by", "cpu:0")
    behind.wait(PATIENCE)
    with fails("FAILED_PRECONDITION", "cycle"):
        timeline.wait(2)


def test_a_cycle_through_queue_order_spares_the_work_between(client):
    queue, timeline, buffer = client.queue("cpu:0"), client.timeline(), client.buffer("cpu:0", 1)
    first = queue.barrier(wait=[(timeline, 1)])
    between = queue.fill(buffer, 7)
    last = queue.fill(buffer, 8, signal=[(timeline, 1)])
    assert_cycle(first, "queued behind", "fill on queue")
    assert_cycle(last)
    between.wait(PATIENCE)
    assert bytes(buffer.read()) == b"\7"


def test_a_cycle_across_devices_fails_its_members_and_their_dependants(daemon, client):
    one, two, gate = client.timeline(), client.timeline(), client.timeline()
    bystander = client.queue("cpu:1").barrier(wait=[(gate, 1)])
    for submission in [
        client.queue("cpu:0").barrier(wait=[(one, 1)], signal=[(two, 1)]),
        client.queue("cpu:1").barrier(wait=[(two, 1)], signal=[(one, 1)]),
        client.queue("cpu:0").barrier(wait=[(two, 1)]),
    ]:
        assert_cycle(submission, "of cpu:0", "of cpu:1")
    gate.signal(1)
    bystander.wait(PATIENCE)
    assert "failing a cycle of waits" in daemon.log


def test_a_cycle_through_a_copy_between_devices_fails(client):
    queue, timeline = client.queue("cpu:0"), client.timeline()
    here, there = client.buffer("cpu:0", 8), client.buffer("cpu:1", 8)
    assert_cycle(queue.copy(here, there, wait=[(timeline, 1)], signal=[(timeline, 1)]))
    queue.copy(here, there).wait(PATIENCE)


def test_a_cycle_between_sessions_names_no_work(daemon, client):
    with shunter.connect(daemon.address) as other:
        ours, theirs = client.timeline(), other.timeline()
        waits = client.accept_timeline(theirs.grant()), other.accept_timeline(ours.grant())
        for submission in [
            client.queue("cpu:0").barrier(wait=[(waits[0], 1)], signal=[(ours, 1)]),
            other.queue("cpu:1").barrier(wait=[(waits[1], 1)], signal=[(theirs, 1)]),
        ]:
            with pytest.raises(shunter.Error, match="a cycle of waits between sessions") as raised:
                submission.wait(PATIENCE)
            assert "timeline" in raised.value.message and "cpu:" not in raised.value.message


def test_work_that_can_still_finish_is_left_alone(client):
    lower, rescued, gate = client.timeline(), client.timeline(), client.timeline()
    work = [
        client.queue("cpu:0").barrier(wait=[(lower, 1)], signal=[(lower, 2)]),
        client.queue("cpu:1").barrier(wait=[(gate, 1)], signal=[(rescued, 2)]),
        client.queue("cpu:0").barrier(wait=[(rescued, 1)], signal=[(rescued, 1)]),
    ]
    outlast_a_check(client)
    lower.signal(1), gate.signal(1)
    for submission in work:
        submission.wait(PATIENCE)


def test_a_chain_ends_in_the_callback_that_holds_it_up(daemon, tmp_path):
    entered, leave = threading.Event(), threading.Event()

    def pause(y):
        entered.set()
        leave.wait(PATIENCE)

    with shunter.connect(daemon.address) as client:
        model, done = client.load(pack_pause(tmp_path)), client.timeline()
        queue, y = client.queue("cpu:0"), client.zeros("cpu:0", [1], "uint8")
        queue.call(model, [], [y], attach={"pause": pause})
        queue.barrier(signal=[(done, 1)])
        assert entered.wait(PATIENCE)
        # Its completion shows that the worker has read the barrier before it.
        client.queue("cpu:0").barrier().wait()
        with fails("DEADLINE_EXCEEDED", "behind pause/forward", 'waits for callback "pause"'):
            done.wait(1, timeout=0.01)
        leave.set()
        done.wait(1, PATIENCE)


class Asker(contextlib.ExitStack):
    """A session on the wire, which knows its handles' numbers."""

    def __init__(self, daemon):
        super().__init__()
        self.wire = Wire(daemon.address)
        self.callback(self.wire.channel.close)
        self.session = self.enter_context(self.wire.session())

    def call(self, method, **fields):
        return self.wire.call(method, session=self.session, **fields)

    def submit(self, device, wait, signal):
        """Gives the new queue that it is on."""
        queue = self.call("CreateQueue", device=device).value
        points = {"waits": [{"timeline": wait, "value": 1}]}
        points["signals"] = [{"timeline": signal, "value": 1}]
        steps = [{"submit": {"id": 1, "queue": queue, **points}}, {"submit": {"id": 2}}]
        responses = self.wire.stream("Submit", [{"session": self.session, "steps": steps}])
        self.callback(responses.cancel)
        # The second is refused once the first has gone to its worker.
        assert next(responses).completions[0].id == 2
        return queue

    def explain(self, timeline, value=1):
        return self.call("ExplainWait", timeline=timeline, value=value).explanation.splitlines()


def test_a_wait_is_explained_across_devices(daemon):
    with Asker(daemon) as asker:
        a, b, c = (asker.call("CreateTimeline").value for _ in range(3))
        first, second = asker.submit("cpu:0", b, a), asker.submit("cpu:1", c, b)
        asker.call("Release", handle=second)
        lines = asker.explain(a)
        assert len(lines) == 3
        assert f"timeline {a} at 1" in lines[0] and f"queue {first} of cpu:0" in lines[0]
        assert f"timeline {b} at 1" in lines[1] and f"queue {second} of cpu:1" in lines[1]
        assert f"timeline {c} at 1, which nothing has been submitted to signal" in lines[2]
        asker.call("SignalTimeline", timeline=c, value=1)
        eventually(lambda: asker.explain(a) == [])
        asker.call("SignalTimeline", timeline=a, failure="no more")
        assert asker.explain(a, 2) == []


def test_an_explanation_shows_only_what_has_been_granted(daemon):
    with Asker(daemon) as owner, Asker(daemon) as asker:
        shared, private = (owner.call("CreateTimeline").value for _ in range(2))
        owner.submit("cpu:1", private, shared)
        token = owner.call("Grant", handle=shared).token
        mine = asker.call("Accept", token=token, kind="TIMELINE").handle
        assert asker.explain(mine) == [
            f"the wait is for timeline {mine} at 1, which is to be signalled by other work"
        ]
        with refused("PERMISSION_DENIED"):
            asker.explain(private)
