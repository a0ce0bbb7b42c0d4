"""Runs IREE's host program, in its HAL dialect, on symbolic sizes, and records what it asks of the
device. Its work can run in that program's order, so fences and barriers are dropped."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from iree.compiler import ir

from ..errors import CompileError
from . import mlir, recording, scalars, toolchain
from .arithmetic import Number, equal, negate, number
from .recording import Buffer, Command, Copy, Dispatch, Range, Recording, View
from .refusal import DependsOnDataError, RefusalError

MAX_WAYS = 16
MAX_STEPS = 2_000_000
# The module format's limit.
MAX_COMMANDS = 65536

# These make or use only what a module has no need of. Each of their results is a token.
_WITHOUT_EFFECT = {
    *("hal.allocator.resolve_memory_properties", "hal.buffer.assert", "hal.buffer_usage"),
    *("hal.buffer.allocation.preserve", "hal.command_buffer.execution_barrier"),
    *("hal.command_buffer.finalize", "hal.device.allocator", "hal.device.queue.barrier"),
    *("hal.device.queue.dealloca", "hal.device.queue.flush", "hal.devices.get"),
    *("hal.encoding_type", "hal.executable.create", "hal.fence.create", "hal.fence.join"),
    *("hal.fence.signal", "hal.memory_type"),
}


def record(
    module: Any,
    inputs: Sequence[View],
    written: Mapping[str, Sequence[bool]],
    parameters: Mapping[str, bytes],
) -> tuple[list[Command], list[Recording]]:
    """Returns the commands that prepare the weights, and each way through `main`.

    `written` tells, for each kernel, which of its bindings it may write.
    """
    top = [view.operation for view in module.body.operations]
    functions = {mlir.symbol(op): op for op in top if op.name == "util.func"}
    stem = "element_"
    while any(size.mentions(stem) for view in inputs for size in view.shape):
        stem += "_"
    program = _Program(functions, written, parameters, stem)
    start = _Run(program, [])
    for op in top:
        if op.name == "util.global" and "initial_value" in op.attributes:
            value = number(op.attributes["initial_value"].value)
            program.variables[mlir.symbol(op)] = value
        elif op.name == "util.initializer":
            start.call(op, [])
    program.started = True

    ways: list[Recording] = []
    pending: list[list[bool]] = [[]]
    while pending:
        given = pending.pop()
        run = _Run(program, list(given))
        run.recording.results = run.call(program.functions["main"], list(inputs))
        ways.append(run.recording)
        pending += [[*run.choices[:at], False] for at in range(len(given), len(run.choices))]
        if len(ways) + len(pending) > MAX_WAYS:
            raise RefusalError(run.last_branch, f"its branches on sizes go over {MAX_WAYS} ways")
    return start.recording.commands, ways


@dataclasses.dataclass
class _Program:
    functions: dict[str, Any]
    written: Mapping[str, Sequence[bool]]
    parameters: Mapping[str, bytes]
    stem: str
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Its initializers have run.
    started: bool = False


class _Run:
    """Takes `choices` at the first branches that the dimensions' ranges leave open, and adds to
    them the true side of each later one."""

    def __init__(self, program: _Program, choices: list[bool]) -> None:
        self._program = program
        self._steps = itertools.count()
        self.choices = choices
        self.last_branch = ""
        self.recording = Recording(program.stem)

    def call(self, function: Any, arguments: list[Any]) -> list[Any]:
        if not function.regions[0].blocks:
            raise RefusalError(mlir.symbol(function), "the function has no body")
        values: dict[Any, Any] = {}
        block = function.regions[0].blocks[0]
        while True:
            values.update(zip(block.arguments, arguments, strict=True))
            for view in block.operations:
                op = view.operation
                operands = [values[each] for each in op.operands]
                if next(self._steps) > MAX_STEPS or len(self.recording.commands) > MAX_COMMANDS:
                    raise _refusal(op, f"its loops run for over {MAX_COMMANDS} commands")
                if op.name == "util.return":
                    return operands
                if op.name == "cf.br":
                    block, arguments = op.successors[0], operands
                elif op.name == "cf.cond_br":
                    (flag,), *sides = _groups(op, operands)
                    side = 0 if self._choose(op, flag) else 1
                    block, arguments = op.successors[side], sides[side]
                else:
                    values.update(zip(op.results, self._execute(op, operands), strict=True))

    def _choose(self, op: Any, flag: Number) -> bool:
        conditions = self.recording.conditions
        if flag.value is not None:
            return bool(flag.value)
        if self.recording.depends_on_data(flag):
            raise DependsOnDataError(mlir.place(op.location))
        if flag in conditions or negate(flag) in conditions:
            return flag in conditions
        self.last_branch = mlir.place(op.location)
        if len(conditions) == len(self.choices):
            if len(conditions) == MAX_WAYS:
                raise _refusal(op, "the number of its passes depends on a dimension")
            self.choices.append(True)
        chosen = self.choices[len(conditions)]
        conditions.append(flag if chosen else negate(flag))
        return chosen

    def _require(self, op: Any, holds: Number, message: str) -> None:
        if holds.value == 0 and not self.recording.conditions:
            raise _refusal(op, f"no call could succeed: {message}")
        if holds.value != 1:
            self.recording.require(holds, f"{mlir.place(op.location)}: {message}".lstrip(": "))

    def _execute(self, op: Any, operands: list[Any]) -> Sequence[Any]:
        if op.name in _WITHOUT_EFFECT:
            return [object() for _ in op.results]
        if op.name.startswith("hal.command_buffer.") and operands and isinstance(operands[0], list):
            operands[0].extend(self._commands(op, operands[1:]))
            return []
        if op.name.startswith("hal.device.queue.") and not op.results:
            self.recording.commands.extend(self._commands(op, operands[4:]))
            return []
        for family in (self._on_host, self._on_memory):
            if (results := family(op, operands)) is not None:
                return results
        try:
            if len(op.results) != 1:
                raise scalars.NotArithmeticError
            return [
                scalars.evaluate(op, operands, lambda x: self._require(op, x, "a size is negative"))
            ]
        except scalars.NotArithmeticError:
            if any(isinstance(x, Number) and self.recording.depends_on_data(x) for x in operands):
                raise DependsOnDataError(mlir.place(op.location)) from None
            raise _refusal(op, f"it needs {op.name} on the host") from None

    def _on_host(self, op: Any, operands: list[Any]) -> Sequence[Any] | None:
        attributes, program = op.attributes, self._program
        match op.name, operands:
            case "util.call", _:
                return self.call(program.functions[attributes["callee"].value], operands)
            case "util.global.load", _:
                return [program.variables.get(attributes["global"].value)]
            case "util.global.store", [value]:
                if program.started:
                    raise _refusal(op, "it keeps state from one call to the next")
                program.variables[attributes["global"].value] = value
                return []
            case "util.null", _:
                return [None]
            case "util.cmp.eq" | "util.cmp.ne", [a, b]:
                return [number(int((a is b) == (op.name == "util.cmp.eq")))]
            case "util.optimization_barrier" | "util.assume.int", _:
                return operands
            case "cf.assert", [holds]:
                self._require(op, holds, attributes["msg"].value)
                return []
            case "util.status.check_ok", [status]:
                message = attributes["message"].value if "message" in attributes else "it failed"
                self._require(op, equal(status, 0), message)
                return []
            case "hal.devices.count", _:
                return [number(1)]
            case "hal.device.query", _:
                if attributes["category"].value in ("hal.device.id", "hal.executable.format"):
                    return [number(1), number(1)]
            case "hal.fence.await", _:
                return [number(0)]
            case "hal.executable.lookup.function", _:
                return [attributes["entry_point"].value[-1]]
            case "hal.command_buffer.create", _:
                return [[]]
            case "hal.element_type", _:
                kind = attributes["type"].value
                if isinstance(kind, ir.IntegerType | ir.FloatType):
                    return [number(max(kind.width // 8, 1))]
        return None

    def _on_memory(self, op: Any, operands: list[Any]) -> Sequence[Any] | None:
        match op.name, operands:
            case "util.buffer.constant", _ if isinstance(op.attributes["value"], ir.StringAttr):
                return [Range.holding(op.attributes["value"].value_bytes)]
            case "io_parameters.load", _:
                *_, keys, offsets, _, _, sizes = _groups(op, operands)
                weights = (self._program.parameters[key.buffer.content.decode()] for key in keys)
                return list(map(Range.part, map(Range.holding, weights), offsets, sizes))
            case "util.buffer.constant", _:
                return [Range.holding(toolchain.bytes_of(op.attributes["value"]))]
            case "hal.allocator.import", [*_, source, offset, size]:
                return [number(1), source.part(offset, size)]
            case "hal.allocator.allocate" | "hal.device.queue.alloca", [*_, size]:
                return [Range.whole(Buffer(size))]
            case "hal.ex.file.from_memory", [_, _, source, offset, size, _]:
                return [source.part(offset, size)]
            case "hal.buffer.subspan", [source, offset, size]:
                return [source.part(offset, size)]
            case "hal.buffer.length" | "util.buffer.size", [source]:
                return [source.size]
            case "hal.buffer.allocation.discard" | "hal.buffer.allocation.is_terminal", _:
                return [number(1)]
            case "hal.buffer.load", [source, offset]:
                width = max(scalars.width_of(op.result.type) // 8, 1)
                return [self._load(op, source.part(offset, width))]
            case "hal.buffer.store", [value, target, offset]:
                width = max(scalars.width_of(op.operands[0].type) // 8, 1)
                stored = recording.repeat(scalars.bits_of(value), width, target.part(offset, width))
                self.recording.commands.extend(stored)
                return []
            case "hal.buffer_view.create", [source, offset, size, element, _, *shape]:
                return [View(source.part(offset, size), shape, element.value)]
            case "hal.buffer_view.buffer", [view]:
                return [view.range]
            case "hal.buffer_view.dim", [view]:
                return [view.shape[op.attributes["index"].value]]
            case "hal.buffer_view.assert", [view, element, _, *shape]:
                if element.value != view.element_bytes:
                    raise CompileError("IREE has changed the type of an input")
                for given, expected in zip(view.shape, shape, strict=True):
                    self._require(op, equal(given, expected), "an input has the wrong shape")
                return []
        return None

    def _load(self, op: Any, source: Range) -> Any:
        kind, place = op.result.type, mlir.place(op.location)
        if source.buffer.content is None and not self._program.started:
            raise DependsOnDataError(place)
        bits = self.recording.read(source, scalars.width_of(kind), place)
        if bits.value is None and isinstance(kind, ir.FloatType):
            raise DependsOnDataError(place)
        return scalars.from_bits(bits, kind)

    def _commands(self, op: Any, operands: list[Any]) -> list[Command]:
        """Of an operation on a command buffer or a queue, given the operands that both have."""
        match op.name.rpartition(".")[2].removesuffix("_buffer"), operands:
            case "execute", [commands]:
                return list(commands)
            case "copy" | "update" | "read", [source, *_, start, target, offset, size]:
                return [Copy(source.part(start, size), target.part(offset, size))]
            case "fill", [target, offset, size, pattern]:
                width = scalars.width_of(op.operands[len(op.operands) - 1].type) // 8
                return list(recording.repeat(pattern, width, target.part(offset, size)))
            case "dispatch", [_, export, x, y, z, *_]:
                *_, constants, buffers, offsets, sizes = _groups(op, [None, *operands])
                ranges = map(Range.part, buffers, offsets, sizes)
                bindings = list(zip(ranges, self._program.written[export], strict=True))
                return [Dispatch(export, [x, y, z], bindings, constants)]
        raise _refusal(op, f"it needs {op.name}")


def _groups(op: Any, operands: list[Any]) -> list[list[Any]]:
    rest = iter(operands)
    return [list(itertools.islice(rest, size)) for size in op.attributes["operandSegmentSizes"]]


def _refusal(op: Any, reason: str) -> RefusalError:
    return RefusalError(mlir.place(op.location), reason)
