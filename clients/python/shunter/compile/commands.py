"""Translates Inductor's list of allocations and launches into a program of the module format."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen import wrapper
from torch._inductor.utils import LineContext
from torch.utils._python_dispatch import _disable_current_modes

from . import expression, kernels, matvec, tuning
from .capture import TYPE_NAMES
from .dimensions import Point
from .errors import CompileError, unsupported
from .generated import GeneratedKernel, Variant
from .inductor import Lowered, ZeroLine
from .library import LibraryCall, dense_strides
from .manifest import Contents, Message
from .progress import Progress

_IGNORED_LINES = (
    LineContext,
    wrapper.CommentLine,
    wrapper.EnterDeviceContextManagerLine,
    wrapper.ExitDeviceContextManagerLine,
    wrapper.FreeIfNotReusedLine,
    wrapper.FreeLine,
    wrapper.NullLine,
    wrapper.SymbolicCallArgLine,
)


@dataclasses.dataclass(frozen=True)
class Compilation:
    """What the programs of one module share."""

    contents: Contents
    capabilities: Sequence[int]
    # Whether this machine has the first of those GPUs, on which kernels can be timed.
    tunes: bool
    progress: Progress


@dataclasses.dataclass
class _Allocation:
    name: str
    # In bytes.
    size: Any
    is_scratch: bool = False
    type: str | None = None
    # Stored when first used.
    weight: Any = None


@dataclasses.dataclass(frozen=True)
class _Place:
    allocation: _Allocation
    # In bytes.
    offset: Any = 0


def translate(
    compilation: Compilation, lowered: Lowered, outputs: Sequence[str], example: Point
) -> Message:
    """Returns the program, and adds its weights and kernels to the module's contents."""
    return _Translator(compilation, lowered, example).translate(outputs)


def _is_comment(line: Any) -> bool:
    return isinstance(line, str) and line.startswith("#")


def _is_library_call(line: Any) -> bool:
    return isinstance(line, wrapper.ExternKernelOutLine) and isinstance(line.node, LibraryCall)


