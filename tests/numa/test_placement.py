"""Where the threads and pages of a daemon with a device on each node are."""

import fcntl
import mmap
import os

import numpy as np
import pytest
import shunter

from tests.numa.guest import CPUS, NODE_MEBIBYTES
from tests.numa.modules import SIZE
from tests.numa.placement import affinities, cpus_of, nodes_of, running_on
from tests.numa.probe import WAIT_SECONDS, all_on

each_node = pytest.mark.parametrize("node", [0, 1])


def touch(fd, *, afresh=False):
    """Writes every page, and returns their nodes. `afresh` first drops them, as swapping would."""
    with mmap.mmap(fd, SIZE) as mapping:
        if afresh:
            mapping.madvise(mmap.MADV_REMOVE)
        mapping.write(b"\1" * SIZE)
        return nodes_of(0, np.frombuffer(mapping, np.uint8).ctypes.data, SIZE)


def touch_exported(buffer, *, afresh=False):
    with open(buffer.export().fd, "rb") as file:
        return touch(file.fileno(), afresh=afresh)


@pytest.fixture
def memfd():
    with open(os.memfd_create("own", os.MFD_ALLOW_SEALING), "wb") as file:
        file.truncate(SIZE)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        yield file.fileno()


def test_each_node_is_a_device_with_that_nodes_memory(daemon, client):
    devices = client.devices()
    assert [(each.name, each.numa_node) for each in devices] == [("cpu:0", 0), ("cpu:1", 1)]
    assert all(0.75 < each.memory_bytes / (NODE_MEBIBYTES << 20) <= 1 for each in devices)
    assert "cannot bind" not in daemon.log


@each_node
def test_threads_keep_to_their_node_with_a_helper_on_each_core(client, probe, node):
    probe(f"cpu:{node}")
    worker = client.devices()[node].worker_pid
    assert cpus_of(worker) == CPUS[node]
    helpers = [sorted(cpus) for name, cpus in affinities(worker) if name == "cpu-helper"]
    assert sorted(helpers) == [[cpu] for cpu in sorted(CPUS[node])]


@each_node
@pytest.mark.parametrize("host", [False, True], ids=["plain", "host"])
def test_memory_is_on_its_node_though_the_client_is_on_the_other(client, probe, node, host):
    with running_on(1 - node):
        buffer = client.buffer(f"cpu:{node}", SIZE, host=host)
        buffer.write(b"\1" * SIZE)
        assert probe(f"cpu:{node}", buffer) == all_on(node)


@each_node
def test_a_remote_clients_buffer_is_on_its_node(daemon, monkeypatch, client, probe, node):
    monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with shunter.connect(daemon.address, timeout=WAIT_SECONDS) as remote:
        assert not remote.local
        buffer = remote.upload(f"cpu:{node}", np.ones(1 << 20, np.uint8)).buffer
        assert probe(f"cpu:{node}", client.accept_buffer(buffer.grant())).buffer == {node}


@each_node
@pytest.mark.parametrize("afresh", [False, True], ids=["kept", "dropped"])
def test_an_exported_buffer_is_on_its_node_whoever_touches_it(client, node, afresh):
    with running_on(1 - node):
        assert touch_exported(client.buffer(f"cpu:{node}", SIZE), afresh=afresh) == {node}


@each_node
def test_untouched_memory_goes_to_the_node_that_imports_it(client, probe, memfd, node):
    with running_on(1 - node):
        buffer = client.import_buffer(f"cpu:{node}", memfd, SIZE)
        assert touch(memfd) == {node}
    assert probe(f"cpu:{node}", buffer).buffer == {node}


@each_node
def test_touched_memory_stays_where_it_is_when_imported(client, probe, memfd, node):
    with running_on(1 - node):
        assert touch(memfd) == {1 - node}
    buffer = client.import_buffer(f"cpu:{node}", memfd, SIZE)
    assert probe(f"cpu:{node}", buffer).buffer == {1 - node}


@each_node
@pytest.mark.parametrize("queue", ["cpu:0", "cpu:1"])
def test_a_copy_between_nodes_is_exact_and_moves_no_page(client, probe, node, queue):
    data = np.frombuffer(np.random.default_rng(node).bytes(SIZE), np.uint8)
    source = client.upload(f"cpu:{node}", data).buffer
    target = client.buffer(f"cpu:{1 - node}", SIZE)
    client.queue(queue).copy(source, target, source_offset=1).wait(WAIT_SECONDS)
    assert np.array_equal(target.read(), np.append(data[1:], np.uint8(0)))
    assert probe(source.device, source).buffer == {node}
    assert probe(target.device, target).buffer == {1 - node}


@each_node
def test_a_buffer_stays_bound_to_its_node_after_the_other_has_copied_it(client, node):
    source, target = (client.buffer(f"cpu:{each}", SIZE) for each in (node, 1 - node))
    client.queue(target.device).copy(source, target).wait(WAIT_SECONDS)
    assert touch_exported(source, afresh=True) == {node}
    assert touch_exported(target, afresh=True) == {1 - node}


def test_a_full_node_spills_onto_the_other(client, probe):
    # Each fits the node, and together they exceed it.
    size = client.devices()[1].memory_bytes * 51 // 100
    first, second = (client.buffer("cpu:1", size) for _ in range(2))
    assert probe("cpu:1", first).buffer | probe("cpu:1", second).buffer == {0, 1}
