"""KServe calls against the real Triton, and native calls against ONNX Runtime in process.

Each server has the model under several configs, which all take turns. A row compares the best that
each server reached with any of them.
"""

import contextlib
import functools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import shunter

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.bench import serving_triton
from tests.bench.rig import compare, percentiles, print_row, take_turns
from tests.bench.serving_load import Workload
from tests.serving.configs import tensor, x_to_y
from tests.support import minilm, onnx_models, perf_analyzer
from tests.support.daemon import Daemon
from tests.support.repository import Repository

CORES = len(os.sched_getaffinity(0))
ELEMENTS = 16
TRIVIAL_CLIENTS = 16
MINILM_CLIENTS = 8
TOKENS = 128
LATENCY_TOKENS = (16, TOKENS)
TOLERANCE = 1e-3
BATCHING = "dynamic_batching {}\n"
LATENCY_ROUNDS = 5
ROUND_SECONDS = 0.2
# ONNX Runtime's threads spin after a call, and would take cores from the side that comes next.
SETTLE_SECONDS = 0.1


def instances(count):
    return f"instance_group {{ count: {count} kind: KIND_CPU }}\n"


@contextlib.contextmanager
def both_servers(directory, fill):
    """`fill` takes Shunter's repository and Triton's. Gives each server with its models' names."""
    ours, theirs = Repository(directory / "ours"), Repository(directory / "theirs")
    fill(ours, theirs)
    with (
        Daemon(directory / "daemon", ["--devices", "cpu", *ours.flags]) as daemon,
        serving_triton.Triton(directory, theirs) as triton,
    ):
        yield [
            (server, sorted(path.name for path in repository.path.iterdir()))
            for server, repository in ((daemon, ours), (triton, theirs))
        ]


def race(label, servers, workload, clients, protocol="grpc", targets=("-", "-")):
    """Prints and gives the ratios of requests per second and of p99."""
    entrants = [(server, model) for server, models in servers for model in models]
    sides = [functools.partial(workload.measure, *each, clients, protocol) for each in entrants]
    results = dict(zip(entrants, take_turns(*sides), strict=True))

    def row(key, best, words, target, unit):
        (ours, our_model), (theirs, their_model) = (
            best((results[server, model][key], model) for model in models)
            for server, models in servers
        )
        ratio = compare(f"{label}: {words}", ours, theirs, target, unit)
        print(f"  with {our_model} / {their_model}")
        return ratio

    return row("rate", max, "requests", targets[0], "/s"), row("p99", min, "p99", targets[1], "ms")


def measure_trivial(directory):
    def fill(ours, theirs):
        signature = x_to_y(dims=ELEMENTS, max_batch_size=TRIVIAL_CLIENTS)
        for kind, batching in (("unbatched", ""), ("batched", BATCHING)):
            ours.add(kind, onnx_models.identity(shape=f"[n, {ELEMENTS}]"), signature + batching)
            for count in sorted({1, 2, min(CORES, 8)}):
                config = signature + batching + instances(count)
                serving_triton.add_model(
                    theirs, f"{kind}_x{count}", serving_triton.IDENTITY, config
                )

    rows = np.random.default_rng(0).random((TRIVIAL_CLIENTS, 1, ELEMENTS), np.float32)
    workload = Workload("y", [({"x": row}, row) for row in rows], 0, 400)
    figures = {}
    with both_servers(directory, fill) as servers:
        for prefix, protocol, clients, targets in (
            ("", "grpc", TRIVIAL_CLIENTS, ("3.00", "1.00")),
            ("single_", "grpc", 1, ("-", "-")),
            ("http_", "http", TRIVIAL_CLIENTS, ("-", "-")),
        ):
            label = f"Identity, {clients} over {protocol} / Triton"
            rate, p99 = race(label, servers, workload, clients, protocol, targets)
            figures |= {f"{prefix}throughput_vs_triton": rate, f"{prefix}p99_vs_triton": p99}
    return figures


def sentence(seed, tokens):
    ids = np.random.default_rng(seed).integers(1000, 30000, (1, tokens))
    return dict(zip(minilm.INPUTS, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True))


def in_process(path, threads=0):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda **inputs: session.run(None, inputs)[0]


