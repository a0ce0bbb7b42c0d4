"""Runs the commands that prepare weights, such as by tiling them, once, while compiling."""

import ctypes
import itertools
import platform
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .recording import Buffer, Command, Copy, Dispatch, Fill, Range, accesses
from .targets import Kernel

_ALIGNMENT = 256
# What each level adds, as Linux names it.
_FEATURES = {
    "x86-64": "",
    "x86-64-v2": "cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


class _Call(ctypes.Structure):
    """shunter_call. Each argument is two 64-bit words."""

    _fields_ = (
        ("abi_version", ctypes.c_uint32),
        ("argument_count", ctypes.c_uint32),
        ("arguments", ctypes.c_void_p),
        ("workgroup", ctypes.c_uint32 * 3),
        ("grid", ctypes.c_uint32 * 3),
    )


def runs_here(architecture: str) -> bool:
    if architecture not in _FEATURES:
        return architecture == platform.machine()
    present = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text()))
    levels = list(_FEATURES)[: list(_FEATURES).index(architecture) + 1]
    return all(present.issuperset(_FEATURES[level].split()) for level in levels)


def fold(commands: Sequence[Command], kernels: Mapping[str, Kernel]) -> None:
    """Makes weights of the buffers that `commands` write. Any kernels are for this processor."""
    arrays: dict[Buffer, Any] = {}

    def bytes_of(part: Range) -> Any:
        if part.buffer not in arrays:
            size = part.buffer.size.low
            block = np.zeros(size + _ALIGNMENT, np.uint8)
            arrays[part.buffer] = array = block[-block.ctypes.data % _ALIGNMENT :][:size]
            if part.buffer.content is not None:
                array[:] = np.frombuffer(part.buffer.content, np.uint8)
        return arrays[part.buffer][part.offset.low :][: part.size.low]

    library = None
    for command in commands:
        if isinstance(command, Dispatch):
            code = kernels[command.export].code
            library = library or _open(code["data"].content)
            buffers = [bytes_of(part) for part, _ in command.bindings]
            _dispatch(library[code["symbol"]], command, buffers)
        elif isinstance(command, Copy | Fill):
            value = bytes_of(command.source) if isinstance(command, Copy) else command.byte
            bytes_of(command.target)[:] = value
    for buffer in {part.buffer for each in commands for part, written in accesses(each) if written}:
        buffer.content = arrays.pop(buffer).tobytes()


def _open(library: bytes) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix="shunter-compile-", suffix=".so") as file:
        file.write(library)
        file.flush()
        return ctypes.CDLL(file.name)


def _dispatch(kernel: Any, command: Dispatch, buffers: Sequence[Any]) -> None:
    pairs = [(array.ctypes.data, array.size) for array in buffers]
    arguments = np.array(pairs + [(value.low, 0) for value in command.constants], np.int64)
    grid = tuple(axis.low for axis in command.grid)
    call = _Call(1, len(arguments), arguments.ctypes.data, (0, 0, 0), grid)
    for workgroup in itertools.product(*map(range, grid)):
        call.workgroup[:] = workgroup
        if (code := kernel(ctypes.byref(call))) != 0:
            raise RuntimeError(f"{command.export} returned {code}")
