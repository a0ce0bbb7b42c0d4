"""Each tenant's limits on memory, modules and unfinished work."""

import contextlib

import numpy as np
import pytest
import shunter

from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails
from tests.support.modules import pack
from tests.support.weighty import MIB, WIDTH, answer, pack_weighty

PATIENCE = 60
X = np.arange(WIDTH, dtype=np.float32)
TENANTS = {"alice": {"memory": "8MiB", "module-storage": "3MiB", "max-unfinished": 4}, "bob": {}}
FLAGS = ["--devices", "cpu", "--max-unfinished", "10"]

STATEFUL = f"""
name: "stateful"
entry_points {{
  name: "forward"
  outputs {{ name: "y" type: U8 shape: "1" }}
  outputs {{ name: "kept" type: U8 shape: "{5 * MIB}" state: true }}
  programs {{ targets: "cpu" commands {{ fill {{ to {{ buffer: "y" }} byte: 7 }} }} }}
}}"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weighty")
    return [pack_weighty(directory, number, MIB) for number in range(4)]


@pytest.fixture
def daemon(tmp_path):
    with Daemon(tmp_path / "daemon", FLAGS, tenants=TENANTS) as daemon:
        yield daemon


@pytest.fixture(params=["ring", "grpc"])
def connect(request, daemon, monkeypatch):
    if request.param == "grpc":
        monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with contextlib.ExitStack() as stack:
        yield lambda name: stack.enter_context(
            shunter.connect(daemon.address, token=daemon.token(name))
        )


def succeeds(attempt):
    with contextlib.suppress(shunter.Error):
        attempt()
        return True
    return False


def test_a_tenants_buffers_share_its_quota_over_all_its_sessions(connect):
    first, second = connect("alice"), connect("alice")
    held = first.buffer("cpu:0", 6 * MIB)
    with fails("RESOURCE_EXHAUSTED", '"alice"', "6.0 MiB", "3.0 MiB", "quota is 8.0 MiB"):
        second.buffer("cpu:0", 3 * MIB)
    connect("bob").buffer("cpu:0", 32 * MIB)
    held.release()
    held = first.buffer("cpu:0", 8 * MIB)
    first.close()
    eventually(lambda: succeeds(lambda: second.buffer("cpu:0", 8 * MIB)))


def test_a_pooled_buffer_counts_only_while_it_has_memory(connect):
    alice = connect("alice")
    queue = alice.queue("cpu:0")
    first = queue.allocate(5 * MIB)
    with fails("RESOURCE_EXHAUSTED", '"alice"', "quota"):
        queue.fill(queue.allocate(5 * MIB), 1).wait(PATIENCE)
    with fails("RESOURCE_EXHAUSTED", '"alice"', "quota"):
        alice.buffer("cpu:0", 5 * MIB)
    queue.free(first)
    queue.fill(queue.allocate(8 * MIB), 1).wait(PATIENCE)


def test_states_count_too(connect, tmp_path):
    model = connect("alice").load(pack(tmp_path, STATEFUL))
    with model.sequence() as first:
        assert first() == [7]
        with fails("RESOURCE_EXHAUSTED", '"alice"', "quota"):
            model.sequence()()
    eventually(lambda: succeeds(model))


def test_modules_count_once_for_each_tenant_that_names_or_holds_them(connect, daemon, files):
    alice, bob = connect("alice"), connect("bob")
    alice.load(files[0], name="first")
    alice.load(files[0], name="again")
    held = alice.load(files[1])
    bob.load(files[2], name="bobs")
    with fails("RESOURCE_EXHAUSTED", '"alice"', "of modules", "quota is 3.0 MiB"):
        alice.load(files[2])
    held.unload()
    alice.load(files[3], name="second")
    # The module that it replaces makes room.
    np.testing.assert_array_equal(alice.load(files[1], name="second")(X), answer(1, MIB, X))
    assert daemon.metrics()["shunter_modules"] == 3


def test_named_modules_still_count_after_a_restart(daemon, files):
    with shunter.connect(daemon.address, token=daemon.token("alice")) as alice:
        alice.load(files[0], name="first")
        alice.load(files[1], name="second")
    daemon.restart()
    with shunter.connect(daemon.address, token=daemon.token("alice")) as alice:
        with fails("RESOURCE_EXHAUSTED", '"alice"', "quota"):
            alice.load(files[2])
        alice.unload("first")
        alice.load(files[2])


@pytest.mark.parametrize(
    ("tenant", "limit", "words"), [("alice", 4, "its limit"), ("bob", 10, "--max-unfinished")]
)
def test_overload_is_refused_without_waiting_its_turn(connect, files, tenant, limit, words):
    client = connect(tenant)
    model, queue, start = client.load(files[0]), client.queue("cpu:0"), client.timeline()
    buffer, never_signalled = client.buffer("cpu:0", 16), client.timeline()
    accepted = [queue.fill(buffer, 1, wait=[(start, 1)]) for _ in range(limit)]
    refusal = "RESOURCE_EXHAUSTED", f'"{tenant}"', f"{limit} unfinished", words
    with fails(*refusal):
        queue.fill(buffer, 2, signal=[(never_signalled, 1)]).wait(PATIENCE)
    with fails(*refusal):
        never_signalled.wait(1, PATIENCE)
    with fails(*refusal):
        model(X)
    # The daemon's own copies are no submissions of the tenant's.
    assert not buffer.read().any()
    if tenant == "alice":
        np.testing.assert_array_equal(connect("bob").load(files[0])(X), answer(0, MIB, X))
    start.signal(1)
    for submission in accepted:
        submission.wait(PATIENCE)
    assert (buffer.read() == 1).all()
    np.testing.assert_array_equal(model(X), answer(0, MIB, X))


def test_a_refused_allocation_is_named_later_and_a_free_is_never_refused(connect):
    alice = connect("alice")
    queue, other, start = alice.queue("cpu:0"), alice.queue("cpu:0"), alice.timeline()
    kept = queue.allocate(16)
    queue.barrier().wait(PATIENCE)
    accepted = [other.barrier(wait=[(start, 1)]) for _ in range(4)]
    refused = queue.allocate(16)
    queue.free(kept).wait(PATIENCE)
    start.signal(1)
    accepted[-1].wait(PATIENCE)
    with fails("RESOURCE_EXHAUSTED", "has no memory", "4 unfinished"):
        queue.fill(refused, 1).wait(PATIENCE)
