"""GPT-2's greedy generation in the daemon against torch.compile in process, at batch 1 in f32.

Shunter's time is that of one whole call from another process, with its prefill. A baseline replays
its step as a CUDA graph and checks each token for the end; its prefill is not timed.
"""

import argparse
import concurrent.futures
import contextlib
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
sys.path.insert(0, str(Path(__file__).parents[2] / "clients/examples/generate"))

import numpy as np
import shunter
import torch
from program import Parts

from tests.bench.generate_baseline import KINDS, Baseline, load
from tests.support.daemon import Daemon

# "The first trains on the line ran in the spring of that year, and"
PROMPT = [464, 717, 13404, 319, 262, 1627, 4966, 287, 262, 6076, 286, 326, 614, 11, 290]
ROUNDS = 7
CPU_ROUNDS = 3
CPU_TOKENS = 24


def make_part(method, model, *rest):
    method(Parts(load(model), *rest))


def build(options, target, folder):
    """Returns the model, and the modules that do and do not stream."""
    model = load(options.model)
    parts = Parts(model, options.context, target, folder)
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        pending = [
            pool.submit(make_part, method, options.model, options.context, target, folder)
            for method in (Parts.compile_prefill, Parts.compile_step)
        ]
        parts.pack_record()
        for each in pending:
            each.result()
    return model, [parts.join(folder / f"{stream}.shunt", stream) for stream in (True, False)]


class Served:
    def __init__(self, client, device, path, streams):
        self._program, self._streamed = client.load(path, device=device), []
        self._streams = streams
        if streams:
            emit = client.callback(device, lambda token: self._streamed.append(int(token)))
            self._program = self._program.using(attach={"emit": emit})

    def generate(self, end, limit):
        """Returns the tokens, and those a second."""
        self._streamed.clear()
        inputs = np.int32(PROMPT), np.int32(end), np.int32(limit)
        start = time.perf_counter()
        tokens = self._program(*inputs)["tokens"].tolist()
        seconds = time.perf_counter() - start
        if self._streams and self._streamed != tokens:
            sys.exit(f"it streamed {self._streamed}, but returned {tokens}")
        return tokens, len(tokens) / seconds


class Eager:
    def __init__(self, model):
        self._model = model

    def generate(self, end, limit):
        prompt, start = torch.tensor([PROMPT]), time.perf_counter()
        options = {"max_new_tokens": limit, "eos_token_id": end, "pad_token_id": end}
        text = self._model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        tokens = text[0, len(PROMPT) :].tolist()
        return tokens, len(tokens) / (time.perf_counter() - start)


def serve(stack, target, folder, paths):
    daemon = stack.enter_context(Daemon(folder / "daemon", args=["--devices", target]))
    client = stack.enter_context(shunter.connect(daemon.address))
    device = client.devices()[0].name
    return {
        "Shunter, streaming": Served(client, device, paths[0], streams=True),
        "Shunter, not streaming": Served(client, device, paths[1], streams=False),
    }


def measure(baselines, served, rounds, end, limit):
    """Prints a row for each side. Gives the best baseline's rate, and those of `served`."""
    sides = baselines | served
    # They take turns, so that they meet the same clocks and temperature. The first turn warms up.
    turns = [{k: side.generate(end, limit) for k, side in sides.items()} for _ in range(1 + rounds)]
    rates = {label: statistics.median(turn[label][1] for turn in turns[1:]) for label in sides}
    best, (expected, _) = max(rates[label] for label in baselines), next(iter(turns[0].values()))
    print(f"{len(PROMPT)} tokens of prompt, and {len(expected)} new ones.")
    print(f"{'':44}{'tokens/s':>10}{'us each':>10}{'ratio':>8}")
    for label, rate in rates.items():
        print(f"{label:44}{rate:10,.1f}{1e6 / rate:10,.0f}{rate / best:8.2f}", flush=True)
    for label, (tokens, _) in (each for turn in turns for each in turn.items()):
        if tokens != expected:
            sys.exit(f"{label} gave {tokens}, but the first row gave {expected}")
    print("Every side gave the same tokens.")
    return best, *(rates[label] for label in served)


def on_gpu(options, folder, stack):
    print(f"{torch.cuda.get_device_name()}, {options.model}, a cache of {options.context}.")
    print("Compiling, which takes a minute or more.", flush=True)
    baselines = {
        f"torch.compile: {label}": stack.enter_context(
            Baseline(kind, options.model, options.context, PROMPT)
        )
        for label, kind in KINDS.items()
    }
    model, paths = build(options, "cuda", folder)
    served = serve(stack, "cuda", folder, paths)
    for label, baseline in list(baselines.items()):
        try:
            times = [microseconds for _, microseconds in baseline.prepare()]
        except (EOFError, OSError):
            print(f"{label} has failed.")
            del baselines[label]
            continue
        print(f"{label} has {len(times)} kernels, of {sum(times):.0f} us in all.", flush=True)
    limit = options.context - len(PROMPT)
    best, streaming, silent = measure(baselines, served, ROUNDS, model.config.eos_token_id, limit)
    if len(baselines) < len(KINDS):
        sys.exit("A baseline has failed, so these ratios do not count.")
    print("The target for streaming is 1.0, and the goal 1.2.")
    return {
        "tokens_per_second": round(streaming),
        "tokens_per_second_vs_torch": round(streaming / best, 3),
        "unstreamed_tokens_per_second_vs_torch": round(silent / best, 3),
    }


def on_cpu(options, folder, stack):
    print("Left out CUDA and its baseline, torch.compile, which need an NVIDIA GPU.")
    print(f"On the CPU: {options.model}, a cache of {options.context}.", flush=True)
    model, paths = build(options, "cpu", folder)
    sides = {"transformers' generate": Eager(model)}, serve(stack, "cpu", folder, paths)
    limit = min(CPU_TOKENS, options.context - len(PROMPT))
    eager, streaming, _ = measure(*sides, CPU_ROUNDS, model.config.eos_token_id, limit)
    return {
        "cpu_tokens_per_second_vs_transformers": round(streaming / eager, 3),
        "left_out": ["tokens_per_second_vs_torch"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name, or a folder")
    parser.add_argument("--context", type=int, default=256, help="the length of the cache")
    options = parser.parse_args()
    if options.context < len(PROMPT) + 8:
        parser.error(f"--context must be at least {len(PROMPT) + 8}")
    run = on_gpu if torch.cuda.is_available() else on_cpu
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        print(json.dumps(run(options, Path(folder), stack)))


if __name__ == "__main__":
    main()
