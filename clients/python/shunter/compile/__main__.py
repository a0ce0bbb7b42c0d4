"""The command `shunter compile`."""

import argparse
import re
import runpy
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import (
    CompileError,
    TritonKernel,
    from_jax,
    from_onnx,
    from_stablehlo,
    from_torch,
    from_triton,
    releases,
)

_KINDS = "FILE.onnx, FILE.mlir (StableHLO), FILE.pt2 or FILE.py[:NAME]"
_SHARED_FLAGS = {"target", "dimension", "input_names", "output_names", "cpu"}
_FLAGS = _SHARED_FLAGS | {"architecture", "specialize", "constant", "axes"}


def _names(text: str) -> list[str]:
    return text.split(",")


def _dimension(text: str) -> tuple[str, tuple[int, int]]:
    found = re.fullmatch(r"(\w+)=([0-9]+):([0-9]+)", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=MIN:MAX")
    return found[1], (int(found[2]), int(found[3]))


def _point(text: str) -> dict[str, int]:
    if not re.fullmatch(r"\w+=[0-9]+(,\w+=[0-9]+)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE,...")
    return {name: int(size) for name, size in re.findall(r"(\w+)=([0-9]+)", text)}


def _assignment(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not name or not sign:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shunter compile",
        description="Compiles an ONNX, StableHLO, JAX or PyTorch model, or a Triton kernel.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help=f"{_KINDS}, where NAME is a TritonKernel or a jax.export.Exported",
    )
    add("-o", "--output", required=True, metavar="OUT.shunt", help="the module to write")
    add(
        "--target",
        type=_names,
        metavar="cpu,vulkan,cuda",
        help="default: cuda for PyTorch and Triton, else all three",
    )
    add("--cpu", metavar="LEVEL", help="the oldest processor to run on; default: x86-64-v3")
    add(
        "--architecture",
        type=_names,
        metavar="sm_90,...",
        help="default: this machine's GPU, else sm_90,sm_80",
    )
    add(
        "--dimension",
        type=_dimension,
        action="append",
        metavar="NAME=MIN:MAX",
        help="once for each size that varies; if the model has no names for them, in order",
    )
    add(
        "--axes",
        type=_assignment,
        action="append",
        metavar="INPUT=NAME,,NAME",
        help="StableHLO: the dimension of each of an input's axes, or nothing for a fixed one",
    )
    add(
        "--constant",
        type=_assignment,
        action="append",
        metavar="INPUT=FILE.npy",
        help="ONNX: fix an input's value; may be repeated",
    )
    add(
        "--specialize",
        type=_point,
        action="append",
        metavar="NAME=SIZE,...",
        help="also compile a faster program for these sizes; may be repeated",
    )
    add("--input-names", type=_names, metavar="NAME,...", help="rename the inputs")
    add("--output-names", type=_names, metavar="NAME,...", help="rename the outputs")
    add("--quiet", action="store_true", help="show no progress")
    return parser


def _load_program(path: str) -> Any:
    if not zipfile.is_zipfile(path):
        raise CompileError(f"{path!r} is not an archive written by torch.export.save")
    releases.producer("torch")
    import torch

    from . import hook_operator  # noqa: F401  A saved model may use it.

    try:
        return torch.export.load(path)
    except Exception as error:
        raise CompileError(f"torch.export cannot load {path!r}: {error}") from error


def _load_variable(path: str, name: str | None) -> Any:
    # As when the file is run as a script, it can import its neighbours.
    sys.path.insert(0, str(Path(path).resolve().parent))
    try:
        variables = runpy.run_path(path)
    except Exception as error:
        raise CompileError(f"running {path!r} failed: {error!r}") from error
    exported = getattr(sys.modules.get("jax.export"), "Exported", TritonKernel)
    found = {key: x for key, x in variables.items() if isinstance(x, TritonKernel | exported)}
    if name is None and len(found) == 1:
        return next(iter(found.values()))
    if name is None or name not in found:
        raise CompileError(
            f"the TritonKernel and jax.export.Exported variables in {path!r} are {list(found)}; "
            "name one as FILE.py:NAME"
        )
    return found[name]


def _load_array(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file)
    except (OSError, ValueError, EOFError) as error:
        raise CompileError(f"cannot read the array {path!r}: {error}") from error


def _allow(flags: argparse.Namespace, kind: str, allowed: set[str]) -> None:
    for flag in sorted(_FLAGS - allowed):
        if getattr(flags, flag):
            raise CompileError(f"--{flag.replace('_', '-')} does not apply to {kind}")


def _compile(flags: argparse.Namespace) -> None:
    script = re.fullmatch(r"(.*\.py)(?::(\w+))?", flags.model, re.DOTALL)
    path = script[1] if script else flags.model
    suffix = Path(path).suffix.lower()
    if not script and suffix not in (".onnx", ".mlir", ".mlirbc", ".stablehlo", ".pt2"):
        raise CompileError(f"cannot compile {path!r}: expected {_KINDS}")
    if not Path(path).is_file():
        raise CompileError(f"there is no file {path!r}")
    if Path(flags.output).exists() and Path(flags.output).samefile(path):
        raise CompileError(f"the output would overwrite {path!r}")
    shared: dict[str, Any] = {"targets": flags.target} if flags.target else {}
    shared |= {
        "dimensions": dict(flags.dimension or ()),
        "cpu": flags.cpu,
        "progress": not flags.quiet,
    }
    shared |= {"input_names": flags.input_names, "output_names": flags.output_names}
    if suffix == ".onnx":
        _allow(flags, "an ONNX model", _SHARED_FLAGS | {"constant"})
        constants = {name: _load_array(file) for name, file in flags.constant or ()}
        from_onnx(path, flags.output, constants=constants, **shared)
    elif suffix == ".pt2":
        _allow(flags, "a .pt2 file", _SHARED_FLAGS | {"architecture", "specialize"})
        shared |= {"specialize": flags.specialize or (), "architectures": flags.architecture}
        from_torch(_load_program(path), None, flags.output, **shared)
    elif not script:
        _allow(flags, "StableHLO", _SHARED_FLAGS | {"axes"})
        axes = {name: [each or None for each in _names(text)] for name, text in flags.axes or ()}
        from_stablehlo(path, flags.output, axes=axes or None, **shared)
    elif isinstance(found := _load_variable(path, script[2]), TritonKernel):
        _allow(flags, "a Triton kernel", {"target", "architecture"})
        if set(flags.target or ()) - {"cuda"}:
            raise CompileError("a Triton kernel compiles only for the target cuda")
        from_triton(found, flags.output, architectures=flags.architecture, progress=not flags.quiet)
    else:
        _allow(flags, "a JAX function", _SHARED_FLAGS)
        from_jax(found, None, flags.output, **shared)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _compile(_parser().parse_args(arguments))
    except (CompileError, OSError) as error:
        print(f"shunter compile: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
