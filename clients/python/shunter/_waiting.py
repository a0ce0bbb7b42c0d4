"""Waiting in asyncio."""

from __future__ import annotations

import asyncio

from shunter import _native


async def until(notice: _native.Notice) -> None:
    """Returns once the notice's fd is readable."""
    loop = asyncio.get_running_loop()
    fd, readable = _native.notice_fd(notice), asyncio.Event()
    loop.add_reader(fd, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(fd)
