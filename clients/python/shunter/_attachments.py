"""Files and functions of this process, which the daemon's work can use."""

from __future__ import annotations

import atexit
import functools
import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from shunter import _arrays, _native

atexit.register(_native.stop_callbacks)


class HasFileno(Protocol):
    def fileno(self) -> int: ...


class File:
    """An open file that work on `device` can read or write, from `Daemon.file`.

    It is released when nothing refers to it.
    """

    def __init__(self, client: _native.Client, device: str, file: int | HasFileno) -> None:
        if not isinstance(file, int):
            if not hasattr(file, "fileno"):
                raise TypeError(f"expected an fd or an open file, not {type(file).__name__}")
            # The worker sees only what has reached the kernel.
            getattr(file, "flush", lambda: None)()
            file = file.fileno()
        self._handle = _native.import_file(client, device, file)
        self.device = device

    def release(self) -> None:
        """Releases it now. Work already submitted keeps it until that work ends."""
        _native.release_file(self._handle)

    def __repr__(self) -> str:
        return f"<shunter.File on {self.device}>"


def _answer(
    function: Callable[..., object], *tensors: tuple[int, tuple[int, ...], Any]
) -> bytes | None:
    try:
        function(*[np.ndarray(shape, _arrays.dtype_of(n), data) for n, shape, data in tensors])
    except BaseException as error:
        text = "".join(traceback.format_exception_only(error)).strip()
        return text.encode(errors="backslashreplace")
    return None


class Callback:
    """A function that programs on `device` can call, from `Daemon.callback`.

    It is released when nothing refers to it.
    """

    def __init__(self, client: _native.Client, device: str, function: Callable[..., object]):
        if not callable(function):
            raise TypeError(f"expected a function, not {type(function).__name__}")
        if inspect.iscoroutinefunction(function):
            raise TypeError("a callback cannot be async, since nothing would await it")
        self._handle = _native.create_callback(client, device, functools.partial(_answer, function))
        self.device = device

    def release(self) -> None:
        """Releases it now. Work already submitted can still call it."""
        _native.release_callback(self._handle)

    def __repr__(self) -> str:
        return f"<shunter.Callback on {self.device}>"


Attach: TypeAlias = Mapping[str, File | Callback | Callable[..., object] | int | HasFileno]


def device_of(attach: Attach) -> str:
    """That of the first handle, or else an empty string."""
    return next((v.device for v in attach.values() if isinstance(v, File | Callback)), "")


def handles(client: _native.Client, device: str, attach: Attach) -> list[_native.Attachment]:
    """Makes one on `device` for each value that is not a handle yet."""

    def handle(name: str, value: Any) -> File | Callback:
        if isinstance(value, File | Callback):
            return value
        if isinstance(value, int) or hasattr(value, "fileno"):
            return File(client, device, value)
        if callable(value):
            return Callback(client, device, value)
        raise TypeError(
            f"attachment {name!r} is a {type(value).__name__}; "
            "it must be a function, an open file, an fd, or a handle to one"
        )

    return [(name, handle(name, value)._handle) for name, value in attach.items()]
