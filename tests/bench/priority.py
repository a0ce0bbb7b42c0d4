"""Urgent calls beside a background that saturates the device, against the same calls alone.

Each has a process of its own. Urgent calls come at seeded random times, whatever has become of
earlier ones, and a latency runs from the time at which its call was due. Arguments choose among
`cuda` and `cpu`.

Between such calls an idle worker goes to sleep, which a busy one does not. So `awake` is the p99 of
calls made alone and back to back, and `strict` is the ratio against the lower of the two p99s.

`kept` is the background's rate beside the urgent calls, over its full rate in the time that they
leave. `unopposed` is its rate before there has been any urgent call, over its full rate.
"""

import collections
import contextlib
import dataclasses
import gc
import importlib.util
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import shunter

from tests.bench import priority_models
from tests.bench.rig import TURNS, percentiles, showing_trouble
from tests.support.daemon import Daemon

# The part of the device's time that the urgent calls need.
URGENT_LOAD = 0.2
BACKGROUND_DEPTH = 3
PATIENCE = 15
# Of each turn, alone and again beside the background.
TURN_SECONDS = {"cuda": 0.7, "cpu": 3}


@dataclasses.dataclass
class Setting:
    key: str
    label: str
    args: tuple[str, ...] = ()
    yield_microseconds: int | None = None


ON = Setting("", "priorities")
OFF = Setting("no_priorities_", "--no-priorities", ("--no-priorities",))
# A failure of one of these is reported, and the rest go on.
CUDA_ALTERNATIVES = (
    Setting("no_yield_", "no yield points", yield_microseconds=0),
    Setting("yield_15_", "yield points 15 us apart", yield_microseconds=15),
    Setting("yield_70_", "yield points 70 us apart", yield_microseconds=70),
    Setting("reserve_12_", "--reserve 12", ("--reserve", "12")),
    Setting("reserve_24_", "--reserve 24, no yield points", ("--reserve", "24"), 0),
)


class Caller:
    """A model bound to tensors on the device."""

    def __init__(self, client, device, case, priority):
        self._case = case
        self._model = client.load(case.path, device=device)
        self._queue = client.queue(device, priority)
        self._input = client.upload(device, case.given)
        (output,) = self._model.signature.outputs
        self._output = client.zeros(device, case.expected.shape, output.dtype)
        # This one loads libraries and chooses algorithms.
        self.call().wait(4 * PATIENCE)
        self.check()

    def call(self):
        return self._queue.call(self._model, [self._input], [self._output])

    def check(self):
        self._case.check(self._output.numpy().astype("float32"))
        self._queue.fill(self._output.buffer, 0).wait(PATIENCE)

    def saturate(self, stop):
        """Keeps the queue full until `stop()`, and gives the calls a second."""
        pending = collections.deque(self.call() for _ in range(BACKGROUND_DEPTH))
        ends = []
        while len(ends) < 2 or not stop():
            pending.popleft().wait(PATIENCE)
            ends.append(time.perf_counter())
            pending.append(self.call())
        for submission in pending:
            submission.wait(PATIENCE)
        self.check()
        return (len(ends) - 1) / (ends[-1] - ends[0])

    def arrive(self, gap, seconds, seed):
        """Gives each call's latency in microseconds."""
        draw, latencies = random.Random(seed), []
        due = time.perf_counter()
        for _ in range(int(seconds / gap)):
            due += gap * draw.uniform(0.5, 1.5)
            # A GPU's calls are too short for a sleep's precision, and a CPU needs its cores.
            while (left := due - time.perf_counter()) > 0:
                if gap > 2e-3:
                    time.sleep(left)
            self.call().wait(PATIENCE)
            latencies.append((time.perf_counter() - due) * 1e6)
        return latencies

    def repeat(self, count):
        """As `arrive`, for calls that each follow the last at once."""
        latencies = []
        for _ in range(count):
            start = time.perf_counter()
            self.call().wait(PATIENCE)
            latencies.append((time.perf_counter() - start) * 1e6)
        return latencies


def after(seconds):
    end = time.perf_counter() + seconds
    return lambda: time.perf_counter() > end


def medians(turns):
    return {key: statistics.median(turn[key] for turn in turns) for key in turns[0]}


def serve_background(pipe, address, device, case):
    with shunter.connect(address) as client:
        caller = Caller(client, device, case, priority=0)
        caller.saturate(after(0.2))
        pipe.send(caller.saturate(after(TURN_SECONDS[device.split(":")[0]])))
        while pipe.recv():
            pipe.send(None)
            rate = caller.saturate(pipe.poll)
            pipe.recv()
            pipe.send(rate)


