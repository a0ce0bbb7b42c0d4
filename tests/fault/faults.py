"""Modules that cause faults or stand by, and a daemon to run them in."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shunter
from numpy.typing import NDArray

from tests.conformance.manifests import dimensions, dispatch, entry, gives, program, takes, write
from tests.support.daemon import Daemon, eventually
from tests.support.modules import pack

# Seconds after which a wait that should end counts as a hang.
PATIENCE = 60

X = np.arange(64, dtype=np.float32)
WEIGHT = (np.arange(64 * 64) % 7).astype(np.float32).reshape(64, 64)

# Each hang ends by itself, so that no card is left stuck if the watchdog fails.
_C = """
#include <shunter/abi.h>
#include <time.h>

SHUNTER_KERNEL(segfault) {
  *(volatile int*)0 = 1;
  return 0;
}

SHUNTER_KERNEL(nothing) { return 0; }

SHUNTER_KERNEL(linger) {
  const uint32_t milliseconds = *(const uint32_t*)call->arguments[0].buffer.data;
  volatile uint32_t* y = call->arguments[1].buffer.data;
  *y = 1;
  nanosleep(&(struct timespec){milliseconds / 1000, milliseconds % 1000 * 1000000}, 0);
  *y = 2;
  return 0;
}
"""

_CUDA = """
__device__ unsigned long long Nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// With no time to spend, it stores to an address that nothing is mapped at.
extern "C" __global__ void linger(const unsigned* milliseconds, volatile unsigned* y) {
  if (*milliseconds == 0) *reinterpret_cast<volatile unsigned*>(8 + 8ull * y[0]) = 1;
  const unsigned long long end = Nanoseconds() + *milliseconds * 1000000ull;
  *y = 1;
  while (Nanoseconds() < end) {}
  *y = 2;
}
"""

# It has no clock, so its input counts passes.
_GLSL = """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer In { uint passes; };
layout(binding = 1) writeonly buffer Out { uint y; };

#define STEP state = (state ^ (state >> 13)) * 1664525u + 1u;
#define FOUR_STEPS STEP STEP STEP STEP

