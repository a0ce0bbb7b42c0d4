"""The processes of `./dev bench sharing`, and those of them that are Shunter's clients."""

import collections
import contextlib
import multiprocessing.connection
import time

import shunter

# Seconds for any one step, compilation too.
PATIENCE = 300
CONTEXT = multiprocessing.get_context("spawn")


class Fleet(contextlib.AbstractContextManager):
    """A process for each of `arguments`, which makes a `kind` of them and runs its methods."""

    def __init__(self, kind, arguments):
        self._pipes, self._processes = [], []
        for each in arguments:
            ours, theirs = CONTEXT.Pipe()
            self._pipes.append(ours)
            self._processes.append(CONTEXT.Process(target=_obey, args=(theirs, kind, each)))
            self._processes[-1].start()
            theirs.close()
        self.pids = [process.pid for process in self._processes]

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()

    def call(self, method, *arguments):
        """On all of them at once."""
        results = {}
        for pipe in self._pipes:
            pipe.send((method, arguments))
        # In any order, so that one's death is seen at once.
        while owing := [pipe for pipe in self._pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(owing, PATIENCE)
            if not ready:
                raise TimeoutError(f"{method} has hung")
            results |= {pipe: pipe.recv() for pipe in ready}
        return [results[pipe] for pipe in self._pipes]

    def rate(self, seconds, depth):
        """Calls a second in all, from their common start until the last has ended."""
        start = time.monotonic() + 0.05
        counts, ends = zip(*self.call("run", start, start + seconds, depth), strict=True)
        return sum(counts) / (max(ends) - start)


def _obey(pipe, kind, arguments):
    member = kind(*arguments)
    while True:
        method, given = pipe.recv()
        pipe.send(getattr(member, method)(*given))


class Member:
    """A subclass has `begin`, which starts a call and gives what waits for it, and `take_result`,
    which gives the last output and spoils it."""

    def run(self, start, end, depth):
        time.sleep(max(start - time.monotonic(), 0))
        count, pending = 0, collections.deque()
        while time.monotonic() < end:
            pending.append(self.begin())
            count += 1
            if len(pending) == depth:
                pending.popleft()()
        for wait in pending:
            wait()
        return count, time.monotonic()


class Client(Member):
    """Its input stays on the device, as the baseline's does."""

    def __init__(self, address, name, given):
        self._client = shunter.connect(address)
        device = self._client.devices()[0].name
        self._model, self._queue = self._client.model(name), self._client.queue(device)
        (output,) = self._model.signature.outputs
        self._inputs = [self._client.upload(device, given)]
        self._outputs = [self._client.zeros(device, [1, int(output.shape[1])], output.dtype)]

    def begin(self):
        return self._queue.call(self._model, self._inputs, self._outputs).wait

    def take_result(self):
        result = self._outputs[0].numpy()
        self._queue.fill(self._outputs[0].buffer, 0).wait()
        return result
