"""The handles that a queue makes for plain functions and files."""

from __future__ import annotations

import collections
import fcntl
import inspect
import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from shunter import _attachments, _native
from shunter._attachments import Attach, Callback, File

_SECONDS_BETWEEN_SWEEPS = 0.05


class _Use(NamedTuple):
    handle: File | Callback
    latest: _native.Submission


def _identity(value: Any) -> Hashable | None:
    """Equal for values that one handle can serve. None if it is not to be shared."""
    if isinstance(value, File | Callback):
        return None
    if not _attachments.is_file(value):
        # Each look-up of a method makes another object. A handle keeps the ids from being reused.
        if inspect.ismethod(value):
            return id(value.__self__), id(value.__func__)
        return value if inspect.isbuiltin(value) else id(value)
    fd = _attachments.flushed_fd(value)
    try:
        # An fd's number may have passed to another file.
        status = os.fstat(fd)
        return status.st_dev, status.st_ino, fcntl.fcntl(fd, fcntl.F_GETFL)
    except (OSError, OverflowError):
        return None


class QueuedAttachments:
    """Gives a queue's unfinished calls one handle for each function or file.

    A handle goes with its last call, so that neither a timeout, which breaks it, nor a function
    that refers to the queue has a lasting effect.
    """

    def __init__(self, client: _native.Client, device: str) -> None:
        self._client = client
        self._device = device
        self._lock = threading.RLock()
        # In the order of their latest submissions, which is that in which those end.
        self._uses: collections.OrderedDict[Hashable, _Use] = collections.OrderedDict()
        self._sweeping = False

    def submit(
        self, attach: Attach, submit: Callable[[Sequence[_native.Attachment]], _native.Submission]
    ) -> _native.Submission:
        identities = {name: _identity(value) for name, value in attach.items()}
        self._sweep()
        handles = {}
        shared: dict[Hashable, File | Callback] = {}
        for name, value in attach.items():
            identity = identities[name]
            if (use := self._uses.get(identity)) and not _native.done(use.latest):
                shared[identity] = use.handle
            given = shared.get(identity, value)
            handles[name] = _attachments.handle(self._client, self._device, name, given)
            if identity is not None:
                shared[identity] = handles[name]
        submission = submit([(name, handle._handle) for name, handle in handles.items()])
        with self._lock:
            for identity, handle in shared.items():
                self._uses[identity] = _Use(handle, submission)
                self._uses.move_to_end(identity)
            if self._uses and not self._sweeping:
                threading.Thread(target=self._sweep_until_empty, daemon=True).start()
                self._sweeping = True
        return submission

    def _sweep(self) -> None:
        with self._lock:
            while self._uses and _native.done(next(iter(self._uses.values())).latest):
                self._uses.popitem(last=False)

    def _sweep_until_empty(self) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_SWEEPS)
            with self._lock:
                self._sweep()
                if not self._uses:
                    self._sweeping = False
                    return
