"""Devices that share hardware, NUMA nodes, and the routes of copies between devices."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import shunter

from tests.support import vulkan
from tests.support.card import Card, needs_stand_in
from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails
from tests.support.modules import pack

TWO_NODES = {"HWLOC_SYNTHETIC": "pack:2 numa:1 core:4 pu:2"}
# hwloc then binds for real, to CPUs 0 and 1 and to a node that no machine has.
BOUND_NODES = {
    "HWLOC_SYNTHETIC": "pack:2 numa:1(indexes=0,1000) core:1 pu:1",
    "HWLOC_THISSYSTEM": "1",
}
WEIGHTED = """
name: "weighted"
weights { name: "table" data { file: "table.npy" } }
entry_points {
  name: "forward"
  outputs { name: "y" type: I64 shape: "1000" }
  programs { targets: "cpu" commands { copy { from { buffer: "table" } to { buffer: "y" } } } }
}
"""
# Two and a half of the blocks that a staged copy goes through, and a byte.
LARGE = (10 << 20) + 1


def maps(device, name):
    return Path(f"/proc/{device.worker_pid}/maps").read_text().count(f"/memfd:{name}")


def test_entries_are_numbered_in_order_and_may_repeat(tmp_path):
    flags = ["--devices", "cpu@5-7,cpu,cpu@0,cpu@0"]
    with Daemon(tmp_path, flags, TWO_NODES) as daemon, shunter.connect(daemon.address) as client:
        devices = client.devices()
    assert [(each.name, each.numa_node, each.uuid) for each in devices] == [
        ("cpu:0", 1, "cpu-node-1-cores-5-7"),
        ("cpu:1", 0, "cpu-node-0"),
        ("cpu:2", 1, "cpu-node-1"),
        ("cpu:3", 0, "cpu-node-0-cores-0-0"),
        ("cpu:4", 0, "cpu-node-0-cores-0-0"),
    ]
    assert len({each.worker_pid for each in devices}) == 5


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="it needs CPUs 0 and 1")
@pytest.mark.parametrize("entries", ["cpu", "cpu@0,cpu@1"])
def test_threads_keep_to_their_node_and_a_refused_mbind_only_warns(tmp_path, entries):
    module = pack(tmp_path, WEIGHTED, {"table.npy": np.arange(1000)})
    with (
        Daemon(tmp_path, ["--devices", entries], BOUND_NODES) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        for cpu, device in enumerate(client.devices()):
            np.testing.assert_array_equal(client.load(module, device=device.name)(), range(1000))
            threads = Path(f"/proc/{device.worker_pid}/task").iterdir()
            assert all(os.sched_getaffinity(int(thread.name)) == {cpu} for thread in threads)
        assert daemon.log.count("cannot bind to NUMA node 1000 (mbind") == 1


def check_copies(client, source_device, target_device, count=1, size=LARGE):
    data = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)
    source = client.upload(source_device, data).buffer
    targets = [client.buffer(target_device, size) for _ in range(count)]
    gate = client.timeline()
    copies = [
        client.queue(target_device).copy(source, target, source_offset=1, wait=[(gate, 1)])
        for target in targets
    ]
    gate.signal(1)
    for copy, target in zip(copies, targets, strict=True):
        copy.wait(120)
        assert np.array_equal(target.read(), np.append(data[1:], np.uint8(0)))


def test_cards_that_share_no_memory_copy_through_host_blocks(tmp_path):
    with (
        vulkan.start(tmp_path, others="vulkan", stand_in="plain") as daemon,
        shunter.connect(daemon.address) as client,
    ):
        check_copies(client, "vulkan:0", "vulkan:1")
        assert [maps(device, "shunter-relay") for device in client.devices()] == [2, 2]
        # More than may run at once.
        check_copies(client, "vulkan:0", "vulkan:1", count=40, size=1000)
        assert maps(client.devices()[0], "shunter-relay") <= 16


@pytest.mark.parametrize("peer", ["near", pytest.param("far", marks=needs_stand_in)])
def test_cuda_copies_straight_unless_its_peer_is_out_of_reach(tmp_path, peer):
    with (
        Daemon(
            tmp_path, ["--devices", "cpu,cuda,cuda"], Card().env | {"STAND_IN_PEER": peer}
        ) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        gpus = [device for device in client.devices() if device.target == "cuda"]
        first, again = gpus[0].name, gpus[len(gpus) // 2].name
        for route in ((first, again), (first, "cpu:0"), ("cpu:0", again)):
            check_copies(client, *route)
        assert maps(gpus[0], "shunter-relay") == (2 if peer == "far" else 0)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_waiting_copy_fails_only_if_its_queues_worker_dies(tmp_path, victim):
    with (
        Daemon(tmp_path, ["--devices", "cpu@0,cpu@0"]) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        buffers, gate = [client.buffer(f"cpu:{i}", 8) for i in range(2)], client.timeline()
        queue = client.queue("cpu:1")
        queue.copy(*buffers).wait(120)
        client.queue("cpu:0").fill(buffers[0], 7).wait(120)
        copy = queue.copy(*buffers, wait=[(gate, 1)])
        os.kill(client.devices()[victim].worker_pid, signal.SIGKILL)
        eventually(lambda: "has a new worker" in daemon.log)
        gate.signal(1)
        if victim == 1:
            with fails("UNAVAILABLE", "cpu:1's worker was killed"):
                copy.wait(120)
            copy = queue.copy(*buffers)
        copy.wait(120)
        assert list(buffers[1].read()) == [7] * 8


def test_a_released_buffer_leaves_the_device_that_copied_it(tmp_path):
    with Daemon(tmp_path, ["--devices", "cpu@0,cpu@0"]) as daemon:
        with shunter.connect(daemon.address) as client:
            buffers, gate = [client.buffer(f"cpu:{i}", 8) for i in range(2)], client.timeline()
            devices, queue = client.devices(), client.queue("cpu:1")
            queue.copy(*buffers).wait(120)
            assert [maps(device, "shunter-buffer") for device in devices] == [1, 2]
            queue.copy(*buffers, wait=[(gate, 1)])
        eventually(lambda: not any(maps(device, "shunter-buffer") for device in devices))
