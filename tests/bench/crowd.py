"""The cost of a submission among ten times the usual clients, queues and modules.

One thread drives every client in turn, so that the crowd does not compete for the machine's cores.
"""

import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import shunter

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.bench.rig import compare, print_row
from tests.support.daemon import Daemon
from tests.support.weighty import WIDTH, answer, pack_weighty

# The usual numbers. There are as many modules as clients.
CLIENTS = 8
QUEUES_PER_CLIENT = 4
CROWDING = 10
SUBMISSIONS = 3200
TURNS = 9
MODULE_BYTES = 4096
X = np.arange(WIDTH, dtype=np.float32)


class Population:
    """A daemon of its own, with `files` loaded, and a client of each transport for each."""

    def __init__(self, directory, files, stack):
        daemon = stack.enter_context(Daemon(directory))
        clients = [stack.enter_context(shunter.connect(daemon.address)) for _ in files]
        self.device = clients[0].devices()[0].name
        for number, file in enumerate(files):
            clients[0].load(file, name=f"m{number}", device=self.device)
        self._lines = []
        for turn, (place, client) in itertools.product(
            range(QUEUES_PER_CLIENT), enumerate(clients)
        ):
            number = (place + turn) % len(files)
            x, y = client.upload(self.device, X), client.zeros(self.device, [2 * WIDTH], X.dtype)
            model = client.model(f"m{number}")
            self._lines.append((client.queue(self.device), model, [x], [y], number))
        self._start, self._starts = clients[0].timeline(), 0
        self._gates = [client.accept_timeline(self._start.grant()) for client in clients]
        with mock.patch.dict(os.environ, SHUNTER_TRANSPORT="grpc"):
            remote = [stack.enter_context(shunter.connect(daemon.address)) for _ in files]
        self._remote = [
            client.model(f"m{number}").using(device=self.device)
            for number, client in enumerate(remote)
        ]

    def _calls(self):
        return itertools.islice(itertools.cycle(self._lines), SUBMISSIONS)

    def one_at_a_time(self):
        start = time.perf_counter()
        for queue, model, x, y, _ in self._calls():
            queue.call(model, x, y).wait()
        return time.perf_counter() - start

    def pipelined(self):
        start = time.perf_counter()
        for submission in [queue.call(model, x, y) for queue, model, x, y, _ in self._calls()]:
            submission.wait()
        return time.perf_counter() - start

    def backlog(self):
        """Every queue is full when they are let go, so the time is the scheduler's."""
        self._starts += 1
        for (queue, *_), gate in zip(self._lines, itertools.cycle(self._gates)):
            queue.barrier(wait=[(gate, self._starts)])
        pending = [queue.call(model, x, y) for queue, model, x, y, _ in self._calls()]
        start = time.perf_counter()
        self._start.signal(self._starts)
        for submission in reversed(pending):
            submission.wait()
        return time.perf_counter() - start

    def invoke(self):
        start = time.perf_counter()
        for model in itertools.islice(itertools.cycle(self._remote), SUBMISSIONS):
            model(X)
        return time.perf_counter() - start

    def check(self):
        for *_, (y,), number in self._lines:
            np.testing.assert_array_equal(y.numpy(), answer(number, MODULE_BYTES, X))
        for number, model in enumerate(self._remote):
            np.testing.assert_array_equal(model(X), answer(number, MODULE_BYTES, X))


CASES = {
    "Submit and wait": Population.one_at_a_time,
    "Pipelined": Population.pipelined,
    "A backlog on every queue": Population.backlog,
    "Invoke over gRPC": Population.invoke,
}


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        directory, crowd = Path(folder), CLIENTS * CROWDING
        files = [pack_weighty(directory, number, MODULE_BYTES) for number in range(crowd)]
        sides = [Population(directory / str(n), files[:n], stack) for n in (crowd, CLIENTS)]
        for name, count in (("Usual", CLIENTS), ("Crowded", crowd)):
            queues = count * QUEUES_PER_CLIENT
            print(f"{name}: {count} clients of each transport, {queues} queues, {count} modules.")
        print_row(
            f"Time for a submission on {sides[0].device}", "crowded", "usual", "ratio", "target"
        )
        figures = {}
        for label, case in CASES.items():
            # The first turn warms up.
            turns = [[case(side) for side in sides] for _ in range(1 + TURNS)][1:]
            times = (statistics.median(t) * 1e6 / SUBMISSIONS for t in zip(*turns, strict=True))
            figures[f"{case.__name__}_time_vs_usual"] = round(compare(label, *times, "1.50"), 3)
        for side in sides:
            side.check()
    print(json.dumps({"crowded_time_vs_usual": max(figures.values())} | figures))


if __name__ == "__main__":
    main()
