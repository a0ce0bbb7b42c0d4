"""What the daemon adds to a call: Invoke against a gRPC echo, and replay against a CUDA graph."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import shunter

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.support.daemon import Daemon
from tests.support.modules import pack

DISPATCHES = 2000
ELEMENTS = 32
LAUNCHES = 50
ROUNDS = 7
TURNS = 3

TRIVIAL_KERNEL = """
#include <shunter/abi.h>
SHUNTER_KERNEL(add_one) {
  const uint8_t* x = call->arguments[0].buffer.data;
  uint8_t* y = call->arguments[1].buffer.data;
  for (int i = 0; i < 1024; ++i) y[i] = x[i] + 1;
  return 0;
}"""

TRIVIAL = """
name: "trivial"
kernels { name: "add_one" code { data { file: "add_one.c" } } }
entry_points {
  name: "forward"
  inputs { name: "x" type: U8 shape: "1024" }
  outputs { name: "y" type: U8 shape: "1024" }
  programs {
    targets: "cpu"
    commands { dispatch { kernel: "add_one" grid: "1"
      arguments { read { buffer: "x" } } arguments { write { buffer: "y" } } } }
  }
}"""

STEP_KERNEL = 'extern "C" __global__ void step(float* data) { data[threadIdx.x] += 1; }'
STEP = 'commands { dispatch { kernel: "step" grid: "1" arguments { write { buffer: "data" } } } }\n'


def chain_manifest(architecture: str) -> str:
    return f"""
      name: "chain"
      kernels {{ name: "step" code {{
        architecture: "{architecture}" data {{ file: "step.cubin" }} block: {ELEMENTS} }} }}
      entry_points {{
        name: "forward"
        outputs {{ name: "data" type: F32 shape: "{ELEMENTS}" }}
        programs {{ targets: "cuda" {STEP * DISPATCHES} }}
      }}"""


def output_of(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def time_invoke(client: shunter.Daemon, address: str, directory: Path) -> dict[str, float]:
    client.load(pack(directory, TRIVIAL, {"add_one.c": TRIVIAL_KERNEL}), name="trivial")
    program = "shunter-bench-invoke"
    with subprocess.Popen(
        [program, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as echo:
        echo_address = echo.stdout.readline().strip() if echo.stdout else ""
        times = json.loads(output_of(program, echo_address, address, "trivial"))
    figures = {f"{side}_{key}": value for side in times for key, value in times[side].items()}
    return figures | {"invoke_time_vs_echo": figures["invoke_p50_us"] / figures["echo_p50_us"]}


def replay_ms(client: shunter.Daemon, model: shunter.Model, device: str) -> float:
    """As shunter-bench-graph times its graph: the median over rounds of pipelined launches."""
    queue, data = client.queue(device), client.zeros(device, [ELEMENTS], np.float32)
    times = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        submissions = [queue.call(model, [], [data]) for _ in range(LAUNCHES)]
        submissions[-1].wait()
        times.append((time.perf_counter() - start) * 1e3 / LAUNCHES)
        for submission in submissions:
            submission.wait()
    if np.any(data.numpy() != len(times) * LAUNCHES * DISPATCHES):
        sys.exit(f"the chain gave the wrong sums: {data.numpy()}")
    return statistics.median(times[1:])


def time_graph(client: shunter.Daemon, device: shunter.Device, directory: Path) -> dict[str, float]:
    directory.mkdir()
    source, cubin = directory / "step.cu", directory / "step.cubin"
    source.write_text(STEP_KERNEL)
    output_of("nvcc", "-cubin", f"-arch={device.architecture}", "-o", cubin, source)
    model = client.load(pack(directory, chain_manifest(device.architecture)), device=device.name)

    baseline = ["shunter-bench-graph", cubin, DISPATCHES, ELEMENTS, LAUNCHES, ROUNDS]
    turns = [
        (float(output_of(*baseline)), replay_ms(client, model, device.name)) for _ in range(TURNS)
    ]
    bare, ours = (statistics.median(side) for side in zip(*turns, strict=True))
    return {"bare_graph_ms": bare, "graph_ms": ours, "graph_time_vs_bare": ours / bare}


def why_no_graph(client: shunter.Daemon) -> str | None:
    if reason := client.missing_devices().get("cuda"):
        return f"no GPU: {reason}"
    absent = [name for name in ("nvcc", "shunter-bench-graph") if not shutil.which(name)]
    return f"{absent[0]} is not on PATH" if absent else None


def print_row(*cells: str) -> None:
    print("{:<44}{:>12}{:>12}{:>8}{:>8}".format(*cells), flush=True)


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        Daemon(Path(name)) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        print_row("", "Shunter", "baseline", "ratio", "target")
        figures = time_invoke(client, daemon.address, Path(name) / "trivial")
        for percentile, target in (("p50", "1.50"), ("p99", "-")):
            ours, echo = figures[f"invoke_{percentile}_us"], figures[f"echo_{percentile}_us"]
            cells = f"{ours:.1f} us", f"{echo:.1f} us", f"{ours / echo:.2f}", target
            print_row(f"Invoke of 1 KB / gRPC echo, {percentile}", *cells)

        label = f"{DISPATCHES:,} dependent dispatches / CUDA graph"
        if reason := why_no_graph(client):
            print(f"left out {label}: {reason}")
        else:
            gpu = next(device for device in client.devices() if device.target == "cuda")
            figures |= time_graph(client, gpu, Path(name) / "chain")
            ours, bare = figures["graph_ms"], figures["bare_graph_ms"]
            print_row(label, f"{ours:.3f} ms", f"{bare:.3f} ms", f"{ours / bare:.2f}", "1.05")
    print(json.dumps({key: round(value, 3) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
