"""The front end for StableHLO."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from iree.compiler import ir

from ..dimensions import Ranges, check_ranges
from ..errors import CompileError
from . import mlir, stablehlo_rewrites
from .source import DEFAULT_RANGE, Source, Tensor, check_naming, check_positive, fix, name_tensors

_TYPES = {"i1": "bool"} | {name: name for name in ("f16", "bf16", "f32", "f64")}
_TYPES |= {
    f"{a}{bits}": f"{b}{bits}" for a, b in (("i", "i"), ("ui", "u")) for bits in (8, 16, 32, 64)
}

# By input, the dimension of each leading axis, or None where the axis is fixed.
Axes = Mapping[str, Sequence[str | None]]


def read(
    given: Any,
    dimensions: Mapping[str, tuple[int, int]] | None,
    axes: Axes | None,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> Source:
    module = load(given if isinstance(given, bytes) else _read_file(given))
    inputs, outputs = name_tensors(*signature(module), input_names, output_names)
    check_naming(dimensions, axes)
    known = list(dimensions or ())
    if unknown := sorted(set(axes or ()) - {tensor.name for tensor in inputs}):
        raise CompileError(
            f"axes names {unknown[0]!r}, but the inputs are {[t.name for t in inputs]}"
        )
    shapes = [_label(tensor, known, axes) for tensor in inputs]
    used = dict.fromkeys(
        (s for shape in shapes for s in shape if isinstance(s, str)), DEFAULT_RANGE
    )
    if unused := [name for name in known if name not in used]:
        raise CompileError(f"no axis that varies is left for the dimension {unused[0]!r}")
    ranges = check_positive(check_ranges(used | dict(dimensions or {})))
    inputs = [Tensor(t.name, t.type, fix(s, ranges)) for t, s in zip(inputs, shapes, strict=True)]
    return finish(module, inputs, outputs, ranges)


def _read_file(path: Any) -> bytes:
    try:
        content = Path(path).read_bytes()
    except (OSError, TypeError, ValueError) as error:
        raise CompileError(f"cannot read the StableHLO: {str(error)[:400]}") from error
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        return content.decode("utf-16", errors="replace").encode()
    return content.removeprefix(b"\xef\xbb\xbf")


def load(content: bytes) -> Any:
    """The module, in which `main` is the one public function."""
    try:
        module = mlir.parse(content)
    except ir.MLIRError as error:
        raise CompileError(
            f"cannot read the StableHLO: {' '.join(str(error).split())[:400]}"
        ) from None
    top = [view.operation for view in module.body.operations]
    if any(op.name.startswith("vhlo.") for op in top):
        raise CompileError(
            "this is a portable artifact (VHLO); give the StableHLO in it, as text or bytecode"
        )
    functions = [op for op in top if op.name == "func.func" and _is_public(op)]
    names = [mlir.symbol(op) for op in functions]
    if "main" not in names and len(names) != 1:
        raise CompileError(f"the public functions are {names}; expected one, or one named main")
    with module.context:
        for op in functions:
            if len(names) == 1:
                op.attributes["sym_name"] = ir.StringAttr.get("main")
            elif mlir.symbol(op) != "main":
                op.attributes["sym_visibility"] = ir.StringAttr.get("private")
    return module


def _is_public(function: Any) -> bool:
    attributes = function.attributes
    return "sym_visibility" not in attributes or attributes["sym_visibility"].value == "public"


def signature(module: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Each axis that varies is "?"."""
    kind = ir.SymbolTable(module.operation)["main"].attributes["function_type"].value
    sides = []
    for stem, types in (("input", kind.inputs), ("output", kind.results)):
        tensors = []
        for index, each in enumerate(types):
            name = f"{stem}_{index}" if len(types) > 1 else stem
            if not isinstance(each, ir.RankedTensorType) or str(each.element_type) not in _TYPES:
                raise CompileError(f"{name} has the type {each}, which a module cannot carry")
            shape = tuple(size if size >= 0 else "?" for size in each.shape)
            tensors.append(Tensor(name, _TYPES[str(each.element_type)], shape))
        sides.append(tensors)
    return sides[0], sides[1]


def _label(tensor: Tensor, known: Sequence[str], axes: Axes | None) -> list[int | str]:
    """Without `axes`, the axes that vary in each input are the dimensions, in order."""
    varying = [axis for axis, size in enumerate(tensor.shape) if size == "?"]
    if axes is None:
        if known and len(varying) > len(known):
            raise CompileError(
                f"{len(varying)} axes of {tensor.name!r} vary, but the dimensions are {known}"
            )
        labels = dict(zip(varying, known or [f"d{i}" for i in range(len(varying))], strict=False))
    else:
        given = axes.get(tensor.name, ())
        labels = {axis: label for axis, label in enumerate(given) if label is not None}
        if sorted(labels) != varying:
            raise CompileError(
                f"axes of {tensor.name!r} is {given!r}, but the axes that vary are {varying}"
            )
    return [labels.get(axis, size) for axis, size in enumerate(tensor.shape)]


def finish(module: Any, inputs: list[Tensor], outputs: list[Tensor], ranges: Ranges) -> Source:
    names = (op.name for op in mlir.within(module))
    operations = dict.fromkeys(name for name in names if name.startswith(("stablehlo.", "chlo.")))
    stablehlo_rewrites.apply(module)
    return Source(mlir.to_bytes(module), "stablehlo", inputs, outputs, ranges, list(operations))
