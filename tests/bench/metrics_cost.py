"""What metrics add to a small call: a daemon as it comes, against one with --no-worker-metrics."""

import contextlib
import json
import statistics
import time

import shunter

from tests.bench.rig import Rig, output_of, print_row
from tests.support.daemon import Daemon

# The difference is smaller than that between one process and the next. So there are several pairs
# of daemons, which take many short turns, and the figure is the median of the turns' ratios.
PAIRS = 6
TURNS = 16
MODES = {"launch": (4_000, 1), "hop": (10, 1_000)}
LABELS = {"launch": "submit and wait", "hop": "hop between queues"}


def _start(stack, directory, device, *flags):
    daemon = stack.enter_context(Daemon(directory, [*flags], devices=device.split(":")[0]))
    with shunter.connect(daemon.address) as client:
        Rig(directory, daemon, client).load_steps(device, "steps")
    return daemon


def _time(daemon, device, mode):
    words = mode, daemon.address, device, "steps", *MODES[mode]
    return json.loads(output_of("shunter-bench-client", *words))["p50"]


def measure_metrics(directory, device):
    times, scrapes = {mode: [] for mode in MODES}, []
    kind = "CPU" if device.startswith("cpu") else "GPU"
    for pair in range(PAIRS):
        with contextlib.ExitStack() as stack:
            counting = _start(stack, directory / f"{kind}-on-{pair}", device)
            bare = _start(stack, directory / f"{kind}-off-{pair}", device, "--no-worker-metrics")
            for turn in range(TURNS):
                for mode in MODES:
                    order = (counting, bare) if turn % 2 == 0 else (bare, counting)
                    taken = {daemon: _time(daemon, device, mode) for daemon in order}
                    times[mode].append((taken[counting], taken[bare]))
                start = time.perf_counter()
                counting.get("/metrics")
                scrapes.append(time.perf_counter() - start)
            done = f'shunter_work_total{{code="OK",device="{device}",tenant="default"}}'
            assert counting.metrics()[done] >= TURNS * sum(n * size for n, size in MODES.values())
            assert done not in bare.metrics()

    figures = {}
    for mode, pairs in times.items():
        ratio = statistics.median(on / off for on, off in pairs)
        cells = (f"{statistics.median(side):.2f} us" for side in zip(*pairs, strict=True))
        print_row(f"{kind}: {LABELS[mode]}, metrics on / off", *cells, f"{ratio:.3f}", "1.02")
        figures[f"{kind.lower()}_{mode}_with_metrics"] = ratio
    print_row(f"{kind}: a scrape", f"{statistics.median(scrapes) * 1e3:.2f} ms", "-", "-", "-")
    return figures
