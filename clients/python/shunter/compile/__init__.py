"""Compiles PyTorch models and Triton kernels into modules. docs/compiling.md is the manual.

Only the names in __all__ are public. Neither PyTorch nor Triton is imported until it is needed.
"""

import importlib.metadata
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import manifest
from .description import Input, Output, TritonKernel
from .dimensions import check_ranges
from .errors import CompileError
from .progress import Progress

__all__ = ["CompileError", "Input", "Output", "TritonKernel", "from_torch", "from_triton"]

# The releases whose private interfaces the compiler uses.
_RELEASES = {"torch": "2.11", "triton": "3.6"}


def from_torch(
    model: Any,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    dimensions: Mapping[str, tuple[int, int]] | None = None,
    axes: Mapping[str, Sequence[str | None]] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    specialize: Sequence[Mapping[str, int]] = (),
    architectures: Sequence[str] | None = None,
    progress: bool = True,
) -> Path:
    """Writes a module that runs `model` on CUDA, and returns its path.

    Args:
        model: A torch.nn.Module on any device, or a torch.export.ExportedProgram.
        example_inputs: A tensor, a tuple of arguments or a dictionary of keyword arguments. Kernels
            are tuned for their sizes. None for an ExportedProgram.
        path: The file to write.
        dimensions: The least and greatest value of each size that varies, by name.
        axes: By input, the dimension of each leading axis, or None for a fixed axis. By default
            the dimensions are, in order, the leading axes of every input.
        input_names: By default, the names of the model's arguments.
        output_names: By default, the result's keys or fields, else "output", or "output_0" and on.
        specialize: Values of dimensions that each get a faster program of their own.
        architectures: Such as ["sm_90"]. By default this machine's GPU, else sm_90 and sm_80.
        progress: Whether to report each step on standard error.

    Raises:
        CompileError: The model cannot be compiled. Nothing has been written.
    """
    destination, report = Path(path), Progress(progress)
    mappings = [("dimensions", dimensions or {}), ("axes", axes or {})]
    for name, given in mappings + [("an entry of specialize", entry) for entry in specialize]:
        if not isinstance(given, Mapping):
            raise CompileError(f"{name} is {given!r}; expected a dictionary")
    ranges = check_ranges(dimensions or {})
    manifest.check_destination(destination)
    producer = _producer("torch", "triton")
    report("loading PyTorch")
    import torch

    from . import capture, kernels, torch_source

    capabilities = kernels.choose_capabilities(architectures)
    if not isinstance(model, torch.export.ExportedProgram):
        report("exporting the model")
        model = capture.export(model, example_inputs, ranges, axes)
    elif example_inputs is not None:
        raise CompileError("an ExportedProgram has its own example inputs; pass None")
    report("decomposing operations")
    captured = capture.capture(model, ranges, axes, input_names, output_names)
    contents = torch_source.build(captured, specialize, capabilities, report)
    return _write(contents, producer, destination, report)


def from_triton(
    kernel: TritonKernel,
    path: str | os.PathLike[str],
    *,
    architectures: Sequence[str] | None = None,
    progress: bool = True,
) -> Path:
    """Writes a module that launches one @triton.jit kernel, and returns its path.

    `architectures`, `progress` and errors are as for from_torch.
    """
    destination, report = Path(path), Progress(progress)
    if not isinstance(kernel, TritonKernel):
        raise CompileError(f"the kernel is a {type(kernel).__name__}; expected a TritonKernel")
    manifest.check_destination(destination)
    producer = _producer("triton")
    from . import kernels, triton_source

    contents = triton_source.build(kernel, kernels.choose_capabilities(architectures), report)
    return _write(contents, producer, destination, report)


def _producer(*packages: str) -> str:
    """Checks the packages' versions, and names them."""
    found = []
    for package in packages:
        try:
            version = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            version = "none"
        if not version.startswith(_RELEASES[package] + "."):
            raise CompileError(
                f"compiling needs {package} {_RELEASES[package]}, and {version} is installed "
                "(pip install -r requirements/compile.txt)"
            )
        found.append(f"{package} {version}")
    return f"shunter.compile with {', '.join(found)}"


def _write(contents: manifest.Contents, producer: str, path: Path, report: Progress) -> Path:
    manifest.pack(contents, producer, path)
    report(f"wrote {str(path)!r}, {path.stat().st_size / 2**20:.1f} MiB")
    return path
