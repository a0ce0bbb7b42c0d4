"""The public functions that compile through IREE. Importing this imports no compiler."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import manifest, releases
from ..progress import Progress
from .source import Source
from .targets import NAMES, choose


def from_onnx(
    model: Any,
    path: str | os.PathLike[str],
    *,
    targets: Sequence[str] = NAMES,
    dimensions: Mapping[str, tuple[int, int]] | None = None,
    constants: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    cpu: str | None = None,
    progress: bool = True,
) -> Path:
    """Writes a module that runs an ONNX model, and returns its path.

    Args:
        model: The path of an .onnx file, or an onnx.ModelProto.
        path: The file to write.
        targets: Any of "cpu", "vulkan" and "cuda".
        dimensions: The least and greatest value of any of the model's own dimensions, by name.
        constants: Arrays for inputs that are to be fixed, such as shapes and axes, by name.
        input_names: By default, the model's own.
        output_names: By default, the model's own.
        cpu: The oldest level of processor to run on. By default "x86-64-v3".
        progress: Whether to report each step on standard error.

    Raises:
        CompileError: The model cannot be compiled. Nothing has been written.
    """

    def read() -> Source:
        from . import onnx_source

        return onnx_source.read(model, dimensions, constants, input_names, output_names)

    return _compile(read, ["onnx"], path, targets, cpu, progress)


def from_stablehlo(
    model: bytes | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    targets: Sequence[str] = NAMES,
    dimensions: Mapping[str, tuple[int, int]] | None = None,
    axes: Mapping[str, Sequence[str | None]] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    cpu: str | None = None,
    progress: bool = True,
) -> Path:
    """Writes a module that runs a StableHLO function, and returns its path.

    Args:
        model: A file's path, or its bytes: MLIR, as text or bytecode.
        dimensions: The least and greatest value of each size that varies, by name.
        axes: By input, the dimension of each leading axis, or None for a fixed axis. By default
            the axes that vary in each input are the dimensions, in order.

    The other arguments, and errors, are as for from_onnx.
    """

    def read() -> Source:
        from . import stablehlo_source

        return stablehlo_source.read(model, dimensions, axes, input_names, output_names)

    return _compile(read, [], path, targets, cpu, progress)


def from_jax(
    function: Any,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    targets: Sequence[str] = NAMES,
    dimensions: Mapping[str, tuple[int, int]] | None = None,
    axes: Mapping[str, Sequence[str | None]] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    cpu: str | None = None,
    progress: bool = True,
) -> Path:
    """Writes a module that runs a JAX function, with any Pallas kernels, and returns its path.

    Args:
        function: A function of arrays, or a jax.export.Exported. Its constants become weights.
        example_inputs: An array or jax.ShapeDtypeStruct, a tuple of arguments or a dictionary of
            keyword arguments. Only their shapes and types are used. None for an Exported.
        dimensions: The least and greatest value of each size that varies, by name.
        axes: By input, the dimension of each leading axis, or None for a fixed axis. By default
            the dimensions are, in order, the leading axes of every input. An Exported has its own.

    The other arguments, and errors, are as for from_onnx.
    """

    def read() -> Source:
        from . import jax_source

        naming = dimensions, axes, input_names, output_names
        return jax_source.read(function, example_inputs, *naming)

    return _compile(read, ["jax"], path, targets, cpu, progress)


def _compile(
    read: Callable[[], Source],
    packages: Sequence[str],
    path: str | os.PathLike[str],
    targets: Sequence[str],
    cpu: str | None,
    progress: bool,
) -> Path:
    destination, report, chosen = Path(path), Progress(progress), choose(targets, cpu)
    manifest.check_destination(destination)
    producer = releases.producer(*packages, releases.IREE)
    from . import entry_point

    report("reading the model")
    contents = manifest.Contents({})
    entry_point.build(contents, read(), chosen, report)
    return manifest.write(contents, producer, destination, report)
