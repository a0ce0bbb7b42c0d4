"""Compiles models and kernels into modules. docs/compiling.md and docs/portable.md are the manual.

Only the names in __all__ are public. No compiler or framework is imported until it is needed.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import manifest, releases
from .builder import Builder
from .description import Input, Output, TritonKernel
from .dimensions import check_ranges
from .errors import CompileError
from .portable import targets as portable_targets
from .portable.api import from_jax, from_onnx, from_stablehlo
from .progress import Progress
from .values import Value

__all__ = [
    "Builder",
    "CompileError",
    "Input",
    "Output",
    "TritonKernel",
    "Value",
    "from_jax",
    "from_onnx",
    "from_stablehlo",
    "from_torch",
    "from_triton",
    "hook",
]


def from_torch(
    model: Any,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    targets: Sequence[str] = ("cuda",),
    dimensions: Mapping[str, tuple[int, int]] | None = None,
    axes: Mapping[str, Sequence[str | None]] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    specialize: Sequence[Mapping[str, int]] = (),
    architectures: Sequence[str] | None = None,
    cpu: str | None = None,
    progress: bool = True,
) -> Path:
    """Writes a module that runs `model`, and returns its path.

    Args:
        model: A torch.nn.Module on any device, or a torch.export.ExportedProgram.
        example_inputs: A tensor, a tuple of arguments or a dictionary of keyword arguments. Kernels
            are tuned for their sizes. None for an ExportedProgram.
        path: The file to write.
        targets: Any of "cuda", through Inductor, and "cpu" and "vulkan", through IREE.
        dimensions: The least and greatest value of each size that varies, by name.
        axes: By input, the dimension of each leading axis, or None for a fixed axis. By default
            the dimensions are, in order, the leading axes of every input.
        input_names: By default, the names of the model's arguments.
        output_names: By default, the result's keys or fields, else "output", or "output_0" and on.
        specialize: Values of dimensions that each get a faster CUDA program of their own.
        architectures: Such as ["sm_90"]. By default this machine's GPU, else sm_90 and sm_80.
        cpu: The oldest level of processor to run on. By default "x86-64-v3".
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
    portable = [target for target in portable_targets.choose(targets, cpu) if target.name != "cuda"]
    if "cuda" not in targets and (specialize or architectures):
        raise CompileError("specialize and architectures apply only to the target cuda")
    producer = releases.producer("torch", "triton", *[releases.IREE] * bool(portable))
    report("loading PyTorch")
    import torch

    from . import capture, kernels, torch_source

    capabilities = kernels.choose_capabilities(architectures) if "cuda" in targets else []
    if not isinstance(model, torch.export.ExportedProgram):
        report("exporting the model")
        model = capture.export(model, example_inputs, ranges, axes)
    elif example_inputs is not None:
        raise CompileError("an ExportedProgram has its own example inputs; pass None")
    report("decomposing operations")
    naming = ranges, axes, input_names, output_names
    contents = manifest.Contents({})
    if capabilities:
        contents = torch_source.build(
            capture.capture(model, *naming), specialize, capabilities, report
        )
    if portable:
        from .portable import entry_point, folding, torch_export

        captured = capture.capture(model, *naming, torch_export.decompositions())
        native = all(folding.runs_here(target.architecture) for target in portable)
        source = torch_export.read(captured, weights_apart=native)
        entry_point.build(contents, source, portable, report)
    return manifest.write(contents, producer, destination, report)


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
    producer = releases.producer("triton")
    from . import kernels, triton_source

    contents = triton_source.build(kernel, kernels.choose_capabilities(architectures), report)
    return manifest.write(contents, producer, destination, report)


def hook(tensor: Any, name: str) -> Any:
    """Marks a place in a PyTorch model where a caller of its module may change `tensor`.

    Use the result in place of `tensor`. In PyTorch it is a copy. Only the target "cuda" has these.
    """
    manifest.check_name("hook", name)
    from . import hook_operator

    return hook_operator.hook(tensor, name)
