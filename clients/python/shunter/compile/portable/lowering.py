"""Has IREE turn a Source into kernels and a host program, for one target."""

import dataclasses
import functools
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import (
    cache,
    channels_last,
    confinement,
    device_values,
    host_values,
    mlir,
    races,
    spirv_division,
    spirv_repairs,
    toolchain,
    undefined_results,
)
from .refusal import FinalRefusalError, RefusalError
from .source import Source
from .targets import Export, Kernel, Target

FLAGS = [
    "--iree-input-demote-f64-to-f32=false",
    "--iree-torch-emit-async-entry-points=false",
    # These leave plain command buffers in the host program.
    "--iree-hal-memoization=false",
    "--iree-hal-indirect-command-buffers=false",
    "--iree-llvmcpu-debug-symbols=false",
]
_HOST_PROGRAM, _EXPORTS = "host.mlirbc", "exports.json"


@dataclasses.dataclass(frozen=True)
class Lowered:
    # A module in IREE's HAL dialect.
    host_program: Any
    exports: dict[str, Export]
    kernels: dict[str, Kernel]


class Lowering:
    def __init__(self, source: Source) -> None:
        self._source = source

    @functools.cached_property
    def _common(self) -> bytes:
        """The model at the end of IREE's `input` phase, which all targets share."""
        source = self._source
        with tempfile.TemporaryDirectory(prefix="shunter-compile-") as name:
            flags = [f"--iree-input-type={source.dialect}"]
            try:
                module = mlir.parse(_compile(source.mlir, "start", "input", flags, Path(name)))
            except RefusalError as error:
                raise FinalRefusalError(error.place, str(error)) from None
        module = mlir.inline_resources(module)
        host_values.keep_on_host(module)
        device_values.keep_on_device(module)
        confinement.confine(module)
        undefined_results.define(module)
        channels_last.convert(module)
        return mlir.to_bytes(module)

    def kernels_for(self, target: Target, flags: Sequence[str], folder: Path) -> bytes:
        """The model at the end of IREE's `executable-targets` phase."""
        if target.name != "vulkan":
            return _compile(self._common, "input", "executable-targets", flags, folder)
        module = mlir.parse(self._common)
        races.prevent(module)
        code = _compile(mlir.to_bytes(module), "input", "executable-targets", flags, folder)
        module = mlir.parse(code)
        spirv_repairs.repair(module)
        spirv_division.refine(module)
        return mlir.to_bytes(module)

    def lower(self, target: Target, flags: Sequence[str]) -> Lowered:
        flags = [*flags, *target.outputs]
        source = self._source
        key = source.mlir, json.dumps([source.dialect, *flags]).encode()
        files = cache.fetch(lambda: self._make(target, flags), *key)
        exports = {name: Export(**fields) for name, fields in json.loads(files[_EXPORTS]).items()}
        return Lowered(mlir.parse(files[_HOST_PROGRAM]), exports, target.kernels(files, exports))

    def _make(self, target: Target, flags: Sequence[str]) -> cache.Files:
        with tempfile.TemporaryDirectory(prefix="shunter-compile-") as name:
            folder = Path(name)
            # The later phase has kernels only as bytes.
            declared = self.kernels_for(target, flags, folder)
            program = _compile(declared, "executable-targets", "hal", flags, folder)
            files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        exports = {n: dataclasses.asdict(e) for n, e in _exports(mlir.parse(declared)).items()}
        return files | {_HOST_PROGRAM: program, _EXPORTS: json.dumps(exports).encode()}


def _compile(content: bytes, first: str, last: str, flags: Sequence[str], folder: Path) -> bytes:
    phases = [f"--compile-from={first}", f"--compile-to={last}", "--emit-mlir-bytecode"]
    return toolchain.run(content, [*phases, *FLAGS, *flags], folder)


def _exports(module: Any) -> dict[str, Export]:
    exports = {}
    for op in _export_operations(module):
        name, attributes = mlir.symbol(op), op.attributes
        if name in exports:
            raise RefusalError(mlir.place(op.location), f"two kernels are named {name}")
        layout = str(attributes["layout"])
        constants = re.search(r"constants = (\d+)", layout)
        bindings = re.findall(r"#hal\.pipeline\.binding<([^>]*)>", layout)
        sized = "workgroup_size" in attributes
        local = "workgroup_local_memory" in attributes
        exports[name] = Export(
            written=["ReadOnly" not in binding for binding in bindings],
            constants=int(constants[1]) if constants else 0,
            block=[axis.value for axis in attributes["workgroup_size"]] if sized else [],
            local_bytes=attributes["workgroup_local_memory"].value if local else 0,
        )
    return exports


def _export_operations(parent: Any) -> Iterator[Any]:
    for view in parent.operation.regions[0].blocks[0].operations:
        if view.operation.name == "hal.executable.export":
            yield view.operation
        elif view.operation.name in ("hal.executable", "hal.executable.variant"):
            yield from _export_operations(view)
