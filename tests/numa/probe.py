"""Finds the nodes of the memory that a device's kernels really use."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import shunter

from tests.numa.modules import SIZE
from tests.numa.placement import nodes_of

WAIT_SECONDS = 300


class Nodes(NamedTuple):
    buffer: set[int]
    weight: set[int]
    scratch: set[int]


def all_on(*nodes: int) -> Nodes:
    return Nodes(set(nodes), set(nodes), set(nodes))


class Probe:
    """Runs probe.shunt, from the folder `modules`."""

    def __init__(self, client: shunter.Daemon, modules: Path) -> None:
        self._client = client
        self._model = client.load(modules / "probe.shunt")

    def __call__(self, device: str, buffer: shunter.Buffer | None = None) -> Nodes:
        """With no `buffer`, it makes a plain one."""
        client = self._client
        buffer = buffer or client.buffer(device, SIZE)
        addresses = client.zeros(device, [3], np.uint64)
        inputs = [buffer.view(np.uint8, [buffer.size])]
        client.queue(device).call(self._model, inputs, [addresses]).wait(WAIT_SECONDS)
        (worker,) = (each.worker_pid for each in client.devices() if each.name == device)
        ranges = zip(addresses.numpy().tolist(), (buffer.size, SIZE, SIZE), strict=True)
        return Nodes(*(nodes_of(worker, address, size) for address, size in ranges))