class Background(contextlib.AbstractContextManager):
    """`alone` is its calls a second before there has been any urgent work."""

    def __init__(self, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipe, other = context.Pipe()
        self._process = context.Process(target=serve_background, args=(other, *arguments))
        self._process.start()
        other.close()
        self.alone = self._pipe.recv()

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

    def beside(self, action):
        """Gives what `action` does, and the background's calls a second meanwhile."""
        self._pipe.send(True)
        self._pipe.recv()
        result = action()
        self._pipe.send(None)
        return result, self._pipe.recv()


class Comparison:
    """The first setting that it measures sets the arrivals, and the background's full rate."""

    def __init__(self, folder, target, cases):
        self._folder, self._target, self._cases = folder, target, cases
        self._gap = self._full_rate = None

    def measure(self, setting):
        """Prints a row, and gives its figures."""
        env = {}
        if setting.yield_microseconds is not None:
            env["SHUNTER_CUDA_YIELD_MICROSECONDS"] = str(setting.yield_microseconds)
        # One folder, so that the daemons share their choices of algorithms.
        (self._folder / "shunterd.log").unlink(missing_ok=True)
        with contextlib.ExitStack() as stack:
            daemon = Daemon(self._folder, setting.args, env, self._target)
            stack.enter_context(showing_trouble(daemon))
            client = stack.enter_context(shunter.connect(daemon.address))
            device = client.devices()[0].name
            background = stack.enter_context(Background(daemon.address, device, self._cases[1]))
            alone, awake, beside, rate = self._take_turns(
                Caller(client, device, self._cases[0], priority=1), background
            )
            ratio = beside["p99"] / alone["p99"]
            strict = beside["p99"] / min(alone["p99"], awake["p99"])
            kept = rate / (self._full_rate * (1 - URGENT_LOAD))
            unopposed = background.alone / self._full_rate
            times = (*alone.values(), awake["p99"], *beside.values())
            print(f"{setting.label:32}{''.join(f'{each:10,.0f}' for each in times)}", end="")
            print(f"{ratio:8.2f}{strict:8.2f}{kept:8.0%}{unopposed:11.0%}", flush=True)
        return {"p99_vs_alone": ratio, "p99_vs_best_alone": strict, "background_kept": kept}

    def _take_turns(self, urgent, background):
        urgent.saturate(after(0.2))
        if self._gap is None:
            self._full_rate, length = background.alone, 1 / urgent.saturate(after(0.5))
            self._gap = length / URGENT_LOAD
            print(f"Urgent: {self._cases[0].description}, {length * 1e3:.3f} ms a call,", end=" ")
            print(f"{1 / self._gap:,.0f} a second.")
            print(
                f"Background: {self._cases[1].description}, {1e3 / self._full_rate:.3f} ms a call."
            )
            print(f"{'us':32}{'alone p50':>10}{'p99':>10}{'awake':>10}{'both p50':>10}", end="")
            print(f"{'p99':>10}{'ratio':>8}{'strict':>8}{'kept':>8}{'unopposed':>11}")
            print(f"{'target':82}{'1.25':>8}{'1.25':>8}{'70%':>8}", flush=True)
        # Scratch and graphs are made for this mix.
        background.beside(lambda: urgent.arrive(self._gap, 0.4, seed=TURNS))
        alone, awake, beside, rates = [], [], [], []
        for turn in range(TURNS):

            def arrive(turn=turn):
                return urgent.arrive(self._gap, TURN_SECONDS[self._target], turn)

            latencies = arrive()
            alone.append(percentiles(latencies))
            awake.append(percentiles(urgent.repeat(len(latencies))))
            urgent.check()
            latencies, rate = background.beside(arrive)
            urgent.check()
            beside.append(percentiles(latencies))
            rates.append(rate)
        return medians(alone), medians(awake), medians(beside), statistics.median(rates)


def compare(folder, target):
    make = priority_models.for_cuda if target == "cuda" else priority_models.for_cpu
    start = time.perf_counter()
    comparison = Comparison(folder / target, target, make(folder))
    print(f"The models took {time.perf_counter() - start:.0f} s to make.", flush=True)
    figures = {}
    for setting in (ON, OFF, *(CUDA_ALTERNATIVES if target == "cuda" else ())):
        try:
            row = comparison.measure(setting)
        except (shunter.Error, RuntimeError, EOFError, OSError) as error:
            if setting in (ON, OFF):
                raise
            print(f"{setting.label}: failed: {error!r}")
            continue
        figures |= {f"{target}_{setting.key}{key}": round(value, 3) for key, value in row.items()}
    return figures


def why_no_cuda(folder):
    if importlib.util.find_spec("torch") is None:
        return "ResNet-50 and BERT-base need requirements/compile.txt and an NVIDIA GPU"
    with Daemon(folder / "probe") as daemon, shunter.connect(daemon.address) as client:
        return client.missing_devices().get("cuda")


def main(targets):
    if unknown := set(targets) - set(TURN_SECONDS):
        sys.exit(f"unknown device {min(unknown)!r}; expected cuda or cpu")
    gc.disable()
    figures = {}
    with tempfile.TemporaryDirectory() as name:
        for target in targets or TURN_SECONDS:
            if reason := target == "cuda" and why_no_cuda(Path(name)):
                print(f"Left out cuda: {reason}.")
                figures["left_out"] = [target]
                continue
            print(f"On {target}:", flush=True)
            figures |= compare(Path(name), target)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1:])
