"""Hooks against built-in kernels, tile chains against plain stages, and the cost of a step."""

import contextlib
import functools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import shunter
from shunter.compile import Builder

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.bench.rig import compare, print_row
from tests.support import vulkan
from tests.support.daemon import Daemon
from tests.support.modules import pack

# Elements of a workgroup.
TILE = 4096
IMAGE = 3 * 224 * 224
GIBIBYTE = 2**30 // 4
STEPS = 1000
TURNS = 9

# y = a * x + 1, where y may be x.
FILES = {
    "scale.c": f"""#include <shunter/abi.h>
      SHUNTER_KERNEL(scale) {{
        const float* x = call->arguments[0].buffer.data;
        float* y = call->arguments[1].buffer.data;
        const int64_t begin = call->workgroup[0] * {TILE}LL, n = call->arguments[2].i32;
        const int64_t end = begin + {TILE} < n ? begin + {TILE} : n;
        const float a = call->arguments[3].f32;
        for (int64_t i = begin; i < end; ++i) y[i] = a * x[i] + 1;
        return 0;
      }}""",
    "scale.cu": f"""extern "C" __global__ void scale(const float* x, float* y, int n, float a) {{
        const int begin = blockIdx.x * {TILE}, end = min(begin + {TILE}, n);
        for (int i = begin + threadIdx.x; i < end; i += 256) y[i] = a * x[i] + 1;
      }}""",
    "scale.comp": f"""#version 450
      layout(local_size_x = 256) in;
      layout(binding = 0) readonly buffer X {{ float x[]; }};
      layout(binding = 1) writeonly buffer Y {{ float y[]; }};
      layout(push_constant) uniform Numbers {{ int n; float a; }};
      void main() {{
        const uint begin = gl_WorkGroupID.x * {TILE}, end = min(begin + {TILE}, n);
        for (uint i = begin + gl_LocalInvocationID.x; i < end; i += 256) y[i] = a * x[i] + 1;
      }}""",
}
KERNEL = """kernels { name: "scale" code { data { file: "scale.c" } }
  code { data { file: "scale.cu" } block: 256 } code { data { file: "scale.comp" } } }"""


def scale(factor, source, target, tiled=False):
    tile = f'tile: "{4 * TILE}"' * tiled
    return f"""commands {{ dispatch {{ kernel: "scale" grid: "cdiv(n, {TILE})"
      arguments {{ read {{ buffer: "{source}" }} {tile} }}
      arguments {{ write {{ buffer: "{target}" }} {tile} }}
      arguments {{ i32: "n" }} arguments {{ f32: {factor} }} }} }}"""


def vector(name, field="name"):
    return f'{{ {field}: "{name}" type: F32 shape: "n" }}'


def entry(name, *commands, scratch=""):
    declared = " ".join(f'scratch {{ name: "{each}" size: "4 * n" }}' for each in scratch)
    return f"""entry_points {{ name: "{name}" dimensions {{ name: "n" min: 1 max: {GIBIBYTE} }}
      inputs {vector("x")} outputs {vector("y")}
      programs {{ targets: ["cpu", "cuda", "vulkan"] {declared} {" ".join(commands)} }} }}"""


def four_stages(buffers, tiled=False):
    return map(functools.partial(scale, tiled=tiled), (2, -1, 3, 1), buffers, buffers[1:])


HOOK = f'commands {{ hook {{ name: "middle" write {vector("p", "buffer")} }} }}'
STAGES = "\n".join(
    [
        f'name: "stages" {KERNEL}',
        entry("hooked", scale(2, "x", "p"), HOOK, scale(3, "p", "y"), scratch="p"),
        entry("built_in", scale(2, "x", "p"), scale(-1, "p", "p"), scale(3, "p", "y"), scratch="p"),
        entry("negate", scale(-1, "x", "y")),
        entry("chained", *four_stages("xpqry", tiled=True), scratch="pqr"),
        entry("unchained", *four_stages("xpqry"), scratch="pqr"),
        entry("in_place", *four_stages("xyyyy")),
        entry("step", scale(1, "x", "y")),
        entry("steps", scale(1, "x", "y"), *[scale(1, "y", "y")] * (STEPS - 1)),
    ]
)
SPLICED = (
    f'name: "spliced" imports {{ name: "stages" file: "../stages/module.shunt" }} {KERNEL}'
    + entry(
        "forward",
        f"""commands {{ call {{ function: "stages.hooked"
      inputs {vector("x", "buffer")} outputs {vector("y", "buffer")}
      splices {{ hook: "middle" write {vector("v")} {scale(-1, "v", "v")} }} }} }}""",
    )
)


def build_spliced(stages, path):
    b = Builder({"n": (1, IMAGE)})
    hooks = {"middle": lambda value: b.call(stages, value, entry="negate", out=value)}
    b.output("y", b.call(stages, b.input("x", "f32", ["n"]), entry="hooked", hooks=hooks))
    return b.save(path)


def ramp(count):
    return np.resize(np.arange(1009, dtype=np.float32), count)


