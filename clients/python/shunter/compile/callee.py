"""The entry points of module files that a Builder's program calls."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import manifest
from .errors import CompileError
from .manifest import Message
from .values import Size, Value, same_sizes, substitute, to_size


@dataclasses.dataclass(frozen=True)
class Callee:
    # Its name in the program that calls it.
    function: str
    # Its part of `shunter inspect --json`.
    entry_point: Message

    @property
    def targets(self) -> set[str]:
        return {target for program in self.entry_point["programs"] for target in program["targets"]}

    def arrange(self, given: Sequence[Value], named: Mapping[str, Value]) -> list[Value]:
        """The inputs in the entry point's order."""
        names = [parameter["name"] for parameter in self.entry_point["inputs"]]
        if len(given) > len(names) or set(named) != set(names[len(given) :]):
            raise CompileError(
                f"{self.function} takes {names}, but was given {len(given)} by position and "
                f"{list(named)} by name"
            )
        return [*given, *(named[name] for name in names[len(given) :])]

    def output_shapes(self, inputs: Sequence[Value]) -> list[list[Size]]:
        """Also checks the inputs, as far as it can before a call."""
        ranges = {each["name"]: each for each in self.entry_point["dimensions"]}
        sizes: dict[str, Size] = {}
        for parameter, value in zip(self.entry_point["inputs"], inputs, strict=True):
            problem = (
                f"{self.function}: input {parameter['name']!r} is {value}, expected "
                f"{parameter['type']}[{','.join(parameter['shape'])}]"
            )
            if (value.type, len(value.shape)) != (parameter["type"], len(parameter["shape"])):
                raise CompileError(problem)
            for text, size in zip(parameter["shape"], value.shape, strict=True):
                if (name := text.strip("() \t\r\n")) not in ranges:
                    same_sizes([size], [to_size(text)], problem)
                    continue
                same_sizes(
                    [size], [sizes.setdefault(name, size)], f"{problem} with {name}={sizes[name]}"
                )
                least, most = ranges[name]["min"], ranges[name]["max"]
                if isinstance(size, int) and not least <= size <= most:
                    raise CompileError(f"{problem} with {name} from {least} to {most}")
        outputs = self.entry_point["outputs"]
        return [[substitute(text, sizes) for text in output["shape"]] for output in outputs]

    def hook(self, name: str) -> Message:
        hooks: dict[str, Message] = {hook["name"]: hook for hook in self.entry_point["hooks"]}
        if name not in hooks:
            raise CompileError(f"{self.function} has no hook {name!r}; it has {list(hooks)}")
        return hooks[name]


# Each level of modules adds one to the names within it.
_MAX_IMPORT_NAME_LENGTH = 20


def _stamp(path: Path) -> tuple[int, ...]:
    """It changes when the file does."""
    try:
        status = path.stat()
    except OSError as error:
        raise CompileError(f"cannot read a module: {error}") from error
    return status.st_ino, status.st_size, status.st_mtime_ns


class Imports:
    """Reads each file once, and gives it a name."""

    def __init__(self) -> None:
        self._modules: dict[Path, tuple[str, Any]] = {}
        self._stamps: dict[Path, tuple[int, ...]] = {}

    def _check_unchanged(self, path: Path) -> None:
        if self._stamps.setdefault(path, stamp := _stamp(path)) != stamp:
            raise CompileError(
                f"{path} has changed since the program first called it; give each module a file "
                "of its own until the program is saved"
            )

    def messages(self) -> list[Message]:
        for path in self._modules:
            self._check_unchanged(path)
        return [{"name": name, "file": str(path)} for path, (name, _) in self._modules.items()]

    def find(self, module: str | os.PathLike[str], entry: str | None) -> Callee:
        if not isinstance(module, str | os.PathLike):
            raise CompileError(f"the module is a {type(module).__name__}; expected a file's path")
        path = Path(module).absolute()
        if not str(path).isprintable():
            raise CompileError(f"the path {str(path)!r} is not printable UTF-8")
        self._check_unchanged(path)
        if path not in self._modules:
            name = manifest.name_after(path)[:_MAX_IMPORT_NAME_LENGTH]
            while name in (taken for taken, _ in self._modules.values()):
                name = f"{name}_{len(self._modules)}"
            self._modules[path] = name, manifest.inspect(path)
        name, description = self._modules[path]
        known = {each["name"]: each for each in description["entry_points"]}
        chosen = entry or (next(iter(known)) if len(known) == 1 else "forward")
        if chosen not in known:
            raise CompileError(f"{name} has no entry point {chosen!r}; it has {list(known)}")
        if known[chosen]["onnx"]:
            raise CompileError(f"{name} runs in ONNX Runtime, so a program cannot call it")
        return Callee(f"{name}.{chosen}", known[chosen])
