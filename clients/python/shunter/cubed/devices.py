"""A connection to a daemon, and the choice of a device for each program."""

import functools
import tempfile
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import shunter
from shunter.compile import CompileError

from . import modules
from .errors import ComputeError, UnsuitedError
from .schedule import Kernel, Program
from .user_kernel import UserKernel, check_signature

_Result = TypeVar("_Result")
_REFUSALS = (
    shunter.StatusCode.FAILED_PRECONDITION,
    shunter.StatusCode.INVALID_ARGUMENT,
    shunter.StatusCode.OUT_OF_RANGE,
    shunter.StatusCode.RESOURCE_EXHAUSTED,
    shunter.StatusCode.UNIMPLEMENTED,
)


@dataclass(frozen=True)
class Placement:
    """With no `device`, none can run it. `why` is what the devices before it said."""

    device: shunter.Device | None
    models: dict[Kernel, shunter.Model]
    why: str


def _rank(device: shunter.Device) -> int:
    """The daemon's own order."""
    software = device.description.endswith(", in software")
    return 3 if software else ("cuda", "vulkan", "cpu").index(device.target)


class Devices:
    """Any thread may use it. Closing it frees all that it has in the daemon."""

    def __init__(self, address: str | None, preferred: str | None) -> None:
        self.daemon = shunter.connect(address)
        self.all = sorted(self.daemon.devices(), key=lambda d: (d.name != preferred, _rank(d)))
        names = [device.name for device in self.all]
        if preferred not in (None, *names):
            self.close()
            raise ComputeError(f"the daemon has no device {preferred!r}; it has {names}")
        if not self.daemon.local:
            self.close()
            raise ComputeError(
                "the daemon must share memory with this process: connect to its socket or to a "
                "loopback address, and reach other machines through Dask"
            )
        self.compiled, self.compile_seconds = 0, 0.0
        self._done: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        self.daemon.close()

    def place(self, program: Program, own: UserKernel | None) -> Placement:
        """Compiles and loads its kernels, on the first device that takes them all."""
        return self._once(program, lambda: self._place(program, own))

    def _place(self, program: Program, own: UserKernel | None) -> Placement:
        reasons = []
        for device in self.all:
            try:
                models = {
                    kernel: self._once(
                        (kernel, device.name), functools.partial(self._load, kernel, device, own)
                    )
                    for kernel in program.kernels
                }
            except (UnsuitedError, CompileError) as error:
                reasons.append(f"{device.name}: {error}")
            else:
                return Placement(device, models, "; ".join(reasons))
        return Placement(None, {}, "; ".join(reasons))

    def _load(
        self, kernel: Kernel, device: shunter.Device, own: UserKernel | None
    ) -> shunter.Model:
        *inputs, root = kernel
        start = time.monotonic()
        if own is None or root.op != "call":
            module, compiled = modules.build(kernel, device.target, device.architecture)
        elif model := own.find(self.daemon, device.target):
            return model
        else:
            module, compiled = own.build(inputs, device)
        with self._lock:
            self.compiled += compiled
            self.compile_seconds += (time.monotonic() - start) * compiled
        with tempfile.NamedTemporaryFile(suffix=".shunt") as file:
            file.write(module)
            file.flush()
            try:
                model = self.daemon.load(file.name, device=device.name)
            except shunter.Error as error:
                if error.code not in _REFUSALS:
                    raise
                raise UnsuitedError(error.message) from error
        if root.op == "call":
            check_signature(model.signature, len(inputs))
        return model

    def _once(self, key: Hashable, make: Callable[[], _Result]) -> _Result:
        mine: Future[_Result] = Future()
        with self._lock:
            future: Future[_Result] = self._done.setdefault(key, mine)
        if future is mine:
            try:
                mine.set_result(make())
            except BaseException as error:
                mine.set_exception(error)
        return future.result()
