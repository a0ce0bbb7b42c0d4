"""What the soak's processes share."""

import dataclasses
import time
from pathlib import Path

# Seconds after which a wait counts as a hang.
PATIENCE = 90
COUNTS = ("answers", "refusals", "cancellations", "lost_to_deaths")


@dataclasses.dataclass(frozen=True)
class Stage:
    """Every number has one writer and no lock, since a process may be killed at any moment."""

    address: str
    devices: list[str]
    max_unfinished: int
    # The modules, which are named "weighty0" and so on, have this many bytes of weights.
    modules: int
    module_bytes: int
    # One more, which clients load and unload, with its number and bytes.
    spare: tuple[Path, int, int]
    # By client: when it last finished a round, and its COUNTS.
    heartbeats: object
    counts: object
    # By device: when its worker was last replaced, or infinity if that is under way.
    recovered: object
    stopping: object

    def count(self, client, name):
        self.counts[client * len(COUNTS) + COUNTS.index(name)] += 1

    def totals(self):
        return {name: sum(self.counts[place :: len(COUNTS)]) for place, name in enumerate(COUNTS)}

    def beat(self, client):
        self.heartbeats[client] = time.monotonic()
