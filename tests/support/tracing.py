"""Shows tests what a daemon's devices have done."""

import contextlib
import json
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tests.support.daemon import Daemon


@contextlib.contextmanager
def tracing(daemon: Daemon, directory: Path, seconds: float) -> Iterator[set[str]]:
    """Starts a trace of that length. Afterwards the set has the names of its events."""
    names: set[str] = set()
    path = directory / "trace.json"
    command = ["shunter", "--address", daemon.address, "trace", "--seconds", str(seconds)]
    with subprocess.Popen([*command, "-o", path], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "recording" in process.stderr.readline()
            yield names
            assert process.wait() == 0
        finally:
            process.send_signal(signal.SIGKILL)
    names.update(event["name"] for event in json.loads(path.read_text())["traceEvents"])
