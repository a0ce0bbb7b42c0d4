"""Shared buffers: a call costs the same whatever their size, and uploads run at the bus's speed."""

import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.bench.rig import ELEMENTS, compare, percentiles, run, take_turns

SMALL, LARGE = 4 << 10, 256 << 20
CALLS = 100
ROUNDS = 100
UPLOADS = 20


def timed(call, count):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def large_against_small(rig, device):
    queue, sides = rig.client.queue(device), []
    for size in (LARGE, SMALL):
        model = rig.load_steps(device, f"touch{size}", size=str(size // 4))
        tensor = rig.client.zeros(device, [size // 4], np.float32)
        tensor.__dlpack_device__()  # Maps it into this process.
        sides.append((model, tensor, []))
    for _ in range(ROUNDS):
        for model, tensor, times in sides:
            times += timed(lambda: queue.call(model, [], [tensor]).wait(), CALLS)  # noqa: B023
    for _, tensor, _ in sides:
        first = tensor.buffer.view(np.float32, [ELEMENTS])
        if np.any(
            (np.from_dlpack(first) if device == "cpu:0" else first.numpy()) != ROUNDS * CALLS
        ):
            sys.exit("the kernel gave the wrong sums")
    large, small = (percentiles(times)["p50"] for _, _, times in sides)
    return compare(f"{device}: a call with 256 MiB shared / with 4 KiB", large, small, "1.20")


def uploads(rig):
    device = rig.gpu.name
    queue, target = rig.client.queue(device), rig.client.buffer(device, LARGE)
    pinned = rig.client.buffer(device, LARGE, host=True)
    data = np.frombuffer(np.random.default_rng(0).bytes(LARGE), np.uint8)
    np.from_dlpack(pinned.view(np.uint8, [LARGE]))[:] = data

    def side(upload):
        queue.fill(target, 0).wait()
        times = percentiles(timed(upload, UPLOADS))
        if not np.array_equal(target.read(), data):
            sys.exit("the upload gave the wrong bytes")
        return times

    copied, written, bare = (
        LARGE / times["p50"] / 1e3
        for times in take_turns(
            lambda: side(lambda: queue.copy(pinned, target).wait()),
            lambda: side(lambda: target.write(data)),
            lambda: rig.bare_cuda("upload", UPLOADS, LARGE),
        )
    )
    label = "upload from {} / pinned cudaMemcpy"
    return {
        "upload_rate_vs_pinned": compare(
            label.format("a host buffer"), copied, bare, "0.90", "GB/s"
        ),
        "write_rate_vs_pinned": compare(label.format("any memory"), written, bare, "-", "GB/s"),
    }


def measure(rig):
    devices = ["cpu:0", rig.gpu.name] if rig.gpu else ["cpu:0"]
    figures = {"large_time_vs_small": max(large_against_small(rig, name) for name in devices)}
    if rig.gpu:
        return figures | uploads(rig)
    print(f"left out the GPU: {rig.why_no_gpu}")
    return figures


if __name__ == "__main__":
    run(measure)
