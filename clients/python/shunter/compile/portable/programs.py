"""Writes a recording as a program of the module format."""

import re
from collections.abc import Mapping, Sequence

from ..manifest import Contents, Message
from . import checks_first
from .arithmetic import Number, at_least, number
from .recording import Buffer, Command, Copy, Dispatch, Range, Read, Recording, Require, accesses
from .targets import Kernel

# What IREE's kernels assume of every buffer, and what it rounds allocations up to.
ALIGNMENT = 64
# IREE's CPU kernels have 16 bits for it.
_MAX_GRID_DEPTH = 65535
_MAX_TEXT_LENGTH = 1024


class Writer:
    """Writes one program, and adds the weights and kernels that it names to `contents`."""

    def __init__(self, contents: Contents, kernels: Mapping[str, Kernel]) -> None:
        self._contents = contents
        self._kernels = kernels
        self._kernel_names: dict[str, str] = {}
        self._names: dict[Buffer, str] = {}
        # The buffers whose place an output has taken.
        self._outputs: dict[Buffer, Range] = {}
        self._scratch: list[Message] = []

    def write(self, setup: Sequence[Command], way: Recording, outputs: Sequence[Range]) -> Message:
        """`setup` is what could not be done while compiling, so that each call repeats it."""
        commands = [*setup, *way.commands]
        changed = dict.fromkeys(
            p.buffer for each in commands for p, written in accesses(each) if written
        )
        # IREE may work in place on an input or a weight, so it gets a copy.
        originals = [buffer for buffer in changed if buffer.name or buffer.content is not None]
        first = [
            {
                "copy": {
                    "from": self._range(Range.whole(buffer)),
                    "to": {"buffer": self._add_scratch(buffer)},
                }
            }
            for buffer in originals
        ]
        written = set(changed) - set(originals)
        for result, output in zip(way.results, outputs, strict=True):
            buffer, size = result.range.buffer, output.size
            alone = buffer.size in (size, (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT)
            if buffer in written - set(self._outputs) and result.range.offset.value == 0 and alone:
                self._outputs[buffer] = output
            else:
                commands.append(Copy(result.range.part(0, size), output))

        checked = Recording(way.stem, requirements=dict(way.requirements))
        for command in commands:
            if isinstance(command, Dispatch):
                fits = at_least(number(_MAX_GRID_DEPTH), command.grid[2])
                checked.require(fits, f"the inputs are too large for {command.export}")
            checked.commands.append(command)
        return {
            "commands": first + [self._command(command) for command in checks_first.order(checked)],
            "scratch": self._scratch,
            "requirements": [
                _requirement(holds, f"{message} (it needs {holds})")
                for holds, message in checked.requirements.items()
                if not way.depends_on_data(holds)
            ],
        }

    def _command(self, command: Command) -> Message:
        if isinstance(command, Require):
            message = f"{command.message}, given the values of its inputs"
            return {"require": _requirement(command.holds, message)}
        if isinstance(command, Read):
            element = self._range(command.source) | {"size": None, "type": command.type}
            return {"read": {"name": command.variable, "from": element}}
        if isinstance(command, Copy):
            return {
                "copy": {"from": self._range(command.source), "to": self._range(command.target)}
            }
        if not isinstance(command, Dispatch):
            return {"fill": {"to": self._range(command.target), "byte": command.byte}}
        export, kernel = command.export, self._kernels[command.export]
        if export not in self._kernel_names:
            self._kernel_names[export] = self._contents.add_kernel(
                _printable(export), [kernel.code]
            )
        arguments: list[Message] = [
            {"write" if written else "read": self._binding(part)}
            for part, written in command.bindings[: kernel.bindings]
        ]
        arguments += [{"i32": str(value)} for value in command.constants[: kernel.constants]]
        grid = [str(axis) for axis in command.grid]
        dispatch = {"kernel": self._kernel_names[export], "grid": grid, "arguments": arguments}
        return {"label": _printable(export), "dispatch": dispatch}

    def _binding(self, part: Range) -> Message:
        # It may take in the padding, which an output lacks.
        return self._range(part) | ({"size": None} if part.buffer in self._outputs else {})

    def _range(self, part: Range) -> Message:
        return {
            "buffer": self._name(part.buffer),
            "offset": _text(part.offset),
            "size": str(part.size),
        }

    def _name(self, buffer: Buffer) -> str:
        if buffer in self._outputs:
            return self._outputs[buffer].buffer.name
        if buffer not in self._names and buffer.content is not None:
            self._names[buffer] = self._contents.add_weight(buffer.content)
        return self._names.get(buffer) or buffer.name or self._add_scratch(buffer)

    def _add_scratch(self, buffer: Buffer) -> str:
        self._names[buffer] = name = f"scratch#{len(self._scratch)}"
        self._scratch.append({"name": name, "size": str(buffer.size)})
        return name


def _requirement(holds: Number, message: str) -> Message:
    return {"holds": str(holds), "message": _printable(message)}


def _text(value: Number) -> str | None:
    return None if value.value == 0 else str(value)


def _printable(text: str) -> str:
    return re.sub(r"[^ -~]", "?", text)[:_MAX_TEXT_LENGTH]
