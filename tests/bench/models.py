"""Compiled models in the daemon against torch.compile in process, on the same GPU in the same run.

Both sides have their input on the device, and pipeline calls: the baseline replays a CUDA graph,
and the client submits to one queue over gRPC.
"""

import concurrent.futures
import contextlib
import importlib.util
import itertools
import json
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import shunter
import shunter.compile

from tests.support.daemon import Daemon

MODELS = ("resnet50", "bert_base")
BATCHES = (1, 32)
# Each module takes any batch from 1 to 64. The first kind also has a program for each of BATCHES.
KINDS = ("specialized", "unspecialized")
ROUNDS = 5
ROUND_SECONDS = 0.1
TOLERANCE = 1e-2


def compile_module(name, kind, folder):
    from tests.bench.models_baseline import build, make_input

    return shunter.compile.from_torch(
        build(name),
        make_input(name, max(BATCHES)),
        folder / f"{name}_{kind}.shunt",
        dimensions={"batch": (1, 64)},
        specialize=[{"batch": batch} for batch in BATCHES if kind == "specialized"],
        progress=False,
    )


class Served:
    """A module in the daemon, bound to tensors on the device."""

    def __init__(self, client, device, model, given):
        self._model = model
        self._queue = client.queue(device)
        self._input = client.upload(device, given)
        (output,) = model.signature.outputs
        shape = [len(given), *map(int, output.shape[1:])]
        self.output = client.zeros(device, shape, output.dtype)
        self.seconds(3)

    def seconds(self, calls):
        start = time.perf_counter()
        pending = [
            self._queue.call(self._model, [self._input], [self.output]) for _ in range(calls)
        ]
        pending[-1].wait()
        elapsed = time.perf_counter() - start
        for submission in pending:
            submission.wait()
        return elapsed


def measure(name, batch, baseline, served):
    """Prints one model's rows at one batch, and returns the ratio of each kind."""
    import torch

    from tests.support.networks import relative_error

    output, expected, kernels = baseline.prepare()
    if name == "bert_base" and not any(re.search("sdpa|flash|fmha", k) for k, _ in kernels):
        sys.exit("the baseline did not use fused attention")
    calls = int(ROUND_SECONDS / baseline.seconds(20) * 20) + 1
    # The sides take turns, so that they meet the same clocks and temperature.
    rounds = [[side.seconds(calls) for side in (baseline, *served)] for _ in range(ROUNDS)]
    times = [statistics.median(side) / calls for side in zip(*rounds, strict=True)]
    outputs = [output, *(side.output.numpy() for side in served)]
    for label, seconds, result in zip(("torch.compile", *KINDS), times, outputs, strict=True):
        error = relative_error(result, torch.tensor(expected))
        figures = f"{seconds * 1e3:7.3f} {seconds / times[0]:6.3f} {error:8.1e}"
        print(f"{name:10} {batch:5} {figures}  {label}", flush=True)
        if not error < TOLERANCE:
            sys.exit(f"the relative error is {error}; the limit is {TOLERANCE}")
    return [round(seconds / times[0], 3) for seconds in times[1:]]


def run(folder, stack):
    import torch

    from tests.bench.models_baseline import SEQUENCE, Baseline, make_input

    print(f"{torch.cuda.get_device_name()}, f16, BERT on {SEQUENCE} tokens with no mask.")
    print("Baseline: static shapes, freezing, fused attention, channels-last, a CUDA graph.")
    print("Compiling, which takes a minute or more.", flush=True)
    cases = list(itertools.product(MODELS, BATCHES))
    baselines = {case: stack.enter_context(Baseline(*case)) for case in cases}
    daemon = stack.enter_context(Daemon(folder, args=["--devices", "cuda"]))
    client = stack.enter_context(shunter.connect(daemon.address))
    device = client.devices()[0].name
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
        paths = {
            key: pool.submit(compile_module, *key, folder)
            for key in itertools.product(MODELS, KINDS)
        }
        modules = {key: client.load(path.result(), device=device) for key, path in paths.items()}
    served = {
        (name, batch): [
            Served(client, device, modules[name, kind], make_input(name, batch)) for kind in KINDS
        ]
        for name, batch in cases
    }
    for baseline in baselines.values():
        baseline.wait_until_compiled()

    print(f"{'model':10} {'batch':>5} {'ms':>7} {'ratio':>6} {'error':>8}")
    ratios = {case: measure(*case, baselines[case], served[case]) for case in cases}
    return {f"{n}_batch{b}_time_vs_torch_compile": ratios[n, b][0] for n, b in cases} | {
        "time_vs_torch_compile": max(first for first, _ in ratios.values()),
        "unspecialized_time_vs_torch_compile": max(second for _, second in ratios.values()),
    }


def main():
    has_torch = importlib.util.find_spec("torch") is not None
    if not has_torch or not importlib.import_module("torch").cuda.is_available():
        lacking = "an NVIDIA GPU" if has_torch else "requirements/compile.txt and an NVIDIA GPU"
        print(f"Left out everything: ResNet-50 and BERT-base need {lacking}.")
        print(json.dumps({"left_out": MODELS}))
        return
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        print(json.dumps(run(Path(folder), stack)))


if __name__ == "__main__":
    main()
