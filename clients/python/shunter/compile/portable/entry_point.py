"""Builds an entry point from a Source, with programs for each target."""

import functools
from collections.abc import Sequence

from ..dimensions import to_messages
from ..errors import CompileError, unsupported
from ..manifest import TYPE_SIZES, Contents, Message
from ..progress import Progress
from . import arithmetic, folding, interpreter
from .arithmetic import Number, number, product_of
from .lowering import Lowering
from .programs import ALIGNMENT, Writer
from .recording import Buffer, Dispatch, Range, Recording, View
from .refusal import DependsOnDataError, FinalRefusalError, RefusalError
from .source import Source, Tensor
from .targets import Target

_MOST_OPERATIONS_NAMED = 12


def build(
    contents: Contents, source: Source, targets: Sequence[Target], progress: Progress
) -> None:
    """The entry point in `contents` is empty, or has the same signature and other targets."""
    ranges = {name: bounds for name, bounds in source.ranges.items() if bounds[0] < bounds[1]}
    sizes = {name: arithmetic.dimension(name, *bounds) for name, bounds in ranges.items()}
    inputs = [
        _view(
            tensor,
            [sizes[size] if isinstance(size, str) else number(size) for size in tensor.shape],
        )
        for tensor in source.inputs
    ]
    if not contents.entry_point:
        contents.entry_point.update(name="forward", dimensions=to_messages(ranges), programs=[])
    lowering = Lowering(source)
    for target in targets:
        progress(f"generating kernels for {target.name} ({target.architecture})")
        for flags in target.attempts:
            try:
                outputs = _add_programs(contents, source, inputs, lowering, target, flags)
                break
            except RefusalError as error:
                if flags is target.attempts[-1] or isinstance(error, FinalRefusalError):
                    raise _explain(error, source, target) from None
        for side, views in (("inputs", inputs), ("outputs", outputs)):
            tensors = getattr(source, side)
            for parameter in contents.entry_point.setdefault(
                side, list(map(_parameter, tensors, views))
            ):
                parameter["alignment"] = ALIGNMENT


def _add_programs(
    contents: Contents,
    source: Source,
    inputs: Sequence[View],
    lowering: Lowering,
    target: Target,
    flags: Sequence[str],
) -> list[View]:
    """Returns the outputs. It changes `contents` only if it succeeds."""
    lowered = lowering.lower(target, flags)
    written = {name: export.written for name, export in lowered.exports.items()}
    setup, ways = interpreter.record(lowered.host_program, inputs, written, source.parameters)
    needs_kernels = any(isinstance(command, Dispatch) for command in setup)
    if not needs_kernels or folding.runs_here(target.architecture):
        folding.fold(setup, lowered.kernels)
        setup = []

    added = Contents({})
    programs: list[Message] = []
    shapes: list[list[Number]] = []
    # From the last, which needs no condition.
    for way in reversed(ways):
        _apply_guards(source, way)
        outputs = [_output(*pair, way) for pair in zip(source.outputs, way.results, strict=True)]
        program = Writer(added, lowered.kernels).write(setup, way, [each.range for each in outputs])
        holds = functools.reduce(arithmetic.minimum, way.conditions, number(1))
        programs.insert(
            0, program | {"targets": [target.name], "when": str(holds) if shapes else ""}
        )
        shapes = [
            [arithmetic.select(holds, *pair) for pair in zip(output.shape, later, strict=True)]
            for output, later in zip(outputs, shapes or [o.shape for o in outputs], strict=True)
        ]
    contents.weights.update(added.weights)
    contents.kernels.update(added.kernels)
    contents.entry_point["programs"] += programs
    return list(map(_view, source.outputs, shapes))


def _apply_guards(source: Source, way: Recording) -> None:
    """Takes their tensors out of the results."""
    rest = iter(way.results[len(source.outputs) :])
    del way.results[len(source.outputs) :]
    for guard in source.guards:
        for holds in guard.check([_elements(next(rest), way) for _ in range(guard.tensors)]):
            way.require(holds, guard.message)


def _elements(tensor: View, way: Recording) -> list[Number]:
    width, count = tensor.element_bytes, product_of(tensor.shape).low
    return [way.read(tensor.range.part(at * width, width), 8 * width, "") for at in range(count)]


def _view(tensor: Tensor, shape: list[Number]) -> View:
    element = TYPE_SIZES[tensor.type]
    return View(Range.whole(Buffer(product_of(shape) * element, tensor.name)), shape, element)


def _output(tensor: Tensor, result: View, way: Recording) -> View:
    if result.element_bytes != TYPE_SIZES[tensor.type]:
        raise RefusalError("", f"IREE has changed the type of {tensor.name!r} from {tensor.type}")
    shape = list(result.shape)
    for axis, size in enumerate(result.shape):
        if not way.depends_on_data(size):
            continue
        # A caller provides the output, so only the model's own word for its size will do.
        declared = tensor.shape[axis] if len(tensor.shape) == len(shape) else ""
        if isinstance(declared, str):
            raise DependsOnDataError("")
        shape[axis] = number(declared)
        message = f"axis {axis} of {tensor.name!r} is not the {declared} that the model declares"
        way.require(arithmetic.equal(size, declared), message)
    return _view(tensor, shape)


def _parameter(tensor: Tensor, view: View) -> Message:
    return {"name": tensor.name, "type": tensor.type, "shape": [str(size) for size in view.shape]}


def _explain(error: RefusalError, source: Source, target: Target) -> CompileError:
    kinds = ", ".join(source.operations[:_MOST_OPERATIONS_NAMED])
    if len(source.operations) > _MOST_OPERATIONS_NAMED:
        kinds += f" and {len(source.operations) - _MOST_OPERATIONS_NAMED} more"
    # ONNX's importer gives that place to the graph's own inputs and outputs.
    place = "" if error.place == "graph:main" else error.place
    which = place or (kinds if len(source.operations) == 1 else f"among {kinds}")
    fixable = isinstance(error, DependsOnDataError) and source.dialect == "onnx"
    hint = " (--constant fixes an input's value)" * fixable
    return unsupported(f"{which} for {target.name}", f"{error}{hint}. {source.advice}")
