"""What the daemon adds to a call: Invoke against a gRPC echo, and replay against a CUDA graph."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import shunter

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.bench.rig import ELEMENTS, compare, output_of, percentiles, run, take_turns
from tests.support.modules import pack

DISPATCHES = 2000
# As in shunter-bench-cuda.
LAUNCHES = 50
ROUNDS = 7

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


def time_invoke(rig):
    rig.client.load(pack(rig.directory, TRIVIAL, {"add_one.c": TRIVIAL_KERNEL}), name="trivial")
    program = "shunter-bench-invoke"
    with subprocess.Popen(
        [program, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as echo:
        times = json.loads(
            output_of(program, echo.stdout.readline().strip(), rig.daemon.address, "trivial")
        )
    ours, bare = times["invoke"], times["echo"]
    label = "Invoke of 1 KB over gRPC / gRPC echo"
    ratio = compare(f"{label}, p50", ours["p50_us"], bare["p50_us"], "1.50")
    compare(f"{label}, p99", ours["p99_us"], bare["p99_us"])
    local = compare(
        "Invoke of 1 KB through shared memory / gRPC echo, p50",
        times["local"]["p50_us"],
        bare["p50_us"],
    )
    return {"invoke_time_vs_echo": ratio, "local_invoke_time_vs_echo": local}


def replay(client, device):
    """As shunter-bench-cuda times its graph: rounds of pipelined launches."""
    model, queue = client.model("chain"), client.queue(device)
    data = client.zeros(device, [ELEMENTS], np.float32)
    times = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        submissions = [queue.call(model, [], [data]) for _ in range(LAUNCHES)]
        submissions[-1].wait()
        times.append((time.perf_counter() - start) * 1e6 / LAUNCHES)
    if np.any(data.numpy() != len(times) * LAUNCHES * DISPATCHES):
        sys.exit(f"the chain gave the wrong sums: {data.numpy()}")
    return percentiles(times[1:])


def measure(rig):
    figures = time_invoke(rig)
    label = f"{DISPATCHES:,} dependent dispatches over gRPC / CUDA graph"
    if not rig.gpu:
        print(f"left out {label}: {rig.why_no_gpu}")
        return figures
    rig.load_steps(rig.gpu.name, "chain", DISPATCHES)
    with mock.patch.dict(os.environ, SHUNTER_TRANSPORT="grpc"):
        client = shunter.connect(rig.daemon.address)
    with client:
        ours, bare = take_turns(
            lambda: replay(client, rig.gpu.name), lambda: rig.bare_cuda("graph", ROUNDS, DISPATCHES)
        )
    return figures | {"graph_time_vs_bare": compare(label, ours["p50"], bare["p50"], "1.05")}


if __name__ == "__main__":
    run(measure)
