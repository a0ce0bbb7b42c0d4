"""What the small benchmarks share: a daemon, a one-line kernel, its baselines, and the table."""

import contextlib
import json
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import shunter

from tests.support.daemon import Daemon
from tests.support.modules import pack

ELEMENTS = 32
# The sides take turns this often, so that a change in the machine's state falls on both.
TURNS = 3
MOST_LOG_LINES = 20

_CUDA_KERNEL = 'extern "C" __global__ void step(float* data) { data[threadIdx.x] += 1; }'
_CPU_KERNEL = f"""
#include <shunter/abi.h>
SHUNTER_KERNEL(step) {{
  float* data = call->arguments[0].buffer.data;
  for (int i = 0; i < {ELEMENTS}; ++i) data[i] += 1;
  return 0;
}}"""
_STEP = (
    'commands { dispatch { kernel: "step" grid: "1" arguments { write { buffer: "data" } } } }\n'
)


def output_of(*command):
    return subprocess.check_output([str(word) for word in command], text=True)


@contextlib.contextmanager
def showing_trouble(daemon):
    """Stops the daemon, and prints its warnings and errors, whatever has become of the run."""
    try:
        with daemon:
            yield daemon
    finally:
        lines = [line for line in daemon.log.splitlines() if line.split()[1:2] != ["info"]]
        for line in lines[:MOST_LOG_LINES]:
            print(f"  {line}", flush=True)


def take_turns(*sides):
    """Each side gives {"p50": ..., "p99": ...}. This gives the median of each over the turns."""
    turns = [[side() for side in sides] for _ in range(TURNS)]
    return [
        {key: statistics.median(turn[key] for turn in side) for key in side[0]}
        for side in zip(*turns, strict=True)
    ]


def percentiles(microseconds):
    ordered = sorted(microseconds)
    return {"p50": ordered[len(ordered) // 2], "p99": ordered[len(ordered) * 99 // 100]}


def print_row(*cells):
    print("{:<56}{:>12}{:>12}{:>8}{:>8}".format(*cells), flush=True)


def compare(label, ours, baseline, target="-", unit="us"):
    """Prints a row, and gives its ratio."""
    cells = (f"{value:,.2f} {unit}" for value in (ours, baseline))
    print_row(label, *cells, f"{ours / baseline:.2f}", target)
    return ours / baseline


class Rig:
    """`gpu` is the first GPU, or None with the reason in `why_no_gpu`."""

    def __init__(self, directory, daemon, client):
        self.directory, self.daemon, self.client = directory, daemon, client
        absent = [name for name in ("nvcc", "shunter-bench-cuda") if not shutil.which(name)]
        card = next((each for each in client.devices() if each.target == "cuda"), None)
        if card is None:
            self.why_no_gpu = client.missing_devices().get("cuda", "the daemon serves none")
        else:
            self.why_no_gpu = absent and f"{absent[0]} is not on PATH"
        self.gpu = None if self.why_no_gpu else card
        if self.gpu:
            source, self._cubin = directory / "step.cu", directory / "step.cubin"
            source.write_text(_CUDA_KERNEL)
            output_of("nvcc", "-cubin", f"-arch={self.gpu.architecture}", "-o", self._cubin, source)

    def load_steps(self, device, name, count=1, size=str(ELEMENTS)):
        """A module that adds `count` to the first of its output's `size` floats."""
        code = 'data { file: "step.c" }'
        if device != "cpu:0":
            code = (
                f'architecture: "{self.gpu.architecture}" data {{ file: "step.cubin" }} block: 32'
            )
        manifest = f"""
          name: "steps"
          kernels {{ name: "step" code {{ {code} }} }}
          entry_points {{
            name: "forward"
            outputs {{ name: "data" type: F32 shape: "{size}" }}
            programs {{ targets: "{device.split(":")[0]}" {_STEP * count} }}
          }}"""
        path = pack(self.directory, manifest, {"step.c": _CPU_KERNEL})
        return self.client.load(path, name=name, device=device)

    def bare_cuda(self, mode, count, size=1):
        return json.loads(output_of("shunter-bench-cuda", mode, self._cubin, count, size))


def run(measure):
    """Calls `measure` with a Rig, and prints the figures that it returns as the last line."""
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        daemon = stack.enter_context(Daemon(directory / "daemon"))
        rig = Rig(directory, daemon, stack.enter_context(shunter.connect(daemon.address)))
        print_row("", "Shunter", "baseline", "ratio", "target")
        figures = measure(rig)
    print(json.dumps({key: round(value, 3) for key, value in figures.items()}))
