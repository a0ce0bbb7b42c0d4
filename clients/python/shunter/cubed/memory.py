"""Gets buffers from the daemon.

A worker faults in new host memory on one thread, which would hold up every task. So large host
buffers are made on the task's own thread, in huge pages, and imported.
"""

import ctypes
import fcntl
import mmap
import os

import shunter

_HUGE_PAGE = 2**21
_MAP_FIXED, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 23, 25

# Through ctypes, since the mmap module can neither choose an address nor let go of the GIL.
_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mmap.restype = ctypes.c_void_p
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def is_host(device: str) -> bool:
    return device.startswith("cpu")


def footprint(device: str, size: int) -> int:
    """The memory that a buffer takes."""
    page = _HUGE_PAGE if device.startswith("cuda") else 4096
    return -(-size // page) * page


def allocate(
    daemon: shunter.Daemon, device: str, size: int, *, pinned: bool = False
) -> shunter.Buffer:
    if size < _HUGE_PAGE or not (pinned or is_host(device)):
        return daemon.buffer(device, size, host=pinned)
    fd = os.memfd_create("shunter-chunks", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        _populate(fd, size)
        return daemon.import_buffer(device, fd, size)
    finally:
        os.close(fd)


def _populate(fd: int, size: int) -> None:
    """Whatever fails here, as on an older kernel, is left for the worker to do."""
    with mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE) as room:
        start = ctypes.addressof(ctypes.c_char.from_buffer(room))
        start += -start % _HUGE_PAGE
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if _libc.mmap(start, size, access, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != start:
            return
        # The kernel collapses only a range that has a page already.
        for offset in range(0, size - _HUGE_PAGE + 1, _HUGE_PAGE):
            ctypes.c_char.from_address(start + offset).value = b"\0"
        _libc.madvise(start, size - size % _HUGE_PAGE, _MADV_COLLAPSE)
        _libc.madvise(start, size, _MADV_POPULATE_WRITE)
