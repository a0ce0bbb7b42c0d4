"""Daemons that are started with part of the machine, or with no way to bind."""

import contextlib

import numpy as np
import pytest
import shunter

from tests.numa import placement
from tests.numa.guest import CPUS
from tests.numa.modules import ONNX_WEIGHT_BYTES
from tests.numa.probe import WAIT_SECONDS, Probe, all_on
from tests.support.daemon import Daemon

CPU = ["--devices", "cpu"]
EVERY_CPU = CPUS[0] | CPUS[1]


@contextlib.contextmanager
def connected(daemon):
    with daemon, shunter.connect(daemon.address, timeout=WAIT_SECONDS) as client:
        yield client


def layout(client):
    return [(each.numa_node, placement.cpus_of(each.worker_pid)) for each in client.devices()]


@pytest.mark.parametrize(
    ("cpus", "memory", "node"),
    [
        pytest.param(CPUS[1], {1}, 1, id="its_cores_and_memory"),
        pytest.param(CPUS[1], {0, 1}, 1, id="its_cores_and_all_memory"),
        pytest.param(CPUS[1], {0}, 0, id="its_cores_and_the_others_memory"),
        pytest.param(EVERY_CPU, {1}, 1, id="all_cores_and_its_memory"),
    ],
)
def test_a_cpuset_of_one_node_gives_one_device(tmp_path, modules, cpus, memory, node):
    with placement.in_cpuset(cpus, memory), connected(Daemon(tmp_path, CPU)) as client:
        assert Probe(client, modules)("cpu:0") == all_on(node)
        assert layout(client) == [(node, CPUS[1])]


def test_an_affinity_mask_of_one_node_gives_one_device(tmp_path, modules):
    with placement.running_on(1), placement.interleaved():
        daemon = Daemon(tmp_path, CPU)
    with connected(daemon) as client:
        assert Probe(client, modules)("cpu:0") == all_on(1)
        assert layout(client) == [(1, CPUS[1])]


def test_a_device_of_chosen_cores_is_on_their_node(tmp_path, modules):
    with placement.interleaved():
        daemon = Daemon(tmp_path, ["--devices", "cpu@3,cpu@0"])
    with connected(daemon) as client:
        probe = Probe(client, modules)
        assert [probe("cpu:0"), probe("cpu:1")] == [all_on(1), all_on(0)]
        assert layout(client) == [(1, {3}), (0, {0})]


def test_without_mbind_the_workers_own_touch_places_pages(tmp_path, modules):
    with placement.thread_without_mbind() as thread:
        daemon = thread.submit(Daemon, tmp_path, CPU).result()
        with connected(daemon) as client:
            probe = Probe(client, modules)
            for node in (0, 1):
                with placement.running_on(1 - node):
                    assert probe(f"cpu:{node}") == all_on(node)
                assert daemon.log.count(f"cannot bind to NUMA node {node} (mbind") == 1


def test_onnx_runtimes_threads_and_weights_are_on_their_node(tmp_path, modules):
    with connected(Daemon(tmp_path, CPU)) as client:
        for node, device in enumerate(client.devices()):
            before = placement.private_bytes(device.worker_pid)
            model = client.load(modules / "lookup.shunt", device=device.name)
            assert model(np.array([7, 1 << 20])).tolist() == [7, 1 << 20]
            added = placement.private_bytes(device.worker_pid) - before
            assert added[node] >= ONNX_WEIGHT_BYTES
            assert added[1 - node] < ONNX_WEIGHT_BYTES / 16
        assert layout(client) == list(enumerate(CPUS))


def test_the_checks_notice_a_daemon_that_does_not_bind(tmp_path, modules):
    with placement.interleaved():
        # hwloc then reports success for each binding, and makes none.
        daemon = Daemon(tmp_path, CPU, {"HWLOC_THISSYSTEM": "0"})
    with connected(daemon) as client:
        assert Probe(client, modules)("cpu:1") == all_on(0, 1)
        assert layout(client) == [(0, EVERY_CPU), (1, EVERY_CPU)]
