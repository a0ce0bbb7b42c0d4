"""The command `shunter compile`."""

import argparse
import re
import runpy
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import CompileError, TritonKernel, _producer, from_torch, from_triton

_TORCH_FLAGS = ("dimension", "specialize", "input_names", "output_names")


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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shunter compile",
        description="Compiles a PyTorch model or a Triton kernel into a module.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="FILE.pt2 from torch.export.save, or FILE.py[:KERNEL]")
    add("-o", "--output", required=True, metavar="OUT.shunt", help="the module to write")
    add("--target", type=_names, default=["cuda"], help="only cuda, the default, is supported")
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
        help="once for each size that varies, in the order that they appear in the inputs",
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
    _producer("torch")
    import torch

    try:
        return torch.export.load(path)
    except Exception as error:
        raise CompileError(f"torch.export cannot load {path!r}: {error}") from error


def _load_kernel(path: str, name: str | None) -> TritonKernel:
    # As when the file is run as a script, it can import its neighbours.
    sys.path.insert(0, str(Path(path).resolve().parent))
    try:
        variables = runpy.run_path(path)
    except Exception as error:
        raise CompileError(f"running {path!r} failed: {error!r}") from error
    kernels = {key: item for key, item in variables.items() if isinstance(item, TritonKernel)}
    if name is None and len(kernels) == 1:
        return next(iter(kernels.values()))
    if name is None or name not in kernels:
        raise CompileError(
            f"the TritonKernel variables in {path!r} are {list(kernels)}; name one as FILE.py:NAME"
        )
    return kernels[name]


def _compile(flags: argparse.Namespace) -> None:
    for target in flags.target:
        if target != "cuda":
            raise CompileError(
                f"cannot compile for target {target!r}: only cuda is supported "
                "(`shunter pack` makes CPU modules from C kernels)"
            )
    script = re.fullmatch(r"(.*\.py)(?::(\w+))?", flags.model, re.DOTALL)
    path = script[1] if script else flags.model
    if not script and not path.endswith(".pt2"):
        raise CompileError(f"cannot compile {path!r}: expected FILE.pt2 or FILE.py[:KERNEL]")
    if not Path(path).is_file():
        raise CompileError(f"there is no file {path!r}")
    common = {"architectures": flags.architecture, "progress": not flags.quiet}
    if script:
        for flag in _TORCH_FLAGS:
            if getattr(flags, flag):
                raise CompileError(f"--{flag.replace('_', '-')} only applies to a .pt2 file")
        from_triton(_load_kernel(path, script[2]), flags.output, **common)
        return
    from_torch(
        _load_program(path),
        None,
        flags.output,
        dimensions=dict(flags.dimension or ()),
        input_names=flags.input_names,
        output_names=flags.output_names,
        specialize=flags.specialize or (),
        **common,
    )


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _compile(_parser().parse_args(arguments))
    except (CompileError, OSError) as error:
        print(f"shunter compile: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
