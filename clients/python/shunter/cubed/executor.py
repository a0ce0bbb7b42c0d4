"""The executor that Cubed calls."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import psutil
from cubed.backend_array_api import xp_name
from cubed.primitive.types import CubedArrayProxy
from cubed.runtime.types import DagExecutor
from cubed.utils import convert_to_bytes

from . import cluster, plan
from .devices import Devices
from .errors import ComputeError
from .local import LocalRun
from .projection import Limits
from .storage import Stored
from .summary import Summary

MAX_WORKERS = 256


class ShunterExecutor(DagExecutor):  # type: ignore[misc]
    """Runs Cubed's chunk functions as kernels in a daemon. docs/arrays.md is the manual.

    Args:
        address: As for `shunter.connect`. Under Dask, each worker connects to it.
        device: The device to try first. By default a GPU, if there is one.
        device_mem: The most memory to take on a device, in bytes or such as "8GB". By default three
            quarters of it. Under Dask it is for each task.
        max_workers: The most tasks at once, each with the Spec's `allowed_mem`. By default one for
            each core.
        dask: Arguments for `distributed.Client`, to run the tasks on that cluster.
        debug: Runs one task and one kernel at a time, in the plan's order, on the calling thread.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        device: str | None = None,
        device_mem: int | str | None = None,
        max_workers: int | None = None,
        dask: Mapping[str, Any] | None = None,
        debug: bool = False,
    ) -> None:
        if xp_name != "numpy":
            raise ComputeError(
                f"Cubed was imported with the backend {xp_name}, and Shunter traces NumPy's; unset "
                "CUBED_BACKEND_ARRAY_API_MODULE before importing Cubed"
            )
        limit = None if device_mem is None else convert_to_bytes(device_mem)
        if limit == 0:
            raise ValueError("device_mem must be above 0")
        if max_workers is not None and max_workers not in range(1, MAX_WORKERS + 1):
            raise ValueError(f"max_workers is {max_workers!r}; it must be from 1 to {MAX_WORKERS}")
        self._settings = cluster.Settings(address, device, limit, debug)
        self._max_workers, self._dask = max_workers, None if dask is None else dict(dask)
        # Cubed compares executors by these.
        super().__init__(**vars(self._settings), max_workers=max_workers, dask=self._dask)
        self.summary: Summary | None = None
        """Of the last computation to end well."""

    @property
    def name(self) -> str:
        return "shunter"

    def execute_dag(
        self, dag: Any, callbacks: Any = None, spec: Any = None, **options: Any
    ) -> None:
        """Cubed calls this. Under Dask, `options` such as `retries` go to Cubed's own executor."""
        self.summary = None
        gatherer = options.pop("_gatherer", None)
        if self._dask is not None:
            options |= {"spec": spec, "compute_kwargs": self._dask}
            self.summary = cluster.run(dag, self._settings, callbacks, **options)
            return
        settings, requested = self._settings, plan.requested_arrays()
        if gatherer is not None:
            requested = set()
        workers = int(self._max_workers or min(len(os.sched_getaffinity(0)), MAX_WORKERS))
        host = psutil.virtual_memory().total
        if spec is not None:
            host = min(host, workers * spec.allowed_mem)
        with contextlib.closing(Devices(settings.address, settings.device)) as devices:
            limits = Limits.of(host, devices.all, settings.device_mem)
            held = gatherer.stored if gatherer else None
            run = LocalRun(dag, devices, limits, workers, settings.debug, requested, held)
            run.run(callbacks)
            if gatherer is not None:
                gatherer.fill(devices.all[0], devices.daemon, run.residents)
            self.summary = run.summary()

    def to_torch(self, array: Any, **options: Any) -> Any:
        """Computes a Cubed array as a PyTorch tensor: on the GPU for CUDA, and else on the CPU.

        `options` are as for `compute`. Chunks that fit in the daemon never reach storage.
        """
        from .tensors import Gatherer

        if self._dask is not None:
            raise ComputeError("to_torch needs the daemon of this machine, and not Dask")
        proxy = CubedArrayProxy(array._zarray, array._zarray.chunks)
        gatherer = Gatherer(Stored(array.name, proxy, shared=False))
        array.compute(executor=self, _return_in_memory_array=False, _gatherer=gatherer, **options)
        return gatherer.result
