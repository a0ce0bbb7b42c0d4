"""What a front end hands on: a function in MLIR, and the signature that callers will see."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from ..dimensions import Ranges, check_ranges
from ..errors import CompileError
from .arithmetic import Number

# The range of a dimension that the user says nothing of.
DEFAULT_RANGE = (1, 2**31 - 1)
MAX_RANK = 8
_MAX_NAME_LENGTH = 120


@dataclasses.dataclass(frozen=True)
class Tensor:
    name: str
    # "f32", "bool" and so on.
    type: str
    # Sizes and names of dimensions. The compiler works out an output's shape, and uses this only
    # for a size that depends on a tensor's values.
    shape: tuple[int | str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Guard:
    """A check of small tensors of integers, which each call must pass."""

    tensors: int
    # From their elements to flags that must all be 1.
    check: Callable[[Sequence[list[Number]]], Iterable[Number]]
    message: str


@dataclasses.dataclass(frozen=True)
class Source:
    # Bytecode, whose function `main` takes the inputs. It returns the outputs, and then the guards'
    # tensors.
    mlir: bytes
    # As --iree-input-type names it.
    dialect: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    ranges: Ranges
    # The kinds of operation in it, for when the compiler fails without saying where.
    operations: list[str]
    # What to do instead, if it cannot be compiled.
    advice: str = (
        "ONNX Runtime may run it: export the model to ONNX and load that file (see docs/onnx.md)"
    )
    guards: Sequence[Guard] = ()
    # The bytes of the weights that `mlir` only names.
    parameters: Mapping[str, bytes] = dataclasses.field(default_factory=dict)


def choose_ranges(names: Sequence[str], given: Mapping[str, tuple[int, int]] | None) -> Ranges:
    """A range for each of a model's own dimensions."""
    if not isinstance(given or {}, Mapping):
        raise CompileError(f"dimensions is {given!r}; expected a dictionary")
    known = dict.fromkeys(names, DEFAULT_RANGE)
    for name in given or ():
        if name not in known:
            raise CompileError(f"the model has no dimension {name!r}; it has {list(known)}")
    return check_positive(check_ranges(known | dict(given or {})))


def check_naming(dimensions: object, axes: object) -> None:
    for name, mapping in (("dimensions", dimensions), ("axes", axes)):
        if not isinstance(mapping or {}, Mapping):
            raise CompileError(f"{name} is {mapping!r}; expected a dictionary")
    for name, labels in axes.items() if isinstance(axes, Mapping) else ():
        if not isinstance(labels, list | tuple) or not all(
            isinstance(x, str | None) for x in labels
        ):
            raise CompileError(f"axes of {name!r} is {labels!r}; expected a list of names or None")


def check_positive(ranges: Ranges) -> Ranges:
    for name, (low, _) in ranges.items():
        if low == 0:
            raise CompileError(f"dimension {name!r} starts at 0; IREE's kernels need at least 1")
    return ranges


def fix(shape: Sequence[int | str], ranges: Ranges) -> tuple[int | str, ...]:
    """`shape`, with a number for each dimension that has only one value."""
    fixed: dict[int | str, int] = {n: low for n, (low, high) in ranges.items() if low == high}
    return tuple(fixed.get(size, size) for size in shape)


def name_tensors(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Gives the tensors the user's names, or else the nearest to their own that a module allows."""
    taken: set[str] = set()
    named: list[list[Tensor]] = []
    for kind, tensors, given in (("input", inputs, input_names), ("output", outputs, output_names)):
        if given is not None and (isinstance(given, str) or len(given) != len(tensors)):
            own = [tensor.name for tensor in tensors]
            raise CompileError(f"{kind} names are {given!r}, but the {kind}s are {own}")
        named.append([])
        for index, tensor in enumerate(tensors):
            wanted = tensor.name if given is None else given[index]
            name = re.sub(r"[^\w.-]|^[.-]|^$", "_", str(wanted), flags=re.ASCII)[:_MAX_NAME_LENGTH]
            while name in taken:
                name = f"{name[: _MAX_NAME_LENGTH - 8]}_{len(taken)}"
            if given is not None and name != wanted:
                raise CompileError(f"{kind} name {wanted!r} is taken or not allowed; try {name!r}")
            if len(tensor.shape) > MAX_RANK:
                raise CompileError(
                    f"{name!r} has {len(tensor.shape)} axes; the limit is {MAX_RANK}"
                )
            taken.add(name)
            named[-1].append(dataclasses.replace(tensor, name=name))
    if not outputs:
        raise CompileError("the model returns no tensor")
    return named[0], named[1]
