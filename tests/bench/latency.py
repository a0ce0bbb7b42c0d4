"""A small kernel called from another process, against launching it in process."""

import json
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.bench.metrics_cost import measure_metrics
from tests.bench.rig import ELEMENTS, compare, output_of, percentiles, print_row, run, take_turns
from tests.support.processes import cpu_seconds

CALLS = 20_000
HOPS = 2_000
CHAINS = 20
IDLE_SECONDS = 3


def from_python(rig, model, device):
    queue, data = rig.client.queue(device), rig.client.zeros(device, [ELEMENTS], np.float32)
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        queue.call(model, [], [data]).wait()
        times.append((time.perf_counter() - start) * 1e6)
    if np.any(data.numpy() != CALLS):
        sys.exit(f"the kernel gave the wrong sums: {data.numpy()}")
    return percentiles(times[CALLS // 10 :])


def sides(rig, device):
    """A call from C++ and from Python, and a hop."""
    name = device.replace(":", "")
    model = rig.load_steps(device, name)

    def from_cpp(mode, count, size):
        words = mode, rig.daemon.address, device, name, count, size
        return json.loads(output_of("shunter-bench-client", *words))

    return (
        lambda: from_cpp("launch", CALLS, 1),
        lambda: from_python(rig, model, device),
        lambda: from_cpp("hop", CHAINS, HOPS),
    )


def idle_percent(rig):
    """Of one core, for the front and its workers, with a client that has had work on each."""
    processes = [rig.daemon.pid, *(device.worker_pid for device in rig.client.devices())]
    time.sleep(0.5)
    before = sum(map(cpu_seconds, processes))
    time.sleep(IDLE_SECONDS)
    percent = 100 * (sum(map(cpu_seconds, processes)) - before) / IDLE_SECONDS
    print_row("idle daemon, of one core", f"{percent:.2f} %", "-", "-", "1 %")
    return percent


def measure(rig):
    figures = measure_calls(rig) | {"idle_core_percent": idle_percent(rig)}
    for device in ["cpu:0", *([rig.gpu.name] if rig.gpu else [])]:
        figures |= measure_metrics(rig.directory, device)
    return figures


def measure_calls(rig):
    figures = {}
    labels = ("submit and wait, C++", "submit and wait, Python", "hop between queues")
    keys = ("call", "python_call", "hop")
    for label, key, times in zip(labels, keys, take_turns(*sides(rig, "cpu:0")), strict=True):
        print_row(f"CPU: {label}, p50", f"{times['p50']:.2f} us", "-", "-", "-")
        figures[f"cpu_{key}_us"] = times["p50"]
    if not rig.gpu:
        print(f"left out the GPU, and so every baseline: {rig.why_no_gpu}")
        return figures

    call, python, hop, launch, event = take_turns(
        *sides(rig, rig.gpu.name),
        lambda: rig.bare_cuda("launch", CALLS),
        lambda: rig.bare_cuda("hop", CHAINS, HOPS),
    )
    label = "GPU: submit and wait, C++ / launch and sync"
    figures["call_time_vs_launch"] = compare(f"{label}, p50", call["p50"], launch["p50"], "1.30")
    figures["call_p99_vs_launch"] = compare(f"{label}, p99", call["p99"], launch["p99"])
    compare("GPU: submit and wait, Python / C++, p50", python["p50"], call["p50"], "+10 us")
    figures["python_adds_us"] = python["p50"] - call["p50"]
    label = "GPU: hop between queues / event hop"
    figures["hop_time_vs_event"] = compare(label, hop["p50"], event["p50"], "1.30")
    return figures


if __name__ == "__main__":
    run(measure)
