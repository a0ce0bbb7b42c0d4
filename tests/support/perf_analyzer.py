"""Runs Triton's load generator.

$SHUNTER_PERF_ANALYZER is a virtual environment that holds requirements/perf-analyzer.txt. Without
it, the program is looked for on PATH.
"""

import csv
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

_HOME = os.environ.get("SHUNTER_PERF_ANALYZER")

PROGRAM = f"{_HOME}/bin/perf_analyzer" if _HOME else shutil.which("perf_analyzer")
WHY_MISSING = "perf_analyzer is not on PATH, and SHUNTER_PERF_ANALYZER is not set"
# Not --request-count, with which it waits for ever if an answer comes before it starts to count.
BRIEFLY = "--measurement-interval", 250


def _environment() -> dict[str, str]:
    folders = list(Path(_HOME).glob("lib/*/site-packages/nvidia/cuda_runtime/lib")) if _HOME else []
    libraries = filter(None, [*map(str, folders), os.environ.get("LD_LIBRARY_PATH")])
    return os.environ | {"LD_LIBRARY_PATH": ":".join(libraries), "no_proxy": "127.0.0.1"}


def profile(
    server: Any, model: str, *flags: object, protocol: str = "grpc", clients: int = 1
) -> dict[str, float]:
    """The columns of its report, such as "Inferences/Second" and "p99 latency" in microseconds."""
    address = server.address if protocol == "grpc" else server.http_address
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.csv"
        command = [PROGRAM, "-m", model, "-i", protocol, "-u", address, "-f", report]
        # It then takes three windows, however much they differ.
        command += ["--stability-percentage", 999, "--concurrency-range", clients, *flags]
        result = subprocess.run(
            [str(word) for word in command],
            env=_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        if result.returncode != 0 or not report.exists():
            raise RuntimeError(f"perf_analyzer gave status {result.returncode}:\n{result.stdout}")
        (row,) = csv.DictReader(report.read_text().splitlines())
    return {column: float(value) for column, value in row.items() if value}
