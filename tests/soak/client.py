"""One client of the soak. It raises on a wrong answer, or an error that nothing explains."""

import contextlib
import os
import random
import time

import numpy as np
import shunter

from tests.soak.stage import PATIENCE
from tests.support.weighty import WIDTH, answer

SLOT = 1024
ROUNDS_PER_SESSION = 200
# What a worker's death can do to work, and to the buffers that it might have written.
DEATHS = {"UNAVAILABLE", "DATA_LOSS"}


class Client:
    def __init__(self, stage, number, choose, connection):
        self._stage, self._number, self._random, self._client = stage, number, choose, connection
        self._models = [connection.model(f"weighty{each}") for each in range(stage.modules)]
        self._queues = {
            device: [connection.queue(device, priority) for priority in (0, number % 3 - 1)]
            for device in stage.devices
        }
        self._device, self._began = stage.devices[0], 0.0

    def play_round(self):
        self._device, self._began = self._random.choice(self._stage.devices), time.monotonic()
        rounds = {self._invoke: 50, self._pipeline: 25, self._cancel: 10, self._pool: 10}
        rounds |= {self._flood: 1, self._load: 1}
        with self._explained():
            self._random.choices(list(rounds), list(rounds.values()))[0]()
        self._stage.beat(self._number)

    @contextlib.contextmanager
    def _explained(self, cancelled=False):
        try:
            yield
        except shunter.Error as error:
            code, place = error.code.name, self._stage.devices.index(self._device)
            if code == "RESOURCE_EXHAUSTED" and "unfinished submissions" in error.message:
                cause = "refusals"
            elif code == "CANCELLED" and cancelled:
                cause = "cancellations"
            elif code in DEATHS and self._stage.recovered[place] >= self._began:
                cause = "lost_to_deaths"
            else:
                raise
            self._stage.count(self._number, cause)

    def _choose(self):
        """A few modules get most of the calls, and the others come and go."""
        number = min(int(self._random.expovariate(0.6)), self._stage.modules - 1)
        return number, np.arange(WIDTH, dtype=np.float32) + self._random.randrange(1 << 20)

    def _check(self, got, number, x, size=None):
        np.testing.assert_array_equal(got, answer(number, size or self._stage.module_bytes, x))
        self._stage.count(self._number, "answers")

    def _invoke(self):
        number, x = self._choose()
        self._check(self._models[number].using(device=self._device, timeout=PATIENCE)(x), number, x)

    def _submit(self, count, **options):
        buffer = self._client.buffer(self._device, SLOT * (1 + count))
        given, (_, x) = buffer.view(np.float32, [WIDTH]), self._choose()
        given.write(x)
        calls = []
        for place in range(1, 1 + count):
            y, (number, _) = buffer.view(np.float32, [2 * WIDTH], SLOT * place), self._choose()
            queue = self._random.choice(self._queues[self._device])
            calls.append((queue.call(self._models[number], [given], [y], **options), y, number, x))
        return calls

    def _collect(self, calls, cancelled=()):
        for call in calls:
            submission, y, number, x = call
            with self._explained(any(call is each for each in cancelled)):
                submission.wait(PATIENCE)
                self._check(y.numpy(), number, x)

    def _pipeline(self):
        self._collect(self._submit(self._random.randint(2, 6)))

    def _cancel(self):
        start = self._client.timeline()
        calls = self._submit(4, wait=[(start, 1)])
        cancelled = self._random.sample(calls, 2)
        cancelled[0][0].cancel()
        start.signal(1)
        cancelled[1][0].cancel()
        self._collect(calls, cancelled)

    def _flood(self):
        """More than the device takes from all the clients together."""
        start = self._client.timeline()
        calls = self._submit(self._stage.max_unfinished + 8, wait=[(start, 1)])
        with contextlib.suppress(shunter.Error):
            calls[-1][0].wait(0.05)
        start.signal(1)
        self._collect(calls)

    def _pool(self):
        queue, byte = self._queues[self._device][0], self._random.randrange(256)
        buffer = queue.allocate(self._random.randrange(1, 1 << 16))
        queue.fill(buffer, byte).wait(PATIENCE)
        assert (buffer.read() == byte).all()
        self._stage.count(self._number, "answers")
        queue.free(buffer).wait(PATIENCE)

    def _load(self):
        (path, number, size), (_, x) = self._stage.spare, self._choose()
        model = self._client.load(path, device=self._device)
        try:
            self._check(model.using(timeout=PATIENCE)(x), number, x, size)
        finally:
            model.unload()


def run(stage, number, seed):
    if number % 2:
        os.environ["SHUNTER_TRANSPORT"] = "grpc"
    choose = random.Random(seed)
    while not stage.stopping.value:
        with shunter.connect(stage.address, timeout=PATIENCE) as connection:
            client = Client(stage, number, choose, connection)
            for _ in range(ROUNDS_PER_SESSION):
                if not stage.stopping.value:
                    client.play_round()
