"""Asks Linux where pages and threads are, and confines the calling thread and what it starts."""

import contextlib
import ctypes
import errno
import mmap
import os
import re
import struct
from collections import Counter
from collections.abc import Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tests.numa.guest import CPUS

# x86-64's system calls.
_PRCTL, _MBIND, _SET_MEMPOLICY, _MOVE_PAGES = 157, 237, 238, 279
_MPOL_DEFAULT, _MPOL_INTERLEAVE = 0, 3
_CGROUPS = Path("/sys/fs/cgroup")


def _call(number: int, *arguments: int) -> None:
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, (number, *arguments))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def nodes_of(pid: int, address: int, size: int) -> set[int]:
    """The nodes that hold these bytes of a process. A page that it lacks gives a negated errno."""
    pages = np.arange(address - address % mmap.PAGESIZE, address + size, mmap.PAGESIZE)
    nodes = np.empty(len(pages), np.int32)
    _call(_MOVE_PAGES, pid, len(pages), pages.ctypes.data, 0, nodes.ctypes.data, 0)
    return set(nodes.tolist())


def private_bytes(pid: int) -> Counter[int]:
    """By node, the size of a process's pages that are no file's."""
    total: Counter[int] = Counter()
    for line in Path(f"/proc/{pid}/numa_maps").read_text().splitlines():
        if " file=" not in line:
            for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                total[int(node)] += int(pages) * mmap.PAGESIZE
    return total


def affinities(pid: int) -> list[tuple[str, set[int]]]:
    """The name and the CPUs of each of a process's threads."""
    threads = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            name = (task / "comm").read_text().strip()
            threads.append((name, os.sched_getaffinity(int(task.name))))
    return threads


def cpus_of(pid: int) -> set[int]:
    """Those that any of a process's threads may run on."""
    return set().union(*(cpus for _, cpus in affinities(pid)))


@contextlib.contextmanager
def running_on(node: int) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CPUS[node])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextlib.contextmanager
def interleaved() -> Iterator[None]:
    """Pages with no policy of their own go to each node in turn, whoever touches them."""
    both = ctypes.c_ulong(0b11)
    _call(_SET_MEMPOLICY, _MPOL_INTERLEAVE, ctypes.addressof(both), 64)
    try:
        yield
    finally:
        _call(_SET_MEMPOLICY, _MPOL_DEFAULT, 0, 0)


@contextlib.contextmanager
def in_cpuset(cpus: Set[int], nodes: Set[int]) -> Iterator[None]:
    """Unlike the others, this takes in the whole process. What it starts must end within it."""
    group = _CGROUPS / "confined"
    group.mkdir()
    try:
        (group / "cpuset.cpus").write_text(",".join(map(str, cpus)))
        (group / "cpuset.mems").write_text(",".join(map(str, nodes)))
        (group / "cgroup.procs").write_text("0")
        yield
    finally:
        (_CGROUPS / "cgroup.procs").write_text("0")
        group.rmdir()


def thread_without_mbind() -> ThreadPoolExecutor:
    """Its `mbind` fails as a container's does. Such a filter cannot be taken off again."""
    return ThreadPoolExecutor(1, initializer=_refuse_mbind)


def _refuse_mbind() -> None:
    load, jump_if_equal, answer = 0x20, 0x15, 0x06
    fail, allow = 0x00050000, 0x7FFF0000
    set_seccomp, filter_mode = 22, 2
    steps = [
        (load, 0, 0, 0),
        (jump_if_equal, 0, 1, _MBIND),
        (answer, 0, 0, fail | errno.EPERM),
        (answer, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    _call(_PRCTL, set_seccomp, filter_mode, ctypes.addressof(program))
