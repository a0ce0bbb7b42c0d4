"""The chunks that stay in the daemon's buffers from one task to another."""

import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import shunter

from .graph import Key, Shape, Source
from .memory import allocate, footprint

# Each buffer holds an fd in the daemon.
MAX_BUFFERS = 1024

Chunk = tuple[str, Shape]


@dataclass
class Claim:
    """Whoever gets one must fill its tensor and `settle` it, whatever happens."""

    tensor: shunter.Tensor | None = None
    settled: threading.Event = field(default_factory=threading.Event)

    def settle(self, *, filled: bool) -> None:
        if not filled:
            self.tensor = None
        self.settled.set()


class Residents:
    """A chunk is dropped when the last task that reads it has ended, and never before."""

    def __init__(
        self, daemon: shunter.Daemon, readers: Counter[Chunk], budgets: dict[str, int]
    ) -> None:
        """`readers` counts each chunk's tasks, and `budgets` has the bytes for each device."""
        self._daemon, self._readers, self._free = daemon, readers, dict(budgets)
        self._claims: dict[Chunk, dict[str | None, Claim]] = {}
        # Kept because new memory costs about as much as reading a chunk into it.
        self._spare: list[shunter.Buffer] = []
        self._buffers = 0
        self._lock = threading.Lock()

    def claim(
        self, key: Key, device: str, dtype: np.dtype[Any], shape: Shape, readers: int
    ) -> Claim | None:
        """None if it has fewer `readers` to come, is claimed already, or does not fit."""
        size = footprint(device, dtype.itemsize * int(np.prod(shape)))
        with self._lock:
            if self._readers[key[:2]] < readers or key[2] in self._claims.get(key[:2], ()):
                return None
            buffer = next((b for b in self._spare if (b.device, b.size) == (device, size)), None)
            if buffer is not None:
                self._spare.remove(buffer)
            # Outputs stay long, and would crowd out the buffers that shared inputs pass through.
            elif not size or not self._reserve(device, size, evict=readers > 1):
                return None
            claim = self._claims.setdefault(key[:2], {})[key[2]] = Claim()
        try:
            claim.tensor = (buffer or allocate(self._daemon, device, size)).view(dtype, shape)
        except (shunter.Error, OSError):  # Others have the memory. If worse, the task will fail.
            claim.settle(filled=False)
            return None
        return claim

    def _reserve(self, device: str, size: int, *, evict: bool) -> bool:
        while self._free.get(device, 0) < size or self._buffers == MAX_BUFFERS:
            old = next((b for b in self._spare if b.device == device), None)
            if old is None or not evict:
                return False
            self._drop(old)
        self._free[device] -= size
        self._buffers += 1
        return True

    def _drop(self, spare: shunter.Buffer) -> None:
        self._spare.remove(spare)
        spare.release()
        self._free[spare.device] += spare.size
        self._buffers -= 1

    def trim(self) -> None:
        """Gives back the buffers that hold no chunk."""
        with self._lock:
            for spare in list(self._spare):
                self._drop(spare)

    def find(self, key: Key | None) -> shunter.Tensor | None:
        """Waits if another task is reading it in."""
        if key is None:
            return None
        with self._lock:
            claim = self._claims.get(key[:2], {}).get(key[2])
        if claim is None:
            return None
        claim.settled.wait()
        return claim.tensor

    def read(self, source: Source, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Its data, from wherever that is."""
        tensor = self.find(source.key)
        if out is None:
            if tensor is not None:
                return tensor.numpy()
            out = np.empty(source.shape, source.dtype)
        if tensor is not None:
            out[...] = tensor.numpy()
        elif source.parts is not None:
            source.read(out, map(self.read, source.parts))
        elif out.size:
            source.read(out)
        return out

    def release(self, chunks: Iterable[Chunk]) -> None:
        """For a task whose work has ended."""
        with self._lock:
            for chunk in chunks:
                self._readers[chunk] -= 1
                if self._readers[chunk] <= 0:
                    del self._readers[chunk]
                    claims = self._claims.pop(chunk, {}).values()
                    self._spare += [each.tensor.buffer for each in claims if each.tensor]
