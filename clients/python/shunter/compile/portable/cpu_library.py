"""Links IREE's CPU kernels into a shared object that follows Shunter's kernel interface."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ..errors import CompileError

OBJECT = "kernels.o"


def link(generated: bytes, needs: Mapping[str, tuple[int, int]]) -> tuple[bytes, dict[str, str]]:
    """Returns the library and each kernel's symbol in it.

    `needs` has each kernel's number of bindings and bytes of workgroup memory.
    """
    here = Path(__file__).parent
    source, changes = (here / "adapter.c").read_text(), ""
    for number, (name, (bindings, memory)) in enumerate(needs.items()):
        source += f"ADAPT({number}, {bindings}, {memory})\n"
        # IREE keeps the kernels local to the object, behind a table.
        changes += (
            f"--redefine-sym {name}=generated_{number} --globalize-symbol generated_{number}\n"
        )
    with tempfile.TemporaryDirectory(prefix="shunter-compile-") as name:
        folder = Path(name)
        (folder / "shunter").mkdir()
        shutil.copyfile(here / "abi.h", folder / "shunter/abi.h")
        (folder / OBJECT).write_bytes(generated)
        (folder / "adapter.c").write_text(source)
        (folder / "changes").write_text(changes)
        # Debugging symbols include the file's, which may have a kernel's name.
        run_tool("OBJCOPY", ["--strip-debug", OBJECT], folder)
        run_tool("OBJCOPY", ["@changes", OBJECT], folder)
        flags = [
            "-O2",
            "-fPIC",
            "-shared",
            "-s",
            "-I.",
            "-Wl,--no-undefined,-Bsymbolic,-z,noexecstack",
        ]
        run_tool("CC", [*flags, "adapter.c", OBJECT, "-lm", "-o", "kernels.so"], folder)
        library = (folder / "kernels.so").read_bytes()
    return library, {name: f"kernel_{number}" for number, name in enumerate(needs)}


def run_tool(variable: str, arguments: list[str], folder: Path) -> None:
    """Runs the program that the environment variable names, or else is named after."""
    setting = os.environ.get(variable) or variable.lower()
    program, *flags = [setting] if shutil.which(setting) else shlex.split(setting) or [setting]
    if (path := shutil.which(program)) is None:
        raise CompileError(f"compiling needs {setting!r}; put it on PATH or set {variable}")
    command = [os.path.abspath(path), *flags, *arguments]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if ran.returncode != 0:
        raise CompileError(f"{program} failed: {ran.stderr.strip()[-1000:]}")
