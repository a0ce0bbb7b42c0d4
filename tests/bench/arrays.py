"""Cubed's programs on Shunter, against the faster of Cubed's own threads and processes executors.

Both sides run the same plan on the same stores, which are in Zarr's default format: Zstandard.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

# As Cubed's executors want, but they set it after NumPy has loaded. Each core gets one task.
os.environ["OMP_NUM_THREADS"] = "1"

import cubed
import numpy as np
import psutil
import shunter
import zarr
from cubed.runtime.create import create_executor
from shunter.cubed import ShunterExecutor

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.support.daemon import Daemon

CORES = len(os.sched_getaffinity(0))
GRID, SMALL_GRID, STEPS_IN_CHUNK = (1, 987, 1920), (1, 247, 480), 10
PARTS = "means", "growth", "matmul"


def say(text):
    print(text, flush=True)


def write_random(path, shape, chunks, seed, digest):
    """Gives `digest(selection, data)` of each chunk, from which the right answer follows."""
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype=np.float64)

    def write(block):
        selection = tuple(slice(i * n, (i + 1) * n) for i, n in zip(block, chunks, strict=True))
        array[selection] = data = np.random.default_rng([seed, *block]).random(chunks)
        return digest(selection, data)

    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(write, np.ndindex(array.cdata_shape)))


class Means:
    """The time means of u², v² and uv."""

    def __init__(self, folder, steps, grid, allowed_mem):
        self.folder, self.allowed_mem = folder, allowed_mem
        shape, chunks = (steps, *grid), (STEPS_IN_CHUNK, *grid)
        u, v = (
            np.concatenate(write_random(folder / name, shape, chunks, seed, self._sample))
            for seed, name in enumerate("uv")
        )
        self.expected = [each.mean(0, keepdims=True) for each in (u * u, v * v, u * v)]

    @staticmethod
    def _sample(selection, data):
        return data[..., ::41, ::43].copy()

    def plan(self, spec):
        u, v = (cubed.from_zarr(self.folder / name, spec=spec) for name in "uv")
        return [cubed.mean(each, axis=0) for each in (u**2, v**2, u * v)]

    def check(self, results):
        for result, expected in zip(results, self.expected, strict=True):
            np.testing.assert_allclose(self._sample(None, result[:][None]), expected, 1e-12)


class Matmul:
    """Checked by its product with a vector."""

    def __init__(self, folder, size):
        self.folder, self.allowed_mem = folder, "2GB"
        self.vector = self.expected = np.random.default_rng(0).random(size)
        for seed, name in enumerate("ba"):
            shape, chunks = (size, size), (size // 4, size // 4)
            self.expected = self._add(write_random(folder / name, shape, chunks, seed, self._times))

    def _times(self, selection, data, vector=None):
        return selection[0], data @ (self.expected if vector is None else vector)[selection[1]]

    def _add(self, parts):
        total = np.zeros_like(self.vector)
        for rows, part in parts:
            total[rows] += part
        return total

    def plan(self, spec):
        a, b = (cubed.from_zarr(self.folder / name, spec=spec) for name in "ab")
        return [a @ b]

    def check(self, results):
        (result,) = results
        side = result.chunks[0]
        pieces = [tuple(slice(i * side, (i + 1) * side) for i in at) for at in np.ndindex(4, 4)]
        with ThreadPoolExecutor(CORES) as pool:
            parts = pool.map(lambda piece: self._times(piece, result[piece], self.vector), pieces)
            np.testing.assert_allclose(self._add(parts), self.expected, 1e-11)


def seconds(workload, executor):
    """From Zarr to Zarr."""
    scratch = Path(tempfile.mkdtemp(dir=workload.folder))
    results = workload.plan(cubed.Spec(str(scratch), allowed_mem=workload.allowed_mem))
    paths = [scratch / f"result-{number}" for number in range(len(results))]
    start = time.perf_counter()
    cubed.store(results, paths, executor=executor)
    taken = time.perf_counter() - start
    workload.check([zarr.open_array(path) for path in paths])
    shutil.rmtree(scratch)
    return taken


def race(label, workload, address, device, turns, target):
    """Gives the speedup, and the seconds that compiling took."""
    say(f"{label}, on {device} with {CORES} cores")
    ours = ShunterExecutor(address, device=device)
    first = seconds(workload, ours)
    summary = ours.summary
    assert {route.where for route in summary.tasks} <= {device, "copy"}, str(summary)
    say(
        f"  first run {first:.2f} s, compiling {summary.compiled_kernels} kernels "
        f"in {summary.compile_seconds:.2f} s"
    )
    theirs = {
        name: create_executor(name, {"max_workers": CORES}) for name in ("threads", "processes")
    }
    times = {}
    for _ in range(turns):
        for name, executor in {"Shunter": ours, **theirs}.items():
            times.setdefault(name, []).append(seconds(workload, executor))
            say(f"  {name:<10}{times[name][-1]:8.2f} s")
    medians = {name: statistics.median(each) for name, each in times.items()}
    speedup = min(medians[name] for name in theirs) / medians["Shunter"]
    say(f"  {speedup:.2f} times as fast; the target is {target}")
    return speedup, summary.compile_seconds


def peak_and_seconds(workload, address, daemon_pid, turns):
    """The peak is of this process and the daemon's together, with shared pages counted once."""
    daemon = psutil.Process(daemon_pid)
    processes, done, peak = [psutil.Process(), daemon, *daemon.children(True)], threading.Event(), 0

    def watch():
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, sum(each.memory_full_info().pss for each in processes))

    executor = ShunterExecutor(address, device="cpu:0", max_workers=2)
    seconds(workload, executor)
    taken = statistics.median(seconds(workload, executor) for _ in range(turns))
    # Apart from the timed runs, which watching would slow.
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        seconds(workload, executor)
    finally:
        done.set()
        watcher.join()
    return peak, taken


