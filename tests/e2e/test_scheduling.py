"""Priorities, tenants' shares and deadlines, on a CPU. tests/unit/scheduler has the finer points.

The kernels sleep, and note when they ran on the clock that this process reads too. So the tests
compare the order of events, and no assertion needs the machine to be quick.
"""

import contextlib
import os
import time

import numpy as np
import pytest
import shunter

from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails
from tests.support.modules import pack

PATIENCE = 30
DEVICE = "cpu:0"
# One core has two ordinary lanes, and two for urgent work.
ONE_CORE = ["--devices", f"cpu@{min(os.sched_getaffinity(0))}"]
LANES = 2
# After this many seconds, work that has been kept waiting goes next.
STARVED = 0.05
# A piece of work is held at its yield points for at least this long, if there is cause.
GRACE = 0.25
FOREVER = 20

_KERNEL = """
#include <shunter/abi.h>
#include <time.h>

static double Now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

/* The length is read again and again, so that a test can cut it short. */
SHUNTER_KERNEL(nap) {
  const volatile double* seconds = call->arguments[0].buffer.data;
  double* times = (double*)call->arguments[1].buffer.data + 2 * call->workgroup[0];
  const struct timespec tick = {0, 200000};
  times[0] = Now();
  while (Now() < times[0] + *seconds) nanosleep(&tick, 0);
  times[1] = Now();
  return 0;
}"""
_MANIFEST = """
name: "NAME"
kernels { name: "nap" code { data { file: "nap.c" } } }
entry_points {
  name: "forward"
  dimensions { name: "naps" min: 1 max: 1000 }
  inputs { name: "seconds" type: F64 shape: "naps" }
  outputs { name: "times" type: F64 shape: ["naps", "2"] }
  programs {
    targets: "cpu"
    commands { dispatch {
      kernel: "nap" grid: "naps"
      arguments { read { buffer: "seconds" } } arguments { write { buffer: "times" } }
    } }
  }
}"""


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    return {
        name: pack(
            tmp_path_factory.mktemp(name), _MANIFEST.replace("NAME", name), {"nap.c": _KERNEL}
        )
        for name in ("alice", "bob")
    }


class Nap:
    """A call of `naps` workgroups in a row, ready to be submitted."""

    def __init__(self, user, seconds, naps=1):
        self._model = user.model
        self._seconds = user.client.upload(DEVICE, np.full(naps, seconds, np.float64))
        self._times = user.client.zeros(DEVICE, [naps, 2], np.float64)

    def submit(self, queue, **order):
        self.submission = queue.call(self._model, [self._seconds], [self._times], **order)
        return self

    def started(self):
        return self._times.numpy()[0, 0] > 0

    def cut_short(self):
        self._seconds.write(np.zeros(self._seconds.shape))

    def times(self):
        """Waits, and gives each workgroup's start and end."""
        self.submission.wait(PATIENCE)
        return self._times.numpy()

    @property
    def start(self):
        return self.times().min()

    @property
    def end(self):
        return self.times().max()


class User:
    """A tenant's client, with a module of its own that is ready for calls of one nap."""

    def __init__(self, client, path):
        self.client, self.model = client, client.load(path, device=DEVICE)
        self.model(np.zeros(1))

    def queue(self, priority=0, **options):
        return self.client.queue(DEVICE, priority, **options)

    def share(self, timeline):
        return self.client.accept_timeline(timeline.grant())

    def settle(self):
        """Returns once the worker has all that was submitted before."""
        self.queue().barrier().wait(PATIENCE)


@pytest.fixture(params=["ring", "grpc"])
def start(request, tmp_path, modules, monkeypatch):
    """Starts a daemon, and gives its two users."""
    if request.param == "grpc":
        monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with contextlib.ExitStack() as stack:

        def start(*flags):
            tenants = {"alice": {"weight": 3}, "bob": {}}
            daemon = stack.enter_context(Daemon(tmp_path, [*ONE_CORE, *flags], tenants=tenants))
            clients = (
                shunter.connect(daemon.address, token=daemon.token(name)) for name in tenants
            )
            return map(User, map(stack.enter_context, clients), modules.values())

        yield start


def release(gate, *users):
    """Lets all that waits for `gate` become ready at once. Gives a time just before."""
    for user in users:
        user.settle()
    before = time.monotonic()
    gate.signal(1)
    return before


def fill_the_lanes(user):
    naps = [Nap(user, FOREVER).submit(user.queue()) for _ in range(LANES)]
    eventually(lambda: all(nap.started() for nap in naps))
    return naps


def test_the_highest_priority_goes_first_whatever_its_client_and_module(start):
    alice, bob = start()
    gate = alice.client.timeline()
    gates = {alice: gate, bob: bob.share(gate)}
    low, middle, high = (
        Nap(user, 0.003).submit(user.queue(priority), wait=[(gates[user], 1)])
        for user, priority in ((alice, -1), (bob, 0), (alice, 1))
    )
    starved = release(gate, alice, bob) + STARVED
    assert middle.start > min(high.end, starved)
    assert low.start > min(middle.end, starved)


def test_urgent_work_runs_although_lower_work_has_every_lane(start):
    alice, bob = start()
    lower = fill_the_lanes(bob)
    urgent = Nap(alice, 0).submit(alice.queue(1)).end
    (invoked,) = alice.model.using(priority=1, timeout=PATIENCE)(np.zeros(1))
    for nap in lower:
        nap.cut_short()
    assert max(urgent, invoked[1]) < min(nap.end for nap in lower)