void main() {
  uint state = gl_GlobalInvocationID.x;
  for (uint left = passes; left > 0; --left) { FOUR_STEPS FOUR_STEPS FOUR_STEPS FOUR_STEPS }
  y = state;
}
"""

_SOURCES = {"cpu": "kernels.c", "cuda": "linger.cu", "vulkan": "linger.comp"}
_FILES = {"kernels.c": _C, "linger.cu": _CUDA, "linger.comp": _GLSL, "weight.npy": WEIGHT}


def _kernel(name: str, file: str) -> str:
    return f'kernels {{ name: "{name}" code {{ data {{ file: "{file}" }} }} }}'


def _copy(source: str, destination: str) -> str:
    return (
        f'commands {{ copy {{ from {{ buffer: "{source}" }} to {{ buffer: "{destination}" }} }} }}'
    )


def _linger(name: str, target: str, grid: Sequence[object], *more: str) -> str:
    command = dispatch("linger", grid, 'read { buffer: "time" }', write("y"))
    parameters = dimensions("n", 65535), takes("time", "U32"), gives("y", "U32", [])
    return entry(name, *parameters, *more[:1], program(*more[1:], command, targets=[target]))


def pack_guilty(directory: Path, target: str = "cpu", name: str = "guilty") -> Path:
    """Each entry point takes `time`, a u32[n], and gives `y`, a u32.

    `linger` runs n workgroups for time[0] milliseconds, or passes on Vulkan; on CUDA, 0 makes it
    fault. `segfault` does so in a plug-in, and `lose` loses the stand-in for a Vulkan card. On a
    CPU, `stateful` and `hosted` linger with a state and after a host call.
    """
    parameters = dimensions("n", 65535), takes("time", "U32"), gives("y", "U32", [])
    host_call = 'commands { host_call { plugin: "%s" write { buffer: "y" type: U32 } } }'
    parts = [
        f'name: "{name}"',
        _kernel("segfault", "kernels.c"),
        _kernel("linger", _SOURCES[target]),
        _linger("linger", target, ["n"]),
        entry("segfault", *parameters, program(host_call % "segfault", targets=[target])),
    ]
    if target == "vulkan":
        parts.append(_linger("lose", target, [1, 1, 13]))
    if target == "cpu":
        state = 'outputs { name: "kept" type: U32 state: true }'
        crash = dispatch("segfault", [1], write("y"))
        parts += [
            _kernel("nothing", "kernels.c"),
            entry("crash", *parameters, program(crash, targets=[target])),
            _linger(
                "stateful", target, ["n"], state, 'commands { fill { to { buffer: "kept" } } }'
            ),
            _linger("hosted", target, ["n"], "", host_call % "nothing"),
        ]
    return pack(directory, "\n".join(parts), _FILES)


def pack_crasher(directory: Path) -> Path:
    """As `crash` above, by itself, and with a `y` of one element."""
    parameters = dimensions("n", 65535), takes("time", "U32"), gives("y", "U32", [1])
    crash = program(dispatch("segfault", [1], write("y")), targets=["cpu"])
    parts = 'name: "crasher"', _kernel("segfault", "kernels.c"), entry("crash", *parameters, crash)
    return pack(directory, "\n".join(parts), _FILES)


def pack_lingerer(directory: Path, hosted: bool) -> Path:
    """As `linger` or `hosted` above, by itself, and under one name."""
    host_call = 'commands { host_call { plugin: "nothing" write { buffer: "y" type: U32 } } }'
    kernels = _kernel("linger", "kernels.c"), _kernel("nothing", "kernels.c")
    linger = _linger("linger", "cpu", ["n"], "", host_call * hosted)
    return pack(directory, "\n".join(['name: "lingerer"', *kernels, linger]), _FILES)


def pack_innocent(directory: Path) -> Path:
    """`forward` gives back `x` and its weight. `product` multiplies them, in a library's code."""
    shapes = {"a": ("x", [1, 64]), "b": ("weight", [64, 64]), "out": ("y", [1, 64])}
    views = " ".join(
        f'{role} {{ buffer: "{buffer}" type: F32 shape: ["{rows}", "{columns}"] }}'
        for role, (buffer, (rows, columns)) in shapes.items()
    )
    vectors = takes("x", shape=[64]), gives("y", shape=[64])
    parts = [
        'name: "innocent" weights { name: "weight" data { file: "weight.npy" } }',
        entry(
            "forward",
            *vectors,
            gives("w", shape=[64, 64]),
            program(_copy("x", "y"), _copy("weight", "w")),
        ),
        entry("product", *vectors, program(f"commands {{ gemm {{ {views} }} }}")),
    ]
    return pack(directory, "\n".join(parts), _FILES)


def check_innocent(model: shunter.Model, x: NDArray[np.float32] = X) -> None:
    outputs = model.using(timeout=PATIENCE).invoke({"x": x})
    np.testing.assert_array_equal(outputs["y"], x)
    np.testing.assert_array_equal(outputs["w"], WEIGHT)


def milliseconds(count: int) -> NDArray[np.uint32]:
    return np.array([count], np.uint32)


class Victim:
    """One of a daemon's devices, seen through a client."""

    def __init__(self, daemon: Daemon, client: shunter.Daemon, name: str = "cpu:0") -> None:
        self.daemon, self.client, self.name = daemon, client, name

    def describe(self) -> shunter.Device:
        return next(device for device in self.client.devices() if device.name == self.name)

    def metric(self, name: str) -> float:
        return self.daemon.metrics()[f'shunter_{name}{{device="{self.name}"}}']

    def await_work(self, count: int = 1) -> None:
        eventually(lambda: self.metric("pending_requests") >= count)

    def await_idle(self) -> None:
        eventually(lambda: self.metric("pending_requests") == 0)

    def await_restarts(self, count: int) -> None:
        eventually(lambda: self.metric("worker_restarts_total") >= count)
        assert self.metric("worker_restarts_total") == count

    def kill(self) -> None:
        pid = self.describe().worker_pid
        assert pid != 0, "it has no worker"
        os.kill(pid, signal.SIGKILL)

    def replace_worker(self) -> None:
        before = self.metric("worker_restarts_total")
        self.kill()
        self.await_restarts(int(before) + 1)

    def await_spare(self) -> int:
        """The process that stands by to be its next worker."""
        pid = 0

        def find() -> bool:
            nonlocal pid
            said = self.daemon.log.rpartition(f"{self.name} has a new worker")[2]
            for line in said.splitlines():
                if self.name in line and "stands by as process" in line:
                    pid = int(line.rpartition(" ")[2])
            return pid != 0

        eventually(find)
        return pid
