"""Compiled models in the daemon against torch.compile in process, on the same GPU in the same run.

Both sides have their input on the device. The baseline replays a CUDA graph, and the client, in
a process of its own, submits to one queue. Calls are pipelined, and at batch 1 also made one at a
time.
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
ROTATED_BUFFERS = 64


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

    def __init__(self, client, device, model, given, buffers=1):
        self._model = model
        self._queue = client.queue(device)
        self._inputs = itertools.cycle([[client.upload(device, given)] for _ in range(buffers)])
        (output,) = model.signature.outputs
        shape = [len(given), *map(int, output.shape[1:])]
        self.output = client.zeros(device, shape, output.dtype)
        self.seconds(30 * buffers, singly=True)

    def result(self):
        return self.output.numpy()

    def seconds(self, calls, singly=False):
        start, pending = time.perf_counter(), []
        for _ in range(calls):
            pending.append(self._queue.call(self._model, next(self._inputs), [self.output]))
            if singly:
                pending[-1].wait()
        pending[-1].wait()
        elapsed = time.perf_counter() - start
        for submission in pending:
            submission.wait()
        return elapsed


class OnStream:
    """A module in the daemon, called with a PyTorch tensor on this process's CUDA stream."""

    def __init__(self, client, model, given):
        self._client, self._model, self._input = client, model, given.cuda()
        self.seconds(30, singly=True)

    def result(self):
        self._client.synchronize()
        return self._output

    def seconds(self, calls, singly):
        import torch

        start = time.perf_counter()
        for _ in range(calls):
            self._output = self._model(self._input)
            torch.cuda.current_stream().synchronize()
        return time.perf_counter() - start


def prepare(name, baseline):
    """Gives the baseline's output, and eager f32's."""
    output, expected, kernels = baseline.prepare()
    if name == "bert_base" and not any(re.search("sdpa|flash|fmha", k) for k, _ in kernels):
        sys.exit("the baseline did not use fused attention")
    return output, expected


def measure(case, baseline, outputs, served, singly=False):
    """Prints a row for the baseline and each of `served`, by label, and returns their ratios."""
    import torch

    from tests.support.networks import relative_error

    calls = int(ROUND_SECONDS / baseline.seconds(20) * 20) + 1
    sides = baseline, *served.values()
    # The sides take turns, so that they meet the same clocks and temperature.
    rounds = [[side.seconds(calls, singly) for side in sides] for _ in range(ROUNDS)]
    times = [statistics.median(side) / calls for side in zip(*rounds, strict=True)]
    results = [outputs[0], *(side.result() for side in served.values())]
    for label, seconds, result in zip(("torch.compile", *served), times, results, strict=True):
        error = relative_error(result, torch.tensor(outputs[1]))
        figures = f"{seconds * 1e3:7.3f} {seconds / times[0]:6.3f} {error:8.1e}"
        print(f"{case[0]:10} {case[1]:5} {figures}  {label}", flush=True)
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
    for baseline in baselines.values():
        baseline.wait_until_compiled()
    outputs = {case: prepare(case[0], baselines[case]) for case in cases}

    def serve(case, kind=KINDS[0], buffers=1):
        return Served(client, device, modules[case[0], kind], make_input(*case), buffers)

    print(f"Pipelined:\n{'model':10} {'batch':>5} {'ms':>7} {'ratio':>6} {'error':>8}")
    pipelined = {
        case: measure(case, baselines[case], outputs[case], {k: serve(case, k) for k in KINDS})
        for case in cases
    }
    print("One call at a time:")
    single = []
    for case in itertools.product(MODELS, [1]):
        served = {
            "one input buffer": serve(case),
            f"{ROTATED_BUFFERS} input buffers in turn": serve(case, buffers=ROTATED_BUFFERS),
            "model(cuda_tensor)": OnStream(client, modules[case[0], KINDS[0]], make_input(*case)),
        }
        single.append(measure(case, baselines[case], outputs[case], served, singly=True))
    return {f"{n}_batch{b}_time_vs_torch_compile": pipelined[n, b][0] for n, b in cases} | {
        "time_vs_torch_compile": max(first for first, _ in pipelined.values()),
        "unspecialized_time_vs_torch_compile": max(second for _, second in pipelined.values()),
        "single_time_vs_torch_compile": max(one for one, _, _ in single),
        "rotating_time_vs_fixed": round(max(rotating / one for one, rotating, _ in single), 3),
        "on_stream_time_vs_torch_compile": max(on_stream for _, _, on_stream in single),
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
