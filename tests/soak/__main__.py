"""Many clients, overload, eviction, cancellations, and killed clients and workers, for minutes.

It fails on a hang, a wrong answer, an error that nothing explains, or memory that grows. The seed
fixes each process's choices, but not how they interleave.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import shunter

from tests.soak import client, memory
from tests.soak.stage import COUNTS, PATIENCE, Stage
from tests.support.daemon import Daemon, eventually
from tests.support.weighty import MIB, WIDTH, answer, pack_weighty

MODULES = 12
BYTES_PER_CLIENT = 128 * MIB
SECONDS_BETWEEN_CLIENT_KILLS = 2
SECONDS_BETWEEN_WORKER_KILLS = 15
# No worker is killed after this part of the run, so that a leak in one has time to show.
WORKER_KILLS_END = 0.6


class Soak:
    def __init__(self, daemon, observer, stage, context, seed):
        self._daemon, self._observer, self._stage, self._context = daemon, observer, stage, context
        self._random = random.Random(seed)
        self._clients = [self._start(number) for number in range(len(stage.heartbeats))]
        self._watches = {name: memory.Watch(name) for name in ("the front", *stage.devices)}
        self.killed_clients = self.killed_workers = 0

    def close(self):
        for process in self._clients:
            process.kill()
            process.join()

    def _start(self, number):
        self._stage.beat(number)
        arguments = self._stage, number, self._random.getrandbits(32)
        process = self._context.Process(target=client.run, args=arguments)
        process.start()
        return process

    def _worker_of(self, name):
        device = next(each for each in self._observer.devices() if each.name == name)
        return device.worker_pid if device.ready else None

    def _kill_client(self):
        number = self._random.randrange(len(self._clients))
        self._clients[number].kill()
        self._clients[number].join()
        if self._clients[number].exitcode != -signal.SIGKILL:
            sys.exit(f"client {number} has failed")
        self._clients[number] = self._start(number)
        self.killed_clients += 1

    def _kill_worker(self):
        place = self._random.randrange(len(self._stage.devices))
        name = self._stage.devices[place]
        old = self._worker_of(name)
        self._stage.recovered[place] = math.inf
        os.kill(old, signal.SIGKILL)
        eventually(lambda: self._worker_of(name) not in (None, old), PATIENCE)
        self._stage.recovered[place] = time.monotonic()
        self.killed_workers += 1

    def _look(self):
        for number, process in enumerate(self._clients):
            if process.exitcode is not None:
                sys.exit(f"client {number} has failed")
            if time.monotonic() > self._stage.heartbeats[number] + 2 * PATIENCE:
                sys.exit(f"client {number} has hung")
        self._watches["the front"].sample(self._daemon.pid)
        for name in self._stage.devices:
            self._watches[name].sample(self._worker_of(name))

    def run(self, seconds):
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < seconds:
            self._look()
            if elapsed > (self.killed_clients + 1) * SECONDS_BETWEEN_CLIENT_KILLS:
                self._kill_client()
            next_kill = (self.killed_workers + 1) * SECONDS_BETWEEN_WORKER_KILLS
            if next_kill < elapsed < seconds * WORKER_KILLS_END:
                self._kill_worker()
                print(f"{elapsed:4.0f} s: {self._stage.totals()}", flush=True)
            time.sleep(0.25)
        self._stage.stopping.value = True
        for number, process in enumerate(self._clients):
            process.join(2 * PATIENCE)
            if process.exitcode != 0:
                sys.exit(f"client {number} has {'hung' if process.is_alive() else 'failed'}")
        return [line for watch in self._watches.values() for line in watch.judge()]


def total(daemon, name):
    return sum(value for key, value in daemon.metrics().items() if key.startswith(name))


def check_at_rest(daemon, observer, stage):
    """Nothing of the clients' is left, and every module still answers."""
    for name in ("shunter_handles", "shunter_pending_requests", "shunter_buffer_bytes"):
        eventually(lambda: total(daemon, name) == 0)  # noqa: B023
    eventually(lambda: total(daemon, "shunter_modules") == MODULES)
    x = np.arange(WIDTH, dtype=np.float32)
    for device in stage.devices:
        for number in range(MODULES):
            y = observer.model(f"weighty{number}").using(device=device, timeout=PATIENCE)(x)
            np.testing.assert_array_equal(y, answer(number, stage.module_bytes, x))


def soak(options, directory, stack):
    clients = min(options.clients, memory.available_bytes() // BYTES_PER_CLIENT)
    # A CUDA device rounds each client's buffer up to 2 MiB.
    has_cuda = "cuda" in options.devices and Path("/dev/nvidiactl").exists()
    budget, max_unfinished = (64 + 8 * clients * has_cuda) * MIB, 4 * clients
    size = budget // 6 // 4096 * 4096
    flags = [
        "--log-level",
        "warning",
        "--memory-budget",
        str(budget),
        "--max-unfinished",
        str(max_unfinished),
    ]
    daemon = stack.enter_context(Daemon(directory, [*flags, "--devices", options.devices]))
    observer = stack.enter_context(shunter.connect(daemon.address))
    for number in range(MODULES):
        observer.load(pack_weighty(directory, number, size), name=f"weighty{number}")
    devices = [device.name for device in observer.devices()]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([client.__name__])
    stage = Stage(
        address=daemon.address,
        devices=devices,
        max_unfinished=max_unfinished,
        modules=MODULES,
        module_bytes=size,
        spare=(pack_weighty(directory, MODULES, MIB), MODULES, MIB),
        heartbeats=context.RawArray("d", clients),
        counts=context.RawArray("q", clients * len(COUNTS)),
        recovered=context.RawArray("d", len(devices)),
        stopping=context.RawValue("b", False),
    )
    print(f"{clients} clients on {', '.join(devices)}, with seed {options.seed}", flush=True)
    run = stack.enter_context(
        contextlib.closing(Soak(daemon, observer, stage, context, options.seed))
    )
    try:
        problems = run.run(options.minutes * 60)
        check_at_rest(daemon, observer, stage)
    except BaseException:
        print(daemon.log[-4000:], file=sys.stderr)
        raise
    seen = stage.totals() | {"evictions": int(total(daemon, "shunter_evictions_total"))}
    seen |= {"killed_clients": run.killed_clients, "killed_workers": run.killed_workers}
    print(seen)
    if (restarts := total(daemon, "shunter_worker_restarts_total")) != run.killed_workers:
        problems.append(f"{restarts:.0f} workers died, and only {run.killed_workers} were killed")
    # Every call that a death met may have been retried.
    del seen["lost_to_deaths"]
    return problems + [f"the run had no {name}" for name, count in seen.items() if count == 0]


def main():
    parser = argparse.ArgumentParser(prog="./dev test soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--devices", default="cpu,vulkan,cuda", help="as shunterd's")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.minutes < 0.5 or options.clients < 2:
        parser.error("it takes at least half a minute and two clients")
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        problems = soak(options, Path(directory), stack)
    if problems:
        sys.exit("\n".join(["The soak has failed:", *problems]))
    print("The soak has passed.")


if __name__ == "__main__":
    main()
