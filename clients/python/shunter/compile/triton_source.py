"""Turns the description of a user's Triton kernel into an entry point."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import triton
from triton.backends.nvidia.compiler import CUDAOptions

from . import dimensions, expression, kernels
from .description import Input, Output, TritonKernel
from .errors import CompileError
from .manifest import ALIGNMENT, TYPE_SIZES, Contents, Message, check_name
from .progress import Progress

_TRITON_TYPES = {"bool": "u1", "f16": "fp16", "f32": "fp32", "f64": "fp64"}


def build(description: TritonKernel, capabilities: Sequence[int], progress: Progress) -> Contents:
    ranges = dimensions.check_ranges(description.dimensions)
    values = _bind(description)
    corners = [dict(zip(ranges, c, strict=True)) for c in itertools.product(*ranges.values())]
    if not 1 <= len(description.grid) <= 3:
        raise CompileError(f"the grid has {len(description.grid)} axes; expected 1 to 3")
    grid = [str(axis) for axis in description.grid]
    for axis in grid:
        expression.evaluate(axis, corners[-1])

    entry_point: Message = {"name": "forward", "dimensions": dimensions.to_messages(ranges)}
    entry_point |= {"inputs": [], "outputs": [], "programs": []}
    signature: dict[str, str] = {}
    constants: dict[str, object] = {}
    aligned: set[str] = set()
    varying: dict[str, str] = {}
    arguments: list[Message] = []
    fills: list[Message] = []
    for parameter in description.function.params:
        name, value = parameter.name, values[parameter.name]
        if isinstance(value, Input | Output) and not parameter.is_constexpr:
            written = isinstance(value, Output)
            entry_point["outputs" if written else "inputs"].append(_parameter(name, value))
            signature[name] = "*" + _TRITON_TYPES.get(value.type, value.type)
            aligned.add(name)
            arguments.append({"write" if written else "read": {"buffer": name}})
            if isinstance(value, Output) and value.zeroed:
                fills.append({"label": f"zero {name}", "fill": {"to": {"buffer": name}}})
        elif parameter.is_constexpr or value is None or isinstance(value, bool):
            signature[name] = "constexpr"
            constants[name] = value
        elif isinstance(value, float):
            wide = parameter.annotation_type == "fp64"
            signature[name] = "fp64" if wide else "fp32"
            arguments.append({"f64" if wide else "f32": value})
        elif isinstance(value, int | str):
            reached = {int(expression.evaluate(str(value), corner)) for corner in corners}
            wide = parameter.annotation_type == "i64" or max(map(abs, reached)) >= 2**31
            signature[name] = "i64" if wide else "i32"
            arguments.append({signature[name]: str(value)})
            if isinstance(value, str):
                varying[name] = f"({value}) % {ALIGNMENT} == 0"
            elif value % ALIGNMENT == 0:
                aligned.add(name)
        else:
            raise CompileError(
                f"argument {name!r} is a {type(value).__name__}; expected an Input, an Output, "
                "a number, None or an expression"
            )
    if not entry_point["outputs"]:
        raise CompileError("the kernel has no Output among its arguments")

    # Triton only loads vectors when it knows that sizes and strides divide evenly.
    cases = [(" && ".join(varying.values()), aligned | set(varying))] if varying else []
    contents = Contents(entry_point)
    for when, promised in [*cases, ("", aligned)]:
        progress(f"compiling {description.function.__name__} for {when or 'any size'}")
        kernel = kernels.Kernel(
            description.function, signature, constants, frozenset(promised), description.options
        )
        program = {"targets": ["cuda"], "when": when, "scratch": [], "commands": list(fills)}
        with kernels.without_line_information():
            binaries = [kernel.compile(capability) for capability in capabilities]
        kernels.add_dispatch(contents, program, binaries, grid, arguments)
        entry_point["programs"].append(program)
    return contents


def _bind(description: TritonKernel) -> dict[str, Any]:
    """The value of every parameter, defaults included."""
    function = description.function
    if not isinstance(function, triton.JITFunction):
        raise CompileError(
            f"the function is a {type(function).__name__}, not a @triton.jit function; under "
            "@triton.autotune or @triton.heuristics, pass its .fn and the chosen values"
        )
    known = {field.name for field in dataclasses.fields(CUDAOptions)}
    if unknown := sorted(set(description.options) - known):
        raise CompileError(f"Triton has no option {unknown[0]!r}")
    try:
        bound = function.signature.bind(**description.arguments)
    except TypeError as error:
        raise CompileError(f"arguments of {function.__name__}: {error}") from error
    bound.apply_defaults()
    return dict(bound.arguments)


def _parameter(name: str, tensor: Input | Output) -> Message:
    check_name("tensor", name)
    if tensor.type not in TYPE_SIZES:
        raise CompileError(f"{name!r} has type {tensor.type!r}; known: {', '.join(TYPE_SIZES)}")
    if isinstance(tensor.shape, str):
        raise CompileError(f"{name!r} has shape {tensor.shape!r}; expected a list of axes")
    shape = [str(axis) for axis in tensor.shape]
    return {"name": name, "type": tensor.type, "shape": shape, "alignment": ALIGNMENT}
