"""Two one-core CPU devices against one: replicas of a module, and a pipeline of two stages."""

import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import shunter

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.bench.rig import compare, print_row
from tests.support.daemon import Daemon
from tests.support.modules import pack

ELEMENTS = 1 << 16
ROUNDS = 96
ITEMS = 100
CALLERS = 4
# Buffers between the stages.
DEPTH = 3
TURNS = 5
MULTIPLIER = 2654435761

# Each round needs the one before, so a stage is arithmetic that no compiler can shorten.
KERNEL = f"""
#include <shunter/abi.h>
SHUNTER_KERNEL(stir) {{
  const uint32_t* x = call->arguments[0].buffer.data;
  uint32_t* y = call->arguments[1].buffer.data;
  for (int i = 0; i < {ELEMENTS}; ++i) {{
    uint32_t value = x[i];
    for (int round = 0; round < {ROUNDS}; ++round) value = (value ^ value >> 15) * {MULTIPLIER}u;
    y[i] = value;
  }}
  return 0;
}}"""
MANIFEST = f"""
name: "stir"
kernels {{ name: "stir" code {{ data {{ file: "stir.c" }} }} }}
entry_points {{
  name: "forward"
  inputs {{ name: "x" type: U32 shape: "{ELEMENTS}" }}
  outputs {{ name: "y" type: U32 shape: "{ELEMENTS}" }}
  programs {{ targets: "cpu" commands {{ dispatch {{ kernel: "stir" grid: "1"
    arguments {{ read {{ buffer: "x" }} }} arguments {{ write {{ buffer: "y" }} }} }} }} }}
}}"""


def stir(values):
    for _ in range(ROUNDS):
        values = (values ^ values >> 15) * np.uint32(MULTIPLIER)
    return values


def replicas(client, model, inputs):
    """Calls that name no device. Gives the seconds that they take, and their outputs."""
    with ThreadPoolExecutor(CALLERS) as pool:
        start = time.perf_counter()
        outputs = list(pool.map(model, inputs))
        return time.perf_counter() - start, outputs


def pipeline(client, model, inputs):
    """Each item is stirred twice. With one device there is no copy between the stages."""
    first, second = client.devices()[0].name, client.devices()[-1].name

    def tensors(device, count):
        return [client.zeros(device, [ELEMENTS], np.uint32) for _ in range(count)]

    sources, results = [client.upload(first, x) for x in inputs], tensors(second, len(inputs))
    near = tensors(first, DEPTH)
    far = near if first == second else tensors(second, DEPTH)
    producer, mover, consumer = (client.queue(device) for device in (first, second, second))
    made, used = client.timeline(), client.timeline()
    moved = made if far is near else client.timeline()
    start = time.perf_counter()
    for item, (source, result) in enumerate(zip(sources, results, strict=True)):
        slot, free, done = item % DEPTH, max(item + 1 - DEPTH, 0), item + 1
        emptied = used if far is near else moved
        producer.call(model, [source], [near[slot]], wait=[(emptied, free)], signal=[(made, done)])
        if far is not near:
            waits = [(made, done), (used, free)]
            mover.copy(near[slot].buffer, far[slot].buffer, wait=waits, signal=[(moved, done)])
        consumer.call(model, [far[slot]], [result], wait=[(moved, done)], signal=[(used, done)])
    used.wait(len(inputs))
    return time.perf_counter() - start, [result.numpy() for result in results]


def measure(case, sides, inputs, expected):
    """Items a second on each side: the median over its turns, after one to warm up."""
    rates = [[] for _ in sides]
    for _ in range(TURNS + 1):
        for side, own in zip(sides, rates, strict=True):
            seconds, outputs = case(*side, inputs)
            if not np.array_equal(outputs, expected):
                sys.exit(f"{case.__name__} gave wrong outputs")
            own.append(len(inputs) / seconds)
    return [statistics.median(own[1:]) for own in rates]


def main():
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("this benchmark needs two cores")
    inputs = np.random.default_rng(0).integers(1 << 32, size=(ITEMS, ELEMENTS), dtype=np.uint32)
    once = np.array([stir(x) for x in inputs])
    twice = np.array([stir(x) for x in once])
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        module, sides = pack(directory, MANIFEST, {"stir.c": KERNEL}), []
        for name, devices in (("two", "cpu@0,cpu@1"), ("one", "cpu@0")):
            daemon = stack.enter_context(Daemon(directory / name, ["--devices", devices]))
            client = stack.enter_context(shunter.connect(daemon.address))
            sides.append((client, client.load(module)))
        print_row("", "two devices", "one device", "ratio", "target")
        figures = {
            key: compare(label, *measure(case, sides, inputs, expected), "1.80", "/s")
            for key, label, case, expected in (
                ("replica_speedup", f"replicas: calls from {CALLERS} threads", replicas, once),
                ("pipeline_speedup", "a pipeline of two equal stages: items", pipeline, twice),
            )
        }
    figures["two_device_speedup"] = min(figures.values())
    print(json.dumps({key: round(value, 3) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