class _Translator:
    def __init__(self, compilation: Compilation, lowered: Lowered, example: Point) -> None:
        self._compilation = compilation
        self._lowered = lowered
        self._example = example
        self._graph = lowered.graph
        self._program: Message = {"targets": ["cuda"], "scratch": [], "commands": []}
        # By Inductor's names.
        self._places: dict[str, _Place] = {}
        self._scratch: list[_Allocation] = []
        self._definitions: dict[str, str] = {}
        self._kernels: dict[str, tuple[GeneratedKernel, Variant]] = {}
        # By a generated kernel's name and the parameters that are weights, or by a product.
        self._binaries: dict[tuple[str, frozenset[str]] | matvec.Product, list[Any]] = {}

    def translate(self, outputs: Sequence[str]) -> Message:
        for name, source in (self._lowered.sources | self._graph.constants).items():
            if isinstance(source, str):
                size = self._bytes(self._graph.graph_inputs_original[name])
                self._places[name] = _Place(_Allocation(source, size))
            else:
                self._places[name] = _Place(_Allocation("", source.nbytes, weight=source))
        launches = [line for line in self._graph.wrapper_code.lines if not self._declare(line)]
        results = zip(outputs, self._graph.graph_outputs, strict=True)
        copies = [left for name, node in results if (left := self._bind_output(name, node))]
        self._program["scratch"] += [
            {"name": allocation.name, "size": self._text(allocation.size), "type": allocation.type}
            for allocation in self._scratch
            if allocation.is_scratch
        ]
        for line in launches:
            if isinstance(line, ZeroLine):
                fill = {"to": self._range(self._places[line.name])}
                self._program["commands"].append({"label": "zero a workspace", "fill": fill})
            elif isinstance(line, wrapper.KernelCallLine):
                self._dispatch(line)
            elif line.node.command == "matvec":
                self._matvec(line.node)
            else:
                self._library_call(line.node)
        for name, place, size in copies:
            copy = {"from": self._range(place) | {"size": self._text(size)}, "to": {"buffer": name}}
            self._program["commands"].append({"label": f"copy to {name}", "copy": copy})
        return self._program

    def _declare(self, line: Any) -> bool:
        """Takes in a line that only names something. False for one that becomes a command."""
        node: Any = getattr(line, "node", None)
        if isinstance(line, wrapper.AllocateLine):
            allocation = _Allocation(f"scratch.{node.get_name()}", self._bytes(node), True)
            allocation.type = TYPE_NAMES.get(node.get_dtype())
            self._scratch.append(allocation)
            self._places[node.get_name()] = _Place(allocation)
        elif isinstance(line, wrapper.ReuseLine):
            self._places[line.reused_as.get_name()] = self._places[node.get_name()]
        elif isinstance(line, wrapper.ReinterpretLine):
            self._places[line.reused_as.get_name()] = self._place(line.layout.view)
        elif isinstance(line, wrapper.KernelDefinitionLine):
            self._definitions[line.kernel_name] = line.kernel_body
        elif isinstance(line, ZeroLine | wrapper.KernelCallLine) or _is_library_call(line):
            if isinstance(node, LibraryCall) and node.command == "hook":
                self._places[node.get_name()].allocation.is_scratch = False
                self._places[node.get_name()] = self._place(node.inputs[0])
            return False
        elif not isinstance(line, _IGNORED_LINES) and not _is_comment(line):
            raise self._refusal(line)
        return True

    def _refusal(self, line: Any) -> CompileError:
        for operation in self._graph.operations:
            if isinstance(operation, ir.ExternKernel) and not isinstance(operation, LibraryCall):
                name = operation.op_overload or operation.python_kernel_name
                if name:
                    return unsupported(name, "PyTorch runs it with a built-in kernel")
        return unsupported(line if isinstance(line, str) else type(line).__name__)

    def _bytes(self, buffer: Any) -> Any:
        return buffer.get_layout().storage_size() * buffer.get_dtype().itemsize

    def _place(self, node: Any) -> _Place:
        while isinstance(node, ir.MutableBox):
            node = node.data
        name = node.get_name()
        while name not in self._places:
            # A buffer that stands for another after a kernel has changed it in place.
            name = self._graph.scheduler.mutation_real_name[name]
        base = self._places[name]
        if not isinstance(node, ir.ReinterpretView):
            return base
        offset = node.layout.offset * node.get_dtype().itemsize
        return _Place(base.allocation, base.offset + offset)

    def _bind_output(self, name: str, node: Any) -> tuple[str, _Place, Any] | None:
        """Has the result written straight into the output, or else says what to copy there."""
        shape, same = node.get_size(), self._graph.sizevars.statically_known_equals
        axes = zip(shape, node.get_stride(), dense_strides(shape, range(len(shape))), strict=True)
        if 0 in shape:
            return None
        for extent, has, wants in axes:
            if not same(extent, 1) and not same(has, wants):
                self._graph.sizevars.check(sympy.Eq(extent, 1) | sympy.Eq(has, wants))
        place = self._place(node)
        size = sympy.prod(shape) * node.get_dtype().itemsize
        allocation = place.allocation
        if allocation.is_scratch and place.offset == 0 and same(allocation.size, size):
            allocation.name, allocation.is_scratch = name, False
            return None
        return name, place, size

    def _text(self, size: Any) -> str:
        if isinstance(size, wrapper.SymbolicCallArg):
            size = size.inner_expr
        size = self._graph.sizevars.remove_precomputed_replacements(sympy.sympify(size))
        return expression.write(size, self._lowered.names)

    def _number(self, size: Any) -> int:
        return int(expression.evaluate(self._text(size), self._example))

    def _range(self, place: _Place) -> Message:
        allocation = place.allocation
        if not allocation.name:
            with _disable_current_modes():
                content = allocation.weight.cpu().flatten().view(torch.uint8).numpy().tobytes()
            allocation.name = self._compilation.contents.add_weight(content)
        offset = self._text(place.offset) if place.offset != 0 else None
        return {"buffer": allocation.name, "offset": offset}

    def _view(self, node: Any, strides: Sequence[Any]) -> Message:
        return self._range(self._place(node)) | {
            "type": TYPE_NAMES[node.get_dtype()],
            "shape": [self._text(size) for size in node.get_size()],
            "strides": [self._text(stride) for stride in strides],
        }

    def _library_call(self, call: LibraryCall) -> None:
        operands = zip(call.operands.items(), call.inputs, strict=True)
        views = {name: self._view(node, operand.strides) for (name, operand), node in operands}
        if call.command == "hook":
            del views["write"]["strides"]
        else:
            views["out"] = self._view(call, call.get_stride())
        label = f"{call.command} {len(self._program['commands'])}"
        self._program["commands"].append({"label": label, call.command: views | call.settings})

    def _matvec(self, call: LibraryCall) -> None:
        operands = dict(zip(call.operands, call.inputs, strict=True))
        terms, outputs = map(int, operands["b"].get_size())
        product = matvec.Product(tuple(operands), terms, outputs, **call.settings)
        if product not in self._binaries:
            self._binaries[product] = [*map(product.compile, self._compilation.capabilities)]
        arguments = [{"read": self._range(self._place(node))} for node in operands.values()]
        arguments.append({"write": self._range(self._place(call))})
        binaries, grid = self._binaries[product], [str(product.blocks)]
        kernels.add_dispatch(self._compilation.contents, self._program, binaries, grid, arguments)

    def _dispatch(self, line: Any) -> None:
        if line.kernel_name not in self._kernels:
            self._kernels[line.kernel_name] = self._choose(line)
        kernel, variant = self._kernels[line.kernel_name]
        pointers, scalars = self._arguments(kernel, line)
        arguments: list[Message] = []
        for name, kind in kernel.signature.items():
            if kernel.is_constant(name):
                continue
            if name in pointers:
                access = "read" if name.startswith("in_ptr") else "write"
                arguments.append({access: self._range(pointers[name])})
            elif kind in ("i32", "i64"):
                arguments.append({kind: self._text(scalars[name])})
            else:
                raise unsupported(kernel.name, f"it takes a {kind} that depends on a dimension")
        grid = [self._text(axis) for axis in kernel.grid(variant, scalars)]
        weights = frozenset(n for n, p in pointers.items() if p.allocation.weight is not None)
        if (kernel.name, weights) not in self._binaries:
            self._binaries[kernel.name, weights] = [
                kernel.kernel(variant, capability, weights).compile(capability)
                for capability in self._compilation.capabilities
            ]
        binaries = self._binaries[kernel.name, weights]
        kernels.add_dispatch(self._compilation.contents, self._program, binaries, grid, arguments)

    def _arguments(
        self, kernel: GeneratedKernel, line: Any
    ) -> tuple[dict[str, _Place], dict[str, Any]]:
        pointers, scalars = {}, {}
        for (name, kind), given in zip(kernel.signature.items(), line.call_args, strict=False):
            if kind.startswith("*"):
                pointers[name] = self._places[given]
            else:
                is_named = isinstance(given, wrapper.SymbolicCallArg)
                scalars[name] = given.inner_expr if is_named else given
        return pointers, scalars

    def _choose(self, line: Any) -> tuple[GeneratedKernel, Variant]:
        compilation = self._compilation
        compilation.progress(f"  kernel {len(self._kernels) + 1} of {len(self._definitions)}")
        kernel = GeneratedKernel(line.kernel_name, self._definitions[line.kernel_name])
        if not compilation.tunes:
            return kernel, kernel.variants()[0]
        pointers, scalars = self._arguments(kernel, line)
        numbers = {name: self._number(size) for name, size in scalars.items()}
        sizes = {name: self._number(place.allocation.size) for name, place in pointers.items()}
        return kernel, tuning.fastest(kernel, compilation.capabilities[0], numbers, sizes)
