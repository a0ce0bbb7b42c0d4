"""Compiled models in the daemon against torch.compile in process, on the same GPU in the same run.

Both sides have their input on the device, and pipeline calls: the baseline replays a CUDA graph,
and the client submits to one queue over gRPC. With --compare, each optimisation is also left out.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import importlib.util
import json
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[2]))

import shunter
import shunter.compile

from tests.support.daemon import Daemon

BATCHES = (1, 32)
ROUNDS = 5
ROUND_SECONDS = 0.1
TOLERANCE = 1e-2

# What --compare turns off, one row at a time.
SWITCHES = {
    "resnet50": [
        ("convolution_epilogue", "pointwise_as_gemm"),
        ("pointwise_as_gemm",),
        ("space_to_depth",),
        ("space_to_depth", "pad_channels"),
    ],
    "bert_base": [
        ("merge_gemms",),
        ("gemm_addend",),
        ("short_gelu",),
        ("prefetch",),
        ("early_launch", "prefetch"),
        ("tune",),
    ],
}


@dataclasses.dataclass(frozen=True)
class Variant:
    """A module that takes any batch from 1 to 64."""

    model: str
    specialized: bool = True
    without: tuple[str, ...] = ()

    @property
    def label(self):
        if self.without:
            return "specialized, without " + " or ".join(self.without)
        return "specialized for the batch" if self.specialized else "not specialized"


def compile_variant(variant, path):
    from tests.bench.models_baseline import build, make_input

    optimizations = shunter.compile.Optimizations(**dict.fromkeys(variant.without, False))
    with mock.patch.object(shunter.compile, "Optimizations", return_value=optimizations):
        return shunter.compile.from_torch(
            build(variant.model),
            make_input(variant.model, max(BATCHES)),
            path,
            dimensions={"batch": (1, 64)},
            specialize=[{"batch": batch} for batch in BATCHES if variant.specialized],
            progress=False,
        )


class Served:
    """A module in the daemon, bound to tensors on the device."""

    def __init__(self, client, device, model, given, expected):
        self._model = model
        self._queue = client.queue(device)
        self._input = client.upload(device, given)
        self.output = client.zeros(device, expected.shape, "float16")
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


def check(label, output, expected):
    import torch

    from tests.support.networks import relative_error

    error = relative_error(output, torch.tensor(expected))
    if not error < TOLERANCE:
        sys.exit(f"{label}: the relative error is {error}; the limit is {TOLERANCE}")
    return error


def measure(client, device, name, batch, baseline, models):
    """Prints one model's rows at one batch, and returns each variant's ratio."""
    from tests.bench.models_baseline import make_input

    output, expected, kernels = baseline.prepare()
    fused = any(re.search("sdpa|flash|fmha", kernel) for kernel, _ in kernels)
    if name == "bert_base" and not fused:
        sys.exit("the baseline did not use fused attention")
    given = make_input(name, batch)
    served = {v: Served(client, device, model, given, expected) for v, model in models.items()}
    calls = int(ROUND_SECONDS / baseline.seconds(20) * 20) + 1
    # The sides take turns, so that they meet the same clocks and temperature.
    rounds = [[side.seconds(calls) for side in (baseline, *served.values())] for _ in range(ROUNDS)]
    base, *times = (statistics.median(side) / calls for side in zip(*rounds, strict=True))

    def row(label, seconds, result):
        error = check(label, result, expected)
        figures = f"{seconds * 1e3:7.3f} {seconds / base:6.3f} {error:8.1e}"
        print(f"{name:10} {batch:5} {figures}  {label}", flush=True)
        return round(seconds / base, 3)

    row("torch.compile", base, output)
    return {
        variant: row(variant.label, seconds, side.output.numpy())
        for (variant, side), seconds in zip(served.items(), times, strict=True)
    }


def run(variants, folder, stack):
    import torch

    from tests.bench.models_baseline import SEQUENCE, Baseline

    print(f"{torch.cuda.get_device_name()}, f16, BERT on {SEQUENCE} tokens with no mask.")
    print("Baseline: static shapes, freezing, fused attention, channels-last, a CUDA graph.")
    print("Compiling, which takes a few minutes.", flush=True)
    baselines = {(n, b): stack.enter_context(Baseline(n, b)) for n in SWITCHES for b in BATCHES}
    paths = [folder / f"{variant.model}_{index}.shunt" for index, variant in enumerate(variants)]
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
        modules = dict(zip(variants, pool.map(compile_variant, variants, paths), strict=True))
    for baseline in baselines.values():
        baseline.wait_until_compiled()

    daemon = stack.enter_context(Daemon(folder, args=["--devices", "cuda"]))
    client = stack.enter_context(shunter.connect(daemon.address))
    device = client.devices()[0].name
    loaded = {variant: client.load(path, device=device) for variant, path in modules.items()}
    print(f"{'model':10} {'batch':>5} {'ms':>7} {'ratio':>6} {'error':>8}")
    results = {}
    for (name, batch), baseline in baselines.items():
        models = {variant: model for variant, model in loaded.items() if variant.model == name}
        ratios = measure(client, device, name, batch, baseline, models)
        results[f"{name}_batch{batch}"] = ratios[Variant(name)], ratios[Variant(name, False)]
    return {f"{case}_time_vs_torch_compile": ratios[0] for case, ratios in results.items()} | {
        "time_vs_torch_compile": max(ratios[0] for ratios in results.values()),
        "unspecialized_time_vs_torch_compile": max(ratios[1] for ratios in results.values()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compare", action="store_true", help="measure each optimisation")
    compare = parser.parse_args().compare
    has_torch = importlib.util.find_spec("torch") is not None
    if not has_torch or not importlib.import_module("torch").cuda.is_available():
        lacking = "an NVIDIA GPU" if has_torch else "requirements/compile.txt and an NVIDIA GPU"
        print(f"Left out everything: ResNet-50 and BERT-base need {lacking}.")
        print(json.dumps({"left_out": list(SWITCHES)}))
        return
    variants = [Variant(name, specialized) for name in SWITCHES for specialized in (True, False)]
    if compare:
        variants += [Variant(name, without=off) for name, rows in SWITCHES.items() for off in rows]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        print(json.dumps(run(variants, Path(folder), stack)))


if __name__ == "__main__":
    main()