def race(client, device, models, x, expected, calls):
    """Each model's median time for a call, in µs."""
    queue, given = client.queue(device), client.upload(device, x)
    output = client.zeros(device, x.shape, x.dtype)
    times = [[] for _ in models]
    for turn in range(TURNS):
        for model, own in zip(models, times, strict=True):
            queue.fill(output.buffer, 0xFF)
            queue.call(model, [given], [output]).wait()
            for _ in range(calls):
                start = time.perf_counter()
                queue.call(model, [given], [output]).wait()
                own.append(1e6 * (time.perf_counter() - start))
            if turn in (0, TURNS - 1) and not np.array_equal(output.numpy(), expected):
                sys.exit(f"{model} gave wrong outputs on {device}")
    return list(map(statistics.median, times))


def measure_hook(client, device, stages, spliced, built):
    x = ramp(IMAGE)
    models = spliced, built, stages.using(entry="built_in")
    hook, call, built_in = race(client, device, models, x, 3 * -2 * x + 1, 200)
    ratio = compare(f"{device}: a hook, against its kernel built in", hook, built_in, "1.05")
    compare("  the hook calls an entry point, and copies back", call, built_in)
    return ratio


def measure_chain(client, stages):
    x = ramp(GIBIBYTE)
    models = [stages.using(entry=name) for name in ("chained", "unchained", "in_place")]
    times = race(client, "cpu:0", models, x, 2 - 6 * x, 1)
    chained, unchained, in_place = (us / 1000 for us in times)
    compare(
        "cpu:0: a chain of four over 1 GiB, against unchained", chained, unchained, "0.50", "ms"
    )
    compare("  against stages rewritten to work in place", chained, in_place, unit="ms")
    return unchained / chained, in_place / chained


def measure_steps(client, device, stages):
    """The µs that each of STEPS dependent dispatches takes, in three arrangements."""
    queues = [client.queue(device) for _ in range(2)]
    pair = [client.zeros(device, [1], np.float32) for _ in range(2)]
    step, steps = stages.using(entry="step"), stages.using(entry="steps")

    def in_one_call():
        queues[0].call(steps, pair[:1], pair[1:]).wait()
        return pair[1]

    def submit(count):
        timeline = client.timeline()
        for i in range(STEPS):
            points = {"wait": [(timeline, i)], "signal": [(timeline, i + 1)]} if count > 1 else {}
            last = queues[i % count].call(step, [pair[i % 2]], [pair[1 - i % 2]], **points)
        last.wait()
        return pair[STEPS % 2]

    def timed(run):
        queues[0].fill(pair[0].buffer, 0).wait()
        start = time.perf_counter()
        result = run()
        taken = 1e6 * (time.perf_counter() - start) / STEPS
        if result.numpy()[0] != STEPS:
            sys.exit(f"{STEPS} steps on {device} gave {result.numpy()[0]}")
        return taken

    runs = in_one_call, functools.partial(submit, 1), functools.partial(submit, 2)
    return [statistics.median(timed(run) for _ in range(TURNS)) for run in runs]


def choose_devices(client, path):
    """The first of each backend."""
    chosen = {}
    for device in client.devices():
        if device.target in chosen or vulkan.is_software(device):
            continue
        try:
            client.load(path, device=device.name)
            chosen[device.target] = device.name
        except shunter.Error as error:
            print(f"{device.name} is left out: {error}")
    for target in {"cuda", "vulkan"} - {*chosen}:
        print(f"{target} is left out: {client.missing_devices().get(target, 'no GPU can run it')}")
    return chosen


def main():
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        paths = [
            pack(directory / "stages", STAGES, FILES),
            pack(directory / "spliced", SPLICED, FILES),
        ]
        paths.append(build_spliced(paths[0], directory / "built.shunt"))
        daemon = stack.enter_context(Daemon(directory / "daemon", ["--devices", "cpu,cuda,vulkan"]))
        client = stack.enter_context(shunter.connect(daemon.address))
        devices = choose_devices(client, paths[0])
        stages, *hooked = map(client.load, paths)
        print_row("", "Shunter", "baseline", "ratio", "target")
        hooks = [measure_hook(client, device, stages, *hooked) for device in devices.values()]
        chain, in_place = measure_chain(client, stages)
        figures = {
            "hook_time_vs_builtin": max(hooks),
            "tile_chain_speedup": chain,
            "tile_chain_speedup_over_in_place": in_place,
        }
        ways = "in_one_call", "across_submissions", "across_queues"
        print(
            "\n{:<16}{:>20}{:>20}{:>20}".format(
                "a step, in us", *(w.replace("_", " ") for w in ways)
            )
        )
        for target, device in devices.items():
            costs = measure_steps(client, device, stages)
            print("{:<16}{:>20.2f}{:>20.2f}{:>20.2f}".format(device, *costs))
            figures |= {f"{target}_step_us_{way}": us for way, us in zip(ways, costs, strict=True)}
    print(json.dumps({key: round(value, 3) for key, value in figures.items()}))


if __name__ == "__main__":
    main()