def growth(folder, daemon, turns):
    """Resident chunks grow until they meet the limit, so both sizes must be well past it."""
    say("Quadratic means with ten times the data, on cpu:0, with two tasks of 100 MB")
    figures = []
    for steps in (400, 4000):
        workload = Means(folder / str(steps), steps, SMALL_GRID, "100MB")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures.append(
                pool.submit(peak_and_seconds, workload, daemon.address, daemon.pid, turns).result()
            )
        say(f"  t = {steps:<6}{figures[-1][0] / 1e6:8.0f} MB{figures[-1][1]:8.2f} s")
        shutil.rmtree(workload.folder)
    memory, taken = (large / small for small, large in zip(*figures, strict=True))
    say(f"  {memory:.2f} times the memory (target 1.1), {taken:.2f} times the time (target 11)")
    return {"growth_memory": memory, "growth_time": taken}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100, help="t, for the means: a multiple of 10")
    parser.add_argument("--size", type=int, help="of the matrices: 16384, or 2048 with no GPU")
    arguments = parser.parse_args()
    parts, turns, figures = arguments.only or PARTS, arguments.turns, {}
    with tempfile.TemporaryDirectory() as name, Daemon(Path(name) / "daemon") as daemon:
        folder = Path(name)
        os.environ["SHUNTER_COMPILE_CACHE"] = str(folder / "cache")
        with shunter.connect(daemon.address) as client:
            why_no_gpu = client.missing_devices().get("cuda")
        if "means" in parts:
            workload = Means(folder / "means", arguments.steps, GRID, "2GB")
            label = f"Quadratic means of {(arguments.steps, *GRID)}"
            result = race(label, workload, daemon.address, "cpu:0", turns, 1.5)
            figures["means_speedup"], figures["means_compile_seconds"] = result
            shutil.rmtree(workload.folder)
        if "growth" in parts:
            figures |= growth(folder, daemon, turns)
        if "matmul" in parts:
            size = arguments.size or (2048 if why_no_gpu else 16384)
            device, target = (
                ("cpu:0", f"for a GPU, and {why_no_gpu}") if why_no_gpu else ("cuda:0", 4)
            )
            workload = Matmul(folder / "matmul", size)
            result = race(f"A matmul of {size}²", workload, daemon.address, device, turns, target)
            key = "matmul_cpu" if why_no_gpu else "matmul"
            figures[f"{key}_speedup"], figures[f"{key}_compile_seconds"] = result
    print(json.dumps({key: round(value, 3) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
