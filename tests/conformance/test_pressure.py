"""A device whose memory budget is tight."""

import random

import numpy as np
import pytest
import shunter

from tests.conformance.calls import PATIENCE, ramp
from tests.support import vulkan
from tests.support.errors import fails
from tests.support.tracing import tracing

MIB = 1 << 20
BUDGET = 48 * MIB
ENTRIES = ("increment", "diamond", "by_size", "reverse_F32")


@pytest.fixture(scope="module")
def tight_daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tight")
    with vulkan.start(directory, "--memory-budget", str(BUDGET), others="cpu,cuda") as daemon:
        yield daemon


@pytest.fixture
def tight(tight_daemon):
    with shunter.connect(tight_daemon.address) as client:
        yield client


def fill_up(queue, size):
    """Pooled buffers, each holding its number, until there is no room for another."""
    buffers = []
    with fails("RESOURCE_EXHAUSTED", "budget"):
        while True:
            buffer = queue.allocate(size)
            queue.fill(buffer, len(buffers) % 256).wait(PATIENCE)
            buffers.append(buffer)
    return buffers


def test_a_fragmented_pool_is_compacted_and_exported_memory_stays(
    tight_daemon, tight, device, tmp_path
):
    queue, exported = tight.queue(device), tight.upload(device, ramp(1000))
    buffers = fill_up(queue, MIB)
    assert len(buffers) > 32
    for buffer in buffers[::2]:
        queue.free(buffer)
    with tracing(tight_daemon, tmp_path, 1) as names:
        queue.fill(queue.allocate(12 * MIB), 255).wait(PATIENCE)
    assert "compaction" in names
    for number in range(1, len(buffers), 2):
        assert (buffers[number].read() == number).all()
    np.testing.assert_array_equal(exported.numpy(), ramp(1000))


def test_a_pool_shrinks_to_make_room_for_buffers_and_scratch(tight, device, module_files):
    queue, diamond = tight.queue(device), tight.load(module_files["general"]).using(entry="diamond")
    for buffer in fill_up(queue, 3 * MIB):
        last = queue.free(buffer)
    last.wait(PATIENCE)
    tight.buffer(device, 36 * MIB).release()
    x, y = (queue.allocate(4 * MIB).view(np.float32, [MIB]) for _ in range(2))
    queue.call(diamond, [x], [y]).wait(PATIENCE)
    # The scratch goes in its turn.
    tight.buffer(device, 32 * MIB).release()
    x, y = (queue.allocate(12 * MIB).view(np.float32, [3 * MIB]) for _ in range(2))
    with fails("RESOURCE_EXHAUSTED", "general/diamond", "scratch", "budget"):
        queue.call(diamond, [x], [y]).wait(PATIENCE)
    queue.call(diamond.using(entry="increment"), [x], [y]).wait(PATIENCE)
    assert (y.buffer.read(size=4000).view(np.float32) == 1).all()


def test_buffers_of_an_awkward_size_can_use_most_of_the_budget(tight, device):
    size = 2 * MIB + 4096
    assert len(fill_up(tight.queue(device), size)) * size > BUDGET * 2 / 3


class Mix:
    """The same seeded work, with pooled buffers or with ordinary ones."""

    def __init__(self, client, device, file, seed, pooled):
        self._client, self._queue, self._model = client, client.queue(device), client.load(file)
        self._random, self._pooled, self._live, self._pending = random.Random(seed), pooled, [], []
        # Shapes recur, so that cached graphs and command buffers are replayed at new addresses.
        self._sizes = [
            self._random.randrange(1 << bits, 2 << bits) for bits in (0, 10, 15, 16, 17, 17, 18)
        ]
        self.results = []

    def run(self, steps):
        for _ in range(steps):
            self._random.choices([self._start, self._call], [1, 3])[0]()
            if self._bytes() > 24 * MIB:
                self._squeeze()
        while self._live:
            self._retire()
        for submission in self._pending:
            submission.wait(PATIENCE)
        return self.results

    def _bytes(self):
        return sum(tensor.nbytes for tensor in self._live)

    def _make(self, count):
        queue = self._queue
        if self._pooled:
            buffer = queue.allocate(4 * count)
        else:
            buffer = self._client.buffer(queue.device, 4 * count)
        self._live.append(buffer.view(np.float32, [count]))
        return self._live[-1]

    def _start(self):
        count = self._random.choice(self._sizes)
        self._make(count).write(ramp(count) + self._random.randrange(100))

    def _call(self):
        if not self._live:
            return
        x = self._random.choice(self._live)
        y, model = self._make(x.shape[0]), self._model.using(entry=self._random.choice(ENTRIES))
        for _ in range(self._random.choice([1, 1, 4])):
            self._pending.append(self._queue.call(model, [x], [y]))

    def _squeeze(self):
        """Leaves holes, and then asks for more than the budget has beside them."""
        while self._bytes() > 10 * MIB:
            self._retire()
        self._call()
        if self._pooled:
            buffer = self._queue.allocate(26 * MIB)
            self._pending += [self._queue.fill(buffer, 255), self._queue.free(buffer)]

    def _retire(self):
        tensor = self._live.pop(self._random.randrange(len(self._live)))
        self._queue.barrier().wait(PATIENCE)
        self.results.append(tensor.numpy())
        if self._pooled:
            self._pending.append(self._queue.free(tensor.buffer))


@pytest.mark.parametrize("seed", range(2))
def test_a_seeded_mix_matches_command_by_command_replay(
    tight_daemon, tight, plain_daemon, device, module_files, seed, tmp_path
):
    with shunter.connect(plain_daemon.address) as plain:
        expected = Mix(plain, device, module_files["general"], seed, pooled=False).run(250)
    # On a busy machine the shorter trace can end before the first compaction.
    for seconds in (1, 20):
        with (
            shunter.connect(tight_daemon.address) as client,
            tracing(tight_daemon, tmp_path, seconds) as names,
        ):
            results = Mix(client, device, module_files["general"], seed, pooled=True).run(250)
        for result, reference in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, reference)
        if "compaction" in names:
            break
    assert "compaction" in names
