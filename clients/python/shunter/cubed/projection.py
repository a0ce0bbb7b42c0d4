"""Works out, before a plan starts, how many tasks run at once and how much stays resident."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import shunter

from .errors import ComputeError
from .memory import footprint, is_host
from .operation import Traced


@dataclass(frozen=True)
class Needs:
    """Of one task, or of a worker that is ready for any of several. The last two are by device."""

    working: int = 0
    arenas: Mapping[str, int] = field(default_factory=dict)
    staging: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, task: Traced, device: str, reserved: int) -> Self:
        staging = 0 if is_host(device) else footprint(device, task.program.transfer_bytes)
        arena = footprint(device, task.program.arena_bytes)
        return cls(reserved + task.host_bytes, {device: arena}, {device: staging})

    @property
    def host(self) -> int:
        arenas = (size for device, size in self.arenas.items() if is_host(device))
        return self.working + sum(self.staging.values()) + sum(arenas)

    def __or__(self, other: "Needs") -> "Needs":
        def larger(a: Mapping[str, int], b: Mapping[str, int]) -> dict[str, int]:
            return {device: max(a.get(device, 0), b.get(device, 0)) for device in {**a, **b}}

        working = max(self.working, other.working)
        return Needs(
            working, larger(self.arenas, other.arenas), larger(self.staging, other.staging)
        )


@dataclass(frozen=True)
class Limits:
    host: int
    devices: Mapping[str, int]

    @classmethod
    def of(cls, host: int, devices: Iterable[shunter.Device], device_mem: int | None) -> Self:
        """By default a quarter of a device is left for its driver, weights and libraries."""
        sizes = {
            d.name: min(device_mem or d.memory_bytes * 3 // 4, d.memory_bytes) for d in devices
        }
        return cls(host, sizes)

    def check(self, label: str, needs: Needs) -> None:
        for device, size in needs.arenas.items():
            if size > self.devices[device]:
                raise ComputeError(
                    f"{label} needs {size:,} bytes on {device} for one task, and the limit is "
                    f"{self.devices[device]:,}; use smaller chunks or raise device_mem"
                )
        if needs.host > self.host:
            raise ComputeError(
                f"{label} needs {needs.host:,} bytes on the host for one task, and the limit is "
                f"{self.host:,}; use smaller chunks or raise allowed_mem"
            )

    def workers(self, needs: Needs) -> int:
        """How many fit."""
        shares = [self.devices[device] // size for device, size in needs.arenas.items()]
        return min([self.host // max(needs.host, 1), *shares])


@dataclass(frozen=True)
class Projection:
    resident: dict[str, int]
    host_bytes: int
    device_bytes: int


def project(
    limits: Limits, waves: Sequence[tuple[int, Needs]], wanted: Mapping[str, int]
) -> Projection:
    """Each wave is a number of workers and what each needs. Resident chunks get what all leave.

    `wanted` has the bytes of all the chunks that could be resident, by device.
    """
    host = max((count * needs.host for count, needs in waves), default=0)
    resident, on_device = {}, 0
    for device, limit in limits.devices.items():
        arenas = max((count * needs.arenas.get(device, 0) for count, needs in waves), default=0)
        resident[device] = min(limit - arenas, wanted.get(device, 0))
        if is_host(device):
            resident[device] = min(resident[device], limits.host - host)
            host += resident[device]
        on_device = max(on_device, arenas + resident[device])
    return Projection(resident, host, on_device)
