"""What ran where, and why."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from cubed.utils import memory_repr


class Route(NamedTuple):
    """`where` is a device, "copy" for a task that computes nothing, or "python".

    `calls` has any of "kernel", "gemm" and "call", which is a user's own kernel.
    """

    operation: str
    where: str
    calls: tuple[str, ...] = ()
    why: str = ""


@dataclass(frozen=True)
class Summary:
    """Of one computation. Under Dask, nothing is projected or resident."""

    tasks: Counter[Route]
    compiled_kernels: int = 0
    # Summed over the threads that compiled.
    compile_seconds: float = 0
    projected_host_bytes: int = 0
    projected_device_bytes: int = 0
    # Of intermediate arrays.
    resident_chunks: int = 0
    spilled_chunks: int = 0

    def __str__(self) -> str:
        width = max((len(route.operation) for route in self.tasks), default=0)
        lines = [
            f"{route.operation:{width}} {count:6} tasks  {route.where:8}  "
            + "; ".join(filter(None, (" and ".join(route.calls), route.why)))
            for route, count in self.tasks.items()
        ]
        lines.append(f"Compiled {self.compiled_kernels} kernels in {self.compile_seconds:.1f} s.")
        if self.projected_host_bytes:
            lines.append(
                f"Projected {memory_repr(self.projected_host_bytes)} on the host and "
                f"{memory_repr(self.projected_device_bytes)} on a device. Of the intermediate "
                f"chunks, {self.resident_chunks} stayed in the daemon and {self.spilled_chunks} "
                "went to Zarr."
            )
        return "\n".join(line.rstrip() for line in lines)
