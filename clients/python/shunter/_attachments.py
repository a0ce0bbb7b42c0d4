"""Files and functions of this process, which the daemon's work can use."""

from __future__ import annotations

import atexit
import functools
import inspect
import io
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self, TypeAlias

import numpy as np

from shunter import _arrays, _native
from shunter._error import Error, StatusCode

atexit.register(_native.stop_callbacks)

_WRAPPERS = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
# By module. Python may have been built without any of them.
_COMPRESSORS = {
    "gzip": "GzipFile",
    "bz2": "BZ2File",
    "lzma": "LZMAFile",
    "compression.zstd": "ZstdFile",
}


class HasFileno(Protocol):
    def fileno(self) -> int: ...


def is_file(value: object) -> bool:
    return isinstance(value, int) or hasattr(value, "fileno")


def flushed_fd(file: int | HasFileno) -> int:
    if isinstance(file, int):
        return file
    if not hasattr(file, "fileno"):
        raise TypeError(f"expected an fd or an open file, not {type(file).__name__}")
    inner: object = file
    while isinstance(inner, _WRAPPERS):
        inner = inner.buffer if isinstance(inner, io.TextIOWrapper) else inner.raw
    for module, name in _COMPRESSORS.items():
        if isinstance(inner, getattr(sys.modules.get(module), name, ())):
            raise TypeError(f"the fd of a {name} holds compressed bytes; use a plain file")
    # The worker sees only what has reached the kernel.
    getattr(file, "flush", lambda: None)()
    return file.fileno()


class File:
    """An open file that work on `device` can read or write, from `Daemon.file`.

    It is released at the end of a `with` block, or when nothing refers to it.
    """

    def __init__(self, client: _native.Client, device: str, file: int | HasFileno) -> None:
        self._handle = _native.import_file(client, device, flushed_fd(file))
        self.device = device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        _release_if_held(self)

    def release(self) -> None:
        """Releases it now. Work already submitted keeps it until that work ends."""
        _native.release_file(self._handle)

    def __repr__(self) -> str:
        return f"<shunter.File on {self.device}>"


def _check_ran(result: object) -> None:
    if inspect.iscoroutine(result):
        # Or Python would warn of it too.
        result.close()
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError(f"the callback returned a {type(result).__name__}, which nothing will run")


def _answer(
    function: Callable[..., object], *tensors: tuple[int, tuple[int, ...], Any]
) -> bytes | None:
    try:
        arrays = [np.ndarray(shape, _arrays.dtype_of(n), data) for n, shape, data in tensors]
        if (result := function(*arrays)) is not None:
            _check_ran(result)
    except BaseException as error:
        text = "".join(traceback.format_exception_only(error)).strip()
        return text.encode(errors="backslashreplace")
    return None


class Callback:
    """A function that programs on `device` can call, from `Daemon.callback`.

    It is released at the end of a `with` block, or when nothing refers to it. Its thread refers to
    the function, so if that refers back to this, only `with` or `release` lets the two go.
    """

    def __init__(self, client: _native.Client, device: str, function: Callable[..., object]):
        if not callable(function):
            raise TypeError(f"expected a function, not {type(function).__name__}")
        if inspect.iscoroutinefunction(function):
            raise TypeError("a callback cannot be async, since nothing would await it")
        self._handle = _native.create_callback(client, device, functools.partial(_answer, function))
        self.device = device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        _release_if_held(self)

    def release(self) -> None:
        """Releases it now. Work already submitted can still call it."""
        _native.release_callback(self._handle)

    def __repr__(self) -> str:
        return f"<shunter.Callback on {self.device}>"


def _release_if_held(handle: File | Callback) -> None:
    try:
        handle.release()
    except Error as error:
        # It has been released already, or has gone with its connection.
        if error.code not in (StatusCode.NOT_FOUND, StatusCode.FAILED_PRECONDITION):
            raise


Attach: TypeAlias = Mapping[str, File | Callback | Callable[..., object] | int | HasFileno]


def device_of(attach: Attach) -> str:
    """That of the first handle, or else an empty string."""
    return next((v.device for v in attach.values() if isinstance(v, File | Callback)), "")


def handle(client: _native.Client, device: str, name: str, value: Any) -> File | Callback:
    """Makes one on `device` unless the value is a handle already."""
    if isinstance(value, File | Callback):
        return value
    if is_file(value):
        return File(client, device, value)
    if callable(value):
        return Callback(client, device, value)
    raise TypeError(
        f"attachment {name!r} is a {type(value).__name__}; "
        "it must be a function, an open file, an fd, or a handle to one"
    )


def handles(client: _native.Client, device: str, attach: Attach) -> list[_native.Attachment]:
    return [(name, handle(client, device, name, value)._handle) for name, value in attach.items()]