def measure_minilm_throughput(directory, path):
    def fill(ours, theirs):
        config = f"max_batch_size: {MINILM_CLIENTS}\n{BATCHING}"
        config += "".join(tensor("input", name, "INT64") for name in minilm.INPUTS)
        config += tensor("output", minilm.OUTPUT, dims="-1, 384")
        for count in (1, 2):
            files = {"1/model.onnx": path.read_bytes()}
            ours.add(f"x{count}", None, config + instances(count), files)
        # Instances, and the threads of each, where 0 is ONNX Runtime's own choice.
        most = min(CORES, MINILM_CLIENTS)
        for count, threads in {(1, 0), (2, 0), (2, max(CORES // 2, 1)), (most, CORES // most)}:
            serving_triton.add_model(
                theirs,
                f"x{count}_threads{threads}",
                serving_triton.ONNX_RUNTIME,
                config + instances(count),
                path=path,
                threads=threads,
                # Spinning only harms instances that share cores.
                spin=int(count == 1 or threads > 0),
            )

    reference = in_process(path)
    requests = [sentence(seed, TOKENS) for seed in range(MINILM_CLIENTS)]
    samples = [(inputs, reference(**inputs)) for inputs in requests]
    data = [
        {name: {"content": array[0].tolist(), "shape": [TOKENS]} for name, array in inputs.items()}
        for inputs in requests
    ]
    directory.mkdir()
    (directory / "data.json").write_text(json.dumps({"data": data}))
    flags = "--input-data", directory / "data.json"
    # Answers come a batch at a time, so a window has to span many batches.
    workload = Workload(minilm.OUTPUT, samples, TOLERANCE, 2000, flags)
    with both_servers(directory, fill) as servers:
        label = f"MiniLM, {TOKENS} tokens, {MINILM_CLIENTS} over grpc / Triton"
        rate, p99 = race(label, servers, workload, MINILM_CLIENTS, targets=("1.00", "-"))
    return {"minilm_throughput_vs_triton": rate, "minilm_p99_vs_triton": p99}


def time_calls(model, inputs, expected):
    time.sleep(SETTLE_SECONDS)
    model(**inputs)
    times, end = [], time.perf_counter() + ROUND_SECONDS
    while (start := time.perf_counter()) < end or not times:
        output = model(**inputs)
        times.append((time.perf_counter() - start) * 1e6)
    np.testing.assert_allclose(output, expected, 0, TOLERANCE, strict=True)
    return times


def measure_minilm_latency(directory, path):
    repository = Repository(directory / "models")
    repository.write("minilm.onnx", path.read_bytes())
    # Its own choice of threads takes no account of a restricted set of cores.
    baselines = in_process(path), in_process(path, CORES)
    figures = {}
    with (
        Daemon(directory / "daemon", ["--devices", "cpu", *repository.flags]) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        if not client.local:
            sys.exit("the client does not share memory with the daemon")
        models = client.model("minilm"), *baselines
        for tokens in LATENCY_TOKENS:
            inputs = sentence(0, tokens)
            expected, times = baselines[0](**inputs), [[] for _ in models]
            for _ in range(LATENCY_ROUNDS):
                for model, taken in zip(models, times, strict=True):
                    taken += time_calls(model, inputs, expected)
            ours, *theirs = (percentiles(taken)["p50"] for taken in times)
            label = f"MiniLM, {tokens} tokens, local client / in process, p50"
            figures[f"tokens{tokens}_time_vs_onnxruntime"] = compare(
                label, ours, min(theirs), "1.05"
            )
    return figures | {"time_vs_onnxruntime": max(figures.values())}


def measure_batching(directory):
    with Daemon(directory / "probe") as daemon, shunter.connect(daemon.address) as client:
        why_no_gpu = client.missing_devices().get("cuda")
    if why_no_gpu:
        print(f"left out 32 clients of ResNet-50 / 1, which needs an NVIDIA GPU: {why_no_gpu}")
        return {}
    from tests.bench import serving_gpu

    return serving_gpu.measure(directory)


def main():
    if not perf_analyzer.PROGRAM:
        sys.exit(perf_analyzer.WHY_MISSING)
    path = minilm.download()
    print(
        "Triton is the one in nvidia-pytriton, which has only the Python backend. Its identity is"
    )
    print(f"Python, and its MiniLM is ONNX Runtime {onnxruntime.__version__} called from Python.")
    print(f"Shunter runs both in that ONNX Runtime. perf_analyzer shares the {CORES} cores.")
    print_row("", "Shunter", "baseline", "ratio", "target")
    with tempfile.TemporaryDirectory() as folder:
        directory = Path(folder)
        figures = measure_trivial(directory / "trivial")
        figures |= measure_minilm_throughput(directory / "throughput", path)
        figures |= measure_minilm_latency(directory / "latency", path)
        figures |= measure_batching(directory / "batching")
    print(json.dumps({key: round(value, 3) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
