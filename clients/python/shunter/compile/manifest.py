"""Collects a module's parts and has `shunter-module` pack them into a file.

Messages of proto/shunter/module/v1/module.proto are plain dictionaries here. A list is a repeated
field, None is an absent one, and a Data is bytes that go in the file's data section.
"""

import dataclasses
import functools
import hashlib
import json
import keyword
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import CompileError
from .progress import Progress

Message = dict[str, Any]

MAX_NAME_LENGTH = 64

# Bytes per element, by the names that users write.
TYPE_SIZES = {"bool": 1, "f16": 2, "bf16": 2, "f32": 4, "f64": 8} | {
    f"{sign}{bits}": bits // 8 for sign in "iu" for bits in (8, 16, 32, 64)
}

# What generated kernels assume of every input and output address.
ALIGNMENT = 16

_ENUM_FIELDS = ("type", "format", "activation")


@dataclasses.dataclass(frozen=True)
class Data:
    content: bytes

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def __repr__(self) -> str:
        return f"Data({self.digest})"


@dataclasses.dataclass(frozen=True)
class Contents:
    """An entry point under construction, with the weights and kernels that it names."""

    entry_point: Message
    weights: dict[str, Message] = dataclasses.field(default_factory=dict)
    kernels: dict[str, Message] = dataclasses.field(default_factory=dict)
    imports: list[Message] = dataclasses.field(default_factory=list)

    def add_weight(self, content: bytes) -> str:
        """Returns the weight's name. Equal bytes are stored once."""
        data = Data(content)
        name = "weight." + data.digest[:32]
        self.weights.setdefault(name, {"name": name, "data": data})
        return name

    def add_kernel(self, stem: str, code: list[Message]) -> str:
        """Returns the kernel's name. Equal code is stored once."""
        name = f"{stem[:MAX_NAME_LENGTH]}.{hashlib.sha256(repr(code).encode()).hexdigest()[:16]}"
        self.kernels.setdefault(name, {"name": name, "code": code})
        return name


def check_name(kind: str, name: object) -> None:
    """Users' names are identifiers, so they never collide with the compiler's dotted ones."""
    valid = isinstance(name, str) and name.isascii() and name.isidentifier()
    if not valid or keyword.iskeyword(str(name)) or len(str(name)) > MAX_NAME_LENGTH:
        raise CompileError(
            f"{kind} name {name!r} must be an ASCII identifier of at most {MAX_NAME_LENGTH} "
            "characters, and not a Python keyword"
        )


def check_destination(path: Path) -> None:
    """Finds before a long compilation what would stop it being saved."""
    _find_packer()
    if path.is_dir():
        raise CompileError(f"cannot write {str(path)!r}: it is a folder")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise CompileError(f"cannot write {str(path)!r}: its folder is missing or read-only")


def write(contents: Contents, producer: str, path: Path, report: Progress) -> Path:
    """Writes the module, named after the file."""
    pack(contents, producer, path)
    report(f"wrote {str(path)!r}, {path.stat().st_size / 2**20:.1f} MiB")
    return path


def pack(contents: Contents, producer: str, path: Path) -> list[str]:
    """As write, but silent. Returns the packer's warnings."""
    manifest = {
        "name": name_after(path),
        "producer": producer,
        "weights": list(contents.weights.values()),
        "kernels": list(contents.kernels.values()),
        "imports": contents.imports,
        "entry_points": [contents.entry_point],
    }
    with tempfile.TemporaryDirectory(prefix="shunter-compile-") as name:
        text = Path(name) / "manifest.txtpb"
        text.write_text("\n".join(_lines(manifest, text.parent)) + "\n")
        done = _run_packer(
            f"cannot pack {str(path)!r}", "pack", str(text), "-o", str(path.absolute())
        )
    return re.findall("^warning: (.*)", done.stderr, re.MULTILINE)


def name_after(path: Path) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", path.stem)[:MAX_NAME_LENGTH]


def inspect(path: Path) -> Any:
    """What `shunter inspect --json` says of a module."""
    return json.loads(
        _run_packer("cannot read a module", "inspect", "--json", str(path.absolute())).stdout
    )


def _run_packer(failure: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [_find_packer(), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise CompileError(f"{failure}: {done.stderr.strip()}")
    return done


def _find_packer() -> str:
    in_wheel = Path(__file__).parents[1] / "bin"
    packer = shutil.which("shunter-module", path=in_wheel) or shutil.which("shunter-module")
    if packer is None:
        raise CompileError("shunter-module is not on PATH; run this through `./dev exec`")
    return packer


def _lines(message: Message, folder: Path) -> Iterator[str]:
    """The message in Protobuf's text format. Writes each Data to a file in `folder`."""
    for field, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, Data):
                file = folder / f"{value.digest}.bin"
                if not file.exists():
                    file.write_bytes(value.content)
                yield f'{field} {{ file: "{file.name}" }}'
            elif isinstance(value, dict):
                yield f"{field} {{"
                yield from _lines(value, folder)
                yield "}"
            elif field in _ENUM_FIELDS:
                yield f"{field}: {value.upper()}"
            elif isinstance(value, str):
                escaped = re.sub(rb'[^ -~]|["\\]', lambda c: b"\\%03o" % c[0][0], value.encode())
                yield f'{field}: "{escaped.decode()}"'
            elif value is not None:
                yield f"{field}: {str(value).lower()}"
