"""Eight clients of one daemon against eight processes that each run the model themselves.

Every process has an input of its own on the device, at batch 1, and its outputs are checked. It
waits for each call before it makes the next, and then, in a second run, keeps four in flight.
"""

import concurrent.futures
import importlib.util
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import shunter

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.bench.rig import compare, output_of, print_row, showing_trouble
from tests.bench.sharing_fleet import CONTEXT, Client, Fleet
from tests.support.daemon import Daemon

CLIENTS = 8
DEPTHS = {"throughput": 1, "pipelined_throughput": 4}
WARM_UP_SECONDS = 1.5
ROUNDS = 3
ROUND_SECONDS = 0.4
TOLERANCE = 1e-2
MIB = 1 << 20


def measure(fleet, samples, memory):
    """`memory` gives the bytes in use."""
    fleet.rate(WARM_UP_SECONDS, 1)
    figures = {}
    for name, depth in DEPTHS.items():
        fleet.call("take_result")
        figures[name] = statistics.median(fleet.rate(ROUND_SECONDS, depth) for _ in range(ROUNDS))
        for result, (_, expected) in zip(fleet.call("take_result"), samples, strict=True):
            error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
            if not error < TOLERANCE:
                raise RuntimeError(f"the relative error is {error}; the limit is {TOLERANCE}")
    return figures | {"memory": memory() / MIB}


def measure_shunter(directory, target, file, samples, batching, memory):
    """`memory` gives the bytes in use, from the pids of all the processes."""
    folder = directory / "models" / "model"
    (folder / "1").mkdir(parents=True)
    shutil.copy(file, folder / "1" / f"model{file.suffix}")
    if batching:
        (folder / "config.pbtxt").write_text(f"max_batch_size: {CLIENTS} dynamic_batching {{}}")
    flags = ["--devices", target, "--model-repository", str(folder.parent)]
    with (
        showing_trouble(Daemon(directory, flags)) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        model = client.model("model")
        # Batches are small until their sizes have been prepared, which this hastens.
        for rows in (1, 2, 4, CLIENTS) if batching else (1,):
            model(np.concatenate([given for given, _ in samples[:rows]]))
        pids = [daemon.pid, *(device.worker_pid for device in client.devices())]
        with Fleet(Client, [(daemon.address, "model", given) for given, _ in samples]) as fleet:
            fleet.call("take_result")
            return measure(fleet, samples, lambda: memory(pids + fleet.pids))


def report(directory, target, file, samples, baseline, memory):
    rates = " and ".join(f"{baseline[name]:,.0f}" for name in DEPTHS)
    print(f"The baseline made {rates} calls a second in {baseline['memory']:,.0f} MiB.")
    print_row("", "Shunter", "baseline", "ratio", "target")
    figures = {}
    for prefix, label in (("unbatched_", "Without batching"), ("", "With batching")):
        try:
            ours = measure_shunter(directory / label, target, file, samples, not prefix, memory)
        except (shunter.Error, RuntimeError, EOFError, OSError) as error:
            print(f"{label}: failed: {error!r}", flush=True)
            figures.setdefault("failed", []).append(label)
            continue
        for key, what, goal, unit in (
            ("throughput", "one call at a time", "3.00", "/s"),
            ("pipelined_throughput", "four in flight", "3.00", "/s"),
            ("memory", "memory", "0.33", "MiB"),
        ):
            goal = goal if target == "cuda" else "-"
            ratio = compare(f"{label}: {what}", ours[key], baseline[key], goal, unit)
            figures[f"{prefix}{key}_vs_processes"] = round(ratio, 3)
    return figures


def card_bytes():
    """In a container, the driver may not say which process has what."""
    query = "nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"
    return sum(map(int, output_of(*query).split())) * MIB


def host_bytes(pids):
    """A shared page counts once."""
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(re.search(r"^Pss:\s+(\d+)", text, re.MULTILINE)[1]) << 10 for text in texts)


def on_gpu(directory):
    from tests.bench.sharing_gpu import Baseline, Compiler

    print(f"ResNet-50 in f16: {CLIENTS} clients / {CLIENTS} of torch.compile with CUDA graphs.")
    print("Compiling, which takes a minute or two.", flush=True)
    idle, start = card_bytes(), time.monotonic()
    turns = CONTEXT.Event(), CONTEXT.Barrier(CLIENTS - 1), CONTEXT.Lock()

    def compile_ours():
        with Fleet(Compiler, [(CLIENTS,)]) as compiler:
            made = compiler.call("compile", directory) + compiler.call("samples")
        print(f"The module was ready after {time.monotonic() - start:.0f} s.", flush=True)
        return made

    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        Fleet(Baseline, [(CLIENTS, number, turns) for number in range(CLIENTS)]) as fleet,
    ):
        compiled = pool.submit(compile_ours)
        fleet.call("prepare")
        print(f"The baseline was ready after {time.monotonic() - start:.0f} s.", flush=True)
        file, samples = compiled.result()
        baseline = measure(fleet, samples, lambda: card_bytes() - idle)
    return report(directory, "cuda", file, samples, baseline, lambda _: card_bytes() - idle)


def on_cpu(directory):
    from tests.bench.sharing_cpu import Baseline, make

    print(f"A perceptron of 32 MiB on the CPU: {CLIENTS} clients / {CLIENTS} of ONNX Runtime.")
    file = directory / "perceptron.onnx"
    samples, threads = make(file, CLIENTS), max(len(os.sched_getaffinity(0)) // CLIENTS, 1)
    with Fleet(Baseline, [(file, given, threads) for given, _ in samples]) as fleet:
        fleet.call("take_result")
        baseline = measure(fleet, samples, lambda: host_bytes(fleet.pids))
    figures = report(directory, "cpu", file, samples, baseline, host_bytes)
    return {f"cpu_{key}": value for key, value in figures.items()}


def main():
    has_torch = importlib.util.find_spec("torch") is not None
    has_gpu = has_torch and importlib.import_module("torch").cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        if has_gpu:
            figures = on_gpu(Path(folder))
        else:
            lacking = "an NVIDIA GPU" if has_torch else "requirements/compile.txt and an NVIDIA GPU"
            print(f"Left out ResNet-50 against torch.compile, which needs {lacking}.")
            figures = on_cpu(Path(folder)) | {"left_out": ["resnet50"]}
    print(json.dumps(figures))
    sys.exit(any(key.endswith("failed") for key in figures))


if __name__ == "__main__":
    main()
