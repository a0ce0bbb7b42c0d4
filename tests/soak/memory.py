"""Whether a process's memory stays flat."""

import contextlib
import re
import statistics
from pathlib import Path

from tests.support.processes import held_by

# How far the end may stand above the start: a part of it, and a fixed amount. Clients come and go,
# and so do their rings and buffers.
GROWTH = 0.1
SLACK = {"heap bytes": 8 << 20, "fds": 32, "mappings": 32}


def available_bytes():
    return int(re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[1]) << 10


class Watch:
    def __init__(self, name):
        self._name, self._pid, self._samples = name, None, []

    def sample(self, pid):
        """Only the last process to have the part is judged."""
        if pid != self._pid:
            self._pid, self._samples = pid, []
        with contextlib.suppress(OSError, TypeError):
            status = Path(f"/proc/{pid}/status").read_text()
            heap = int(re.search(r"RssAnon:\s+(\d+)", status)[1]) << 10
            self._samples.append((heap, *held_by(pid)))

    def judge(self):
        """Prints the second quarter of its life against the last. Returns what has grown."""
        quarter, grown = len(self._samples) // 4, []
        if quarter == 0:
            return [f"{self._name} lived too briefly for its memory to be judged"]
        for (what, slack), values in zip(
            SLACK.items(), zip(*self._samples, strict=True), strict=True
        ):
            early = statistics.median_low(values[quarter : 2 * quarter])
            late = statistics.median_low(values[-quarter:])
            line = f"{self._name}: {early:,} and then {late:,} {what}"
            print(line)
            if late > early * (1 + GROWTH) + slack:
                grown.append(line)
        return grown
