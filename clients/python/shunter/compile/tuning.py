"""Chooses a generated kernel's block sizes by timing them on this machine's GPU."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .generated import GeneratedKernel, Variant

_LAUNCHES = 16
_ROUNDS = 5
# Another variant must beat Inductor's choice by this factor, which is more than the noise.
_MARGIN = 0.97


def fastest(
    kernel: GeneratedKernel, capability: int, numbers: Mapping[str, int], sizes: Mapping[str, int]
) -> Variant:
    """`numbers` holds the scalar arguments, and `sizes` the bytes behind each pointer."""
    variants = kernel.variants()
    # On made-up data, a check on indices could fail and take the CUDA context with it.
    if len(variants) == 1 or "device_assert" in kernel.source or "ws_ptr" in sizes:
        return variants[0]
    if sum(sizes.values()) > torch.cuda.mem_get_info()[0] // 2:
        return variants[0]
    forms = [kernel.kernel(variant, capability, frozenset()) for variant in variants]
    with ThreadPoolExecutor() as pool:
        binaries = list(pool.map(lambda form: form.compile(capability), forms))
    buffers = {n: torch.zeros(size, dtype=torch.uint8, device="cuda") for n, size in sizes.items()}
    arguments = [buffers.get(name, numbers.get(name)) for name in kernel.signature]
    times = [
        _time(binary[tuple(kernel.grid(variant, numbers))], arguments)
        for variant, binary in zip(variants, binaries, strict=True)
    ]
    times[0] *= _MARGIN
    return variants[times.index(min(times))]


def _time(launch: Any, arguments: list[Any]) -> float:
    """Within a graph, which is how the daemon will run it."""
    launch(*arguments)
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")
        for _ in range(_LAUNCHES):
            launch(*arguments)
        graph.capture_end()
    best = math.inf
    for _ in range(_ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first replay keeps the device busy while the second is submitted.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        best = min(best, start.elapsed_time(end))
    return best
