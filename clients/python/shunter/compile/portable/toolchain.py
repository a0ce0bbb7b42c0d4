"""Runs IREE's compiler, as a process, so that its crashes become errors."""

import re
import subprocess
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from . import mlir
from .refusal import RefusalError

MAX_SECONDS = 3600
_MAX_REASON_LENGTH = 300
_HOLDER = """
    vm.module @holder {
      vm.rodata public @data dense<0> : vector<1xi8>
      vm.func private @get() -> !vm.buffer {
        %data = vm.const.ref.rodata @data : !vm.buffer
        vm.return %data : !vm.buffer
      }
      vm.export @get
    }"""


def run(content: bytes, flags: Sequence[str], folder: Path) -> bytes:
    """Compiles `content`. Paths in `flags` are relative to `folder`."""
    command = [find_tool("iree-compile"), "-", "--mlir-print-op-on-diagnostic=false", *flags]
    try:
        ran = subprocess.run(
            command, input=content, cwd=folder, capture_output=True, timeout=MAX_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise RefusalError("", f"IREE's compiler took over {MAX_SECONDS} seconds") from None
    if ran.returncode == 0:
        return ran.stdout
    found = re.search(r"^(.*?)error: (.*)", ran.stderr.decode(errors="replace"), re.MULTILINE)
    if found is None:
        raise RefusalError("", f"IREE's compiler crashed with status {ran.returncode}")
    position, reason = found[1].strip(": "), found[2]
    if named := re.match(r"(loc\(.*?\)): (.*)", reason):
        position, reason = mlir.place(named[1]), named[2]
    # What follows is the whole operation, or the whole target.
    reason = re.split(r": (?:%|\"\w+\.)| for backend #", reason)[0][:_MAX_REASON_LENGTH]
    place = "" if position.startswith("<") else position
    raise RefusalError(place if named else place.rpartition("/")[2], f"IREE says: {reason}")


def bytes_of(constant: Any) -> bytes:
    """A constant's bytes, as IREE lays them out. The bindings cannot read them, but it writes each
    read-only segment of a program as a file in a ZIP archive."""
    with constant.context, ir.Location.unknown():
        module = ir.Module.parse(_HOLDER)
        (segment,) = (op for op in mlir.within(module) if op.name == "vm.rodata")
        segment.attributes["value"] = constant
        segment.attributes["mime_type"] = ir.StringAttr.get("application/octet-stream")
    with tempfile.TemporaryDirectory(prefix="shunter-compile-") as name:
        run(mlir.to_bytes(module), ["--compile-mode=vm", "-o", "data.zip"], Path(name))
        with zipfile.ZipFile(Path(name) / "data.zip") as archive:
            return archive.read("data.bin")
