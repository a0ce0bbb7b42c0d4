"""Composes the entry points of module files into one program. docs/programs.md is the manual."""

import contextlib
import inspect
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import _arrays
from . import manifest, values
from .callee import Callee, Imports
from .dimensions import check_ranges, to_messages
from .errors import CompileError
from .manifest import ALIGNMENT, TYPE_SIZES, Message, check_name
from .values import Block, Check, Size, Storage, Value, as_range, as_view, to_shape, to_size

_TARGETS = ("cpu", "cuda", "vulkan")
_MAX_MESSAGE_LENGTH = 1024
_MAX_TIMEOUT_SECONDS = 3600


class Builder:
    """Records commands in order, and saves them as a module whose entry point is "forward"."""

    def __init__(self, dimensions: Mapping[str, tuple[int, int]] | None = None) -> None:
        """`dimensions` has the least and greatest value of each size that varies, by name."""
        self._ranges = check_ranges(dimensions or {})
        self._contents = manifest.Contents({})
        self._imports = Imports()
        self._targets = set(_TARGETS)
        self._numbers = itertools.count()
        self._inputs: list[Value] = []
        self._outputs: list[Value] = []
        self._last_commands: list[Message] = []
        # Those that are open, the outermost first.
        self._blocks = [Block("program")]

    def input(self, name: str, type: str, shape: Sequence[Size]) -> Value:
        self._check_parameter("input", name)
        self._inputs.append(self._declare(name, "input", type, shape))
        return self._inputs[-1]

    def state(self, name: str, type: str, shape: Sequence[int]) -> Value:
        """An output that starts with what the last call left in it."""
        self._check_parameter("state", name)
        value = self._declare(name, "output", type, shape)
        if not all(isinstance(size, int) for size in value.shape):
            raise CompileError(f"state {name!r} is {value}, but its sizes must be numbers")
        value._storage.traits["state"] = True
        self._outputs.append(value)
        return value

    def output(self, name: str, value: Value, *, length: str | None = None) -> None:
        """Gives the caller what `value` holds at the end of the program.

        `length` names another output, an integer scalar, which says how many rows hold results.
        """
        self._check_parameter("output", name)
        if length is not None:
            check_name("length", length)
        self._use(value)
        storage, size = value._storage, values.count_bytes(value.type, value.shape)
        if storage.kind == "scratch" and not value._offset and size == storage.size:
            storage.name, storage.kind = name, "output"
            self._outputs.append(value)
        else:
            self._outputs.append(self._declare(name, "output", value.type, value.shape))
            copy = {"from": as_range(value), "to": as_range(self._outputs[-1])}
            self._last_commands.append({"copy": copy})
        self._outputs[-1]._storage.traits["length"] = length

    def empty(self, type: str, shape: Sequence[Size]) -> Value:
        """A tensor with arbitrary contents, which lasts to the end of the current block."""
        value = self._declare(f"value.{next(self._numbers)}", "scratch", type, shape)
        self._blocks[-1].storage.append(value._storage)
        return value

    def zeros(self, type: str, shape: Sequence[Size]) -> Value:
        value = self.empty(type, shape)
        self._add("fill", {"to": as_range(value)})
        return value

    def constant(self, array: Any) -> Value:
        """A NumPy array, stored in the module."""
        dense = _arrays.dense(array)
        kind = {"b": "bool", "V": "bf16"}.get(dense.dtype.kind)
        kind = kind or f"{dense.dtype.kind}{8 * dense.itemsize}"
        if kind not in TYPE_SIZES or (kind == "bf16" and dense.dtype != _arrays.bfloat16):
            raise CompileError(f"a constant cannot have the type {dense.dtype}")
        name = self._contents.add_weight(dense.tobytes())
        return self._declare(name, "constant", kind, dense.shape)

    def copy(self, source: Value, destination: Value) -> None:
        """They have one type and shape."""
        self._use(source)
        self._use(destination, written=True)
        problem = f"cannot copy {source} to {destination}"
        if source.type != destination.type:
            raise CompileError(problem)
        self._require(values.same_sizes(source.shape, destination.shape, problem))
        if source._storage.may_overlap(destination._storage):
            source = self._duplicate(source)
        self._add("copy", {"from": as_range(source), "to": as_range(destination)})

    def call(
        self,
        module: str | os.PathLike[str],
        inputs: Value | Sequence[Value] | Mapping[str, Value] = (),
        *,
        entry: str | None = None,
        out: Value | Mapping[str, Value] | None = None,
        hooks: Mapping[str, Callable[..., object]] | None = None,
    ) -> Any:
        """Calls an entry point. Returns its output, or a dictionary if it has several.

        Args:
            module: A module's file.
            inputs: One value, or several in order or by name.
            entry: By default the only entry point, or "forward".
            out: Where to put the output, or some of them by name. It may be an input. It must have
                each of the entry point's states, which are read and written in place.
            hooks: For each hook to fill, a function that records commands with this builder. It is
                called once, with the hook's `read` and then its `write` values.
        """
        callee = self._imports.find(module, entry)
        if isinstance(inputs, Mapping):
            given = callee.arrange((), inputs)
        else:
            given = callee.arrange(inputs if isinstance(inputs, Sequence) else [inputs], {})
        for value in given:
            self._use(value)
        shapes, parameters = callee.output_shapes(given), callee.entry_point["outputs"]
        names = [parameter["name"] for parameter in parameters]
        wanted = dict(out) if isinstance(out, Mapping) else {} if out is None else {names[0]: out}
        if not set(wanted) <= set(names) or (isinstance(out, Value) and len(names) > 1):
            raise CompileError(f"`out` does not match the outputs of {callee.function}, {names}")
        states = [
            self._place_state(wanted.get(name), parameter, shape)
            for name, parameter, shape in zip(names, parameters, shapes, strict=True)
            if parameter.get("state")
        ]
        for i, parameter in enumerate(callee.entry_point["inputs"]):
            if any(state._storage.may_overlap(given[i]._storage) for state in states):
                given[i] = self._duplicate(given[i])
            given[i] = self._aligned(given[i], parameter["alignment"])
        results: dict[str, Value] = {}
        for name, parameter, shape in zip(names, parameters, shapes, strict=True):
            if parameter.get("state"):
                results[name] = wanted[name]
            else:
                others = [*given, *states, *results.values()]
                results[name] = self._place_output(wanted.get(name), parameter, shape, others)
        passed = [value._storage for value in (*given, *results.values())]
        call = {
            "function": callee.function,
            "inputs": [as_view(value) for value in given],
            "outputs": [as_view(value) for value in results.values()],
            "splices": [self._splice(callee, passed, *each) for each in (hooks or {}).items()],
        }
        self._add("call", call)
        self._targets &= callee.targets
        for name, value in wanted.items():
            if results[name] is not value:
                self.copy(results[name], value)
        results |= wanted
        return results if len(names) > 1 else results[names[0]]

    def hook(self, name: str, *, read: Sequence[Value] = (), write: Sequence[Value] = ()) -> None:
        """Marks a place where this program's callers may add commands."""
        check_name("hook", name)
        self._use_lists("hook", read, write)
        inputs, outputs = ([self._aligned(v, ALIGNMENT) for v in given] for given in (read, write))
        views = {"read": [*map(as_view, inputs)], "write": [*map(as_view, outputs)]}
        self._add("hook", {"name": name} | views)
        for lent, value in zip(outputs, write, strict=True):
            if lent is not value:
                self.copy(lent, value)

    def callback(
        self,
        name: str,
        *,
        read: Sequence[Value] = (),
        write: Sequence[Value] = (),
        timeout: float | None = None,
    ) -> None:
        """Runs the function that the caller attaches as `name`, for at most `timeout` seconds."""
        check_name("callback", name)
        if timeout is not None and not (
            isinstance(timeout, int | float) and 0 < timeout <= _MAX_TIMEOUT_SECONDS
        ):
            raise CompileError(
                f"the timeout is {timeout!r}; expected over 0 and at most {_MAX_TIMEOUT_SECONDS} s"
            )
        self._use_lists("callback", read, write)
        values.check_apart(write)
        read = [
            self._duplicate(value)
            if any(value._storage.may_overlap(other._storage) for other in write)
            else self._for_host(value)
            for value in read
        ]
        call = {
            "callback": name,
            "read": [*map(as_view, read)],
            "write": [*map(as_view, write)],
            "timeout_milliseconds": timeout and math.ceil(1000 * timeout),
        }
        self._add("host_call", call)

    def read_file(self, name: str, destination: Value, *, position: Size = 0) -> None:
        """Fills `destination` from the file that the caller attaches, from byte `position` on."""
        self._use(destination, written=True)
        self._transfer("read_file", name, destination, position)

    def write_file(self, name: str, source: Value, *, position: Size = 0) -> None:
        """Writes `source` to the file that the caller attaches, from byte `position` on."""
        self._use(source)
        self._transfer("write_file", name, self._for_host(source), position)

    def read(self, value: Value) -> str:
        """Gives a name for the number in `value`, to use in sizes and indices."""
        name = self._fresh_name("variable")
        self._add("read", {"name": name, "from": self._element(value)})
        return name

    @contextlib.contextmanager
    def if_(self, condition: Value) -> Iterator[None]:
        """The commands within run unless `condition` is 0."""
        block = Block("if_")
        branch = {"condition": self._element(condition), "then": block}
        self._add("if", branch)
        with self._within(block):
            yield
        branch["then_scratch"] = values.scratch_of(block)

    @contextlib.contextmanager
    def else_(self) -> Iterator[None]:
        """Straight after an `if_` block: these run if its commands do not."""
        branch = (self._blocks[-1].commands or [{}])[-1].get("if")
        if branch is None or "else" in branch:
            raise CompileError("else_ must come straight after an if_ block")
        branch["else"] = Block("else_")
        with self._within(branch["else"]):
            yield
        branch["else_scratch"] = values.scratch_of(branch["else"])

    @contextlib.contextmanager
    def while_(self, condition: Value, *, cap: Size) -> Iterator[None]:
        """The commands within repeat until `condition` is 0. More than `cap` passes fail a call."""
        block = Block("while_")
        loop = {"condition": self._element(condition), "cap": str(to_size(cap)), "body": block}
        self._add("while", loop)
        with self._within(block):
            yield
        loop["scratch"] = values.scratch_of(block)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the module, for the targets that everything it calls has. Returns its path."""
        destination = Path(path)
        manifest.check_destination(destination)
        self._check_outermost("save")
        if not self._targets:
            raise CompileError("the entry points that the program calls share no target")
        block = self._blocks[0]
        program = {
            "targets": sorted(self._targets),
            "scratch": values.scratch_of(block),
            "commands": block.commands + self._last_commands,
        }
        entry_point = {
            "name": "forward",
            "dimensions": to_messages(self._ranges),
            "inputs": [*map(values.as_parameter, self._inputs)],
            "outputs": [*map(values.as_parameter, self._outputs)],
            "programs": [values.resolve(program)],
        }
        weights, imports = self._contents.weights, self._imports.messages()
        contents = manifest.Contents(entry_point, weights, imports=imports)
        for warning in manifest.pack(contents, "shunter.compile.Builder", destination):
            warnings.warn(warning, stacklevel=2)
        return destination

    def _add(self, operation: str, message: Message) -> None:
        self._blocks[-1].commands.append({operation: message})

    def _require(self, checks: Sequence[Check]) -> None:
        for holds, problem in checks:
            printable = " ".join(problem.split())[:_MAX_MESSAGE_LENGTH]
            self._add("require", {"holds": holds, "message": printable})

    def _declare(self, name: str, kind: str, type_name: str, shape: Sequence[Size]) -> Value:
        sizes = to_shape(shape)
        size = values.count_bytes(type_name, sizes)
        return Value(type_name, sizes, Storage(name, kind, self._blocks[-1], type_name, size))

    def _fresh_name(self, stem: str) -> str:
        names = (f"{stem}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._ranges)

    def _check_outermost(self, method: str) -> None:
        if len(self._blocks) > 1:
            raise CompileError(f"{method} cannot be used within {self._blocks[-1].kind}")

    def _check_parameter(self, kind: str, name: str) -> None:
        self._check_outermost(kind)
        check_name(kind, name)
        if any(value._storage.name == name for value in self._inputs + self._outputs):
            raise CompileError(f"two tensors are named {name!r}")

    def _use(self, value: Value, written: bool = False) -> None:
        if not isinstance(value, Value):
            raise CompileError(f"expected a value of this builder, not a {type(value).__name__}")
        storage = value._storage
        if storage.block not in self._blocks:
            raise CompileError(f"{value} belongs to another builder, or to a block that has ended")
        if written and storage.kind in ("input", "constant", "read"):
            kind = "a hook's `read` value" if storage.kind == "read" else f"the {storage.kind}"
            raise CompileError(f"cannot write {kind} {value}")
        self._require(value._checks)

    def _use_lists(self, command: str, read: Sequence[Value], write: Sequence[Value]) -> None:
        for given, written in ((read, False), (write, True)):
            if not isinstance(given, Sequence):
                raise CompileError(f"a {command}'s `read` and `write` are lists, not {given!r}")
            for value in given:
                self._use(value, written)

    def _transfer(self, command: str, name: str, value: Value, position: Size) -> None:
        check_name("file", name)
        place = {"position": str(to_size(position)), "range": as_range(value)}
        self._add(command, {"file": name} | place)

    def _for_host(self, value: Value) -> Value:
        """The host cannot read a weight."""
        return self._duplicate(value) if value._storage.kind == "constant" else value

    def _duplicate(self, value: Value) -> Value:
        duplicate = self.empty(value.type, value.shape)
        self._add("copy", {"from": as_range(value), "to": as_range(duplicate)})
        return duplicate

    def _element(self, value: Value) -> Message:
        self._use(value)
        self._require(
            values.same_sizes(value.shape, [1] * len(value.shape), f"{value} is not one element")
        )
        return as_view(self._for_host(value)) | {"shape": None}

    def _aligned(self, value: Value, needed: int) -> Value:
        return value if self._align(value, needed) else self._duplicate(value)

    def _align(self, value: Value, needed: int) -> bool:
        """Whether the value can be given as it lies."""
        storage = value._storage
        if value._granule % needed or (storage.kind in ("read", "write") and needed > ALIGNMENT):
            return False
        storage.alignment = max(storage.alignment, needed)
        return True

    def _check_output(self, wanted: Value, parameter: Message, shape: list[Size]) -> None:
        self._use(wanted, written=True)
        result = f"{parameter['type']}[{','.join(map(str, shape))}]"
        problem = f"`out` is {wanted}, but output {parameter['name']!r} is {result}"
        if wanted.type != parameter["type"]:
            raise CompileError(problem)
        values.same_sizes(wanted.shape, shape, problem)

    def _place_state(self, wanted: Value | None, parameter: Message, shape: list[Size]) -> Value:
        name, alignment = parameter["name"], parameter["alignment"]
        if wanted is None:
            raise CompileError(f"output {name!r} is a state, so `out` must have a value for it")
        self._check_output(wanted, parameter, shape)
        if not self._align(wanted, alignment):
            raise CompileError(
                f"state {name!r} is used in place, but {wanted} may not lie at a multiple of "
                f"{alignment} bytes"
            )
        return wanted

    def _place_output(
        self, wanted: Value | None, parameter: Message, shape: list[Size], others: list[Value]
    ) -> Value:
        if wanted is not None:
            self._check_output(wanted, parameter, shape)
            shared = any(other._storage.may_overlap(wanted._storage) for other in others)
            if not shared and self._align(wanted, parameter["alignment"]):
                return wanted
        fresh = self.empty(parameter["type"], shape)
        self._align(fresh, parameter["alignment"])
        return fresh

    @contextlib.contextmanager
    def _within(self, block: Block) -> Iterator[None]:
        self._blocks.append(block)
        try:
            yield
        finally:
            self._blocks.pop()

    def _splice(
        self, callee: Callee, passed: list[Storage], name: str, record: Callable[..., object]
    ) -> Message:
        hook, block = callee.hook(name), Block("a hook's function")
        dimensions: list[str] = []

        def declare(kind: str, view: Message) -> Value:
            shape = [text or self._fresh_name("extent") for text in view["shape"]]
            dimensions.extend(text for text in shape if not text.isdigit())
            value = self._declare(f"value.{next(self._numbers)}", kind, view["type"], shape)
            value._storage.within = {*passed}.union(*(storage.within for storage in passed))
            return value

        with self._within(block):
            read, write = ([declare(k, view) for view in hook[k]] for k in ("read", "write"))
            try:
                inspect.signature(record).bind(*read, *write)
            except TypeError as error:
                count = len(read + write)
                raise CompileError(
                    f"the function for hook {name!r} must take its {count} values: {error}"
                ) from error
            result = record(*read, *write)
            if isinstance(result, Value) and all(result._storage is not v._storage for v in write):
                raise CompileError(
                    f"the function for hook {name!r} returned a new value; write to the hook's "
                    "own instead, with `out` or `copy`"
                )
        return {
            "hook": name,
            "dimensions": dimensions,
            "read": [*map(values.as_parameter, read)],
            "write": [*map(values.as_parameter, write)],
            "scratch": values.scratch_of(block),
            "commands": block,
        }