def test_with_no_priorities_it_waits_for_a_lane(start):
    alice, bob = start("--no-priorities")
    lower = fill_the_lanes(bob)
    urgent = Nap(alice, 0).submit(alice.queue(1))
    alice.settle()
    for nap in lower:
        nap.cut_short()
    assert urgent.start > min(nap.end for nap in lower)


def test_a_long_program_stops_for_urgent_work_and_then_finishes(start):
    alice, bob = start()
    urgent = Nap(alice, 0.1)
    queue = alice.queue(1)
    Nap(alice, 0).submit(queue).times()
    long = Nap(bob, 0.01, naps=1000).submit(bob.queue())
    eventually(long.started)
    before = time.monotonic()
    until = min(urgent.submit(queue).end, before + GRACE)
    long.cut_short()
    starts, ends = long.times().T
    # One may have been about to start.
    assert np.count_nonzero((starts > urgent.start) & (starts < until)) <= 1
    assert starts.max() > until and (ends >= starts).all() and starts.min() > 0


@pytest.mark.parametrize("awaited", [False, True])
def test_a_producer_inherits_the_priority_of_another_client_that_waits_for_it(start, awaited):
    alice, bob = start()
    gate, made = bob.client.timeline(), bob.client.timeline()
    bystander = Nap(bob, 0.003).submit(bob.queue(), wait=[(gate, 1)])
    queue = bob.queue(-1)
    ahead = Nap(bob, 0.003).submit(queue, wait=[(gate, 1)])
    producer = Nap(bob, 0.003).submit(queue, signal=[(made, 1)])
    if awaited:
        consumer = Nap(alice, 0.003).submit(alice.queue(1), wait=[(alice.share(made), 1)])
    starved = release(gate, alice, bob) + STARVED
    if awaited:
        assert consumer.start > producer.end
        assert bystander.start > min(consumer.end, starved)
    else:
        assert ahead.start > min(bystander.end, starved)


def test_endless_urgent_work_does_not_starve_the_rest(start):
    alice, bob = start()
    urgent = Nap(alice, FOREVER).submit(alice.queue(1))
    eventually(urgent.started)
    lower = Nap(bob, 0).submit(bob.queue()).end
    urgent.cut_short()
    assert lower < urgent.end


@pytest.mark.parametrize(("flags", "share"), [((), 3 / 4), (("--no-priorities",), 2 / 8)])
def test_tenants_share_the_device_by_weight_and_not_by_their_queues(start, flags, share):
    alice, bob = start(*flags)
    gate = alice.client.timeline()
    naps = {}
    for user, own_gate, count in ((alice, gate, 2), (bob, bob.share(gate), 6)):
        queues = [user.queue() for _ in range(count)]
        naps[user] = [
            Nap(user, 0.005).submit(queues[index % count], wait=[(own_gate, 1)])
            for index in range(90)
        ]
    release(gate, alice, bob)
    times = [np.concatenate([nap.times() for nap in naps[user]]) for user in (alice, bob)]
    contested = min(own.max() for own in times)
    used = [np.diff(np.minimum(own, contested)).sum() for own in times]
    assert used[0] / sum(used) == pytest.approx(share, abs=0.15)


def test_work_that_cannot_end_by_its_deadline_is_dropped_without_running(start):
    alice, _ = start()
    for _ in range(2):
        Nap(alice, 0.15, naps=2).submit(alice.queue()).times()
    queue, timeline = alice.queue(deadline=0.29), alice.client.timeline()
    hopeless = Nap(alice, 0.15, naps=2).submit(queue, signal=[(timeline, 1)])
    with fails("DEADLINE_EXCEEDED", "cannot be expected to end", "it takes about"):
        hopeless.times()
    with fails("DEADLINE_EXCEEDED", "cannot be expected to end"):
        timeline.wait(1, PATIENCE)
    assert not hopeless.started()
    with fails("DEADLINE_EXCEEDED", "cannot be expected to end"):
        alice.model.using(timeout=0.29)(np.full(2, 0.15))
    # Each shape has its own estimate, and the queue goes on.
    assert Nap(alice, 0).submit(queue).end > 0
    assert Nap(alice, 0, naps=2).submit(alice.queue(deadline=PATIENCE)).end > 0


def test_a_deadline_runs_out_while_work_waits(start):
    alice, _ = start()
    never = alice.client.timeline()
    waiting = Nap(alice, 0).submit(alice.queue(deadline=0.02), wait=[(never, 1)])
    with fails("DEADLINE_EXCEEDED", "deadline"):
        waiting.times()
    assert waiting.submission.done and not waiting.started()


def test_the_times_of_lower_work_refuse_no_urgent_call(start):
    alice, _ = start()
    for _ in range(2):
        Nap(alice, 0.15, naps=2).submit(alice.queue(-1)).times()
    with fails("DEADLINE_EXCEEDED", "cannot be expected to end"):
        Nap(alice, 0, naps=2).submit(alice.queue(-1, deadline=0.29)).times()
    assert Nap(alice, 0, naps=2).submit(alice.queue(1, deadline=0.29)).end > 0
