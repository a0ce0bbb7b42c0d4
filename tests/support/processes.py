"""What a process holds and uses."""

import resource
import time
from pathlib import Path


def held_by(pid):
    """Open files, and mappings of modules and shared memory."""
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    mapped = [line for line in maps if "/memfd:" in line or "/state/" in line]
    return len(list(Path(f"/proc/{pid}/fd").iterdir())), len(mapped)


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()


def cpu_seconds(pid):
    # The clock that clock_getcpuclockid gives on Linux.
    return time.clock_gettime(~pid << 3 | 2)
