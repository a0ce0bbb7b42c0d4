"""Tells the user what a compilation is doing."""

import sys
import time


class Progress:
    """Writes one line per step to standard error, with the seconds since the start."""

    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._start = time.monotonic()

    def __call__(self, step: str) -> None:
        if self._shown:
            print(f"[{time.monotonic() - self._start:5.1f} s] {step}", file=sys.stderr, flush=True)
