"""Works out on the host the small tensors that hold sizes and loop counters.

Front ends compute these with tensor operations. IREE would run those on the device and read the
result back, which a module cannot do. So, at the end of its `input` phase, each element that the
host reads is traced back to dimensions and constants, and computed from them as a scalar.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from . import mlir
from .mlir import make

MAX_ELEMENTS = 64
_SAME_ORDER = ("tensor.collapse_shape", "tensor.expand_shape", "tensor.cast", "tensor.reshape")


class _UntraceableError(Exception):
    """The element depends on an input's values, or on an operation that is not followed."""


def keep_on_host(module: Any) -> None:
    with module.context:
        for op in [op for op in mlir.within(module) if op.name in ("scf.for", "scf.while")]:
            _carry_counters(op)
        for op in [
            op for op in mlir.within(module) if op.name in ("tensor.extract", "tensor.reshape")
        ]:
            if op.parent.name in mlir.HOST_PARENTS:
                with op.location, ir.InsertionPoint(op):
                    _replace_read(op)


def _replace_read(op: Any) -> None:
    tracer = _Tracer()
    try:
        if op.name == "tensor.extract":
            op.result.replace_all_uses_with(tracer.read(op.operands[0], list(op.operands)[1:]))
        else:
            shape = op.operands[1]
            sizes = [tracer.element(shape, [axis]) for axis in range(_shape_of(shape)[0])]
            op.operands[1] = make("tensor.from_elements", shape.type, *sizes)
    except _UntraceableError:
        # What the tracer has added is unused, and IREE removes it.
        pass


@dataclasses.dataclass
class _Carried:
    """A value that a loop hands on."""

    argument: Any
    # The loop's result, if it becomes one.
    result: Any
    # Each operation that supplies it, and which of its operands does.
    sources: list[tuple[Any, int]]


def _carried(loop: Any) -> list[_Carried]:
    blocks = [region.blocks[0] for region in loop.regions]
    ends = [block.operations[len(block.operations) - 1].operation for block in blocks]
    if loop.name == "scf.for":
        first = len(loop.operands) - len(loop.results)
        return [
            _Carried(
                blocks[0].arguments[place + 1], result, [(loop, first + place), (ends[0], place)]
            )
            for place, result in enumerate(loop.results)
        ]
    return [
        _Carried(argument, None, [(loop, place), (ends[1], place)])
        for place, argument in enumerate(blocks[0].arguments)
    ] + [
        _Carried(blocks[1].arguments[place], result, [(ends[0], place + 1)])
        for place, result in enumerate(loop.results)
    ]


def _carry_counters(loop: Any) -> None:
    """Makes scalars of the loop's integers that depend on nothing but each other and the sizes."""
    counters = [
        each
        for each in _carried(loop)
        if isinstance(kind := each.argument.type, ir.RankedTensorType)
        and kind.rank == 0
        and isinstance(kind.element_type, ir.IntegerType)
    ]
    with loop.location:
        while len(kept := [x for x in counters if _is_counter(x, counters)]) < len(counters):
            counters = kept
        for user, place in (source for each in counters for source in each.sources):
            with ir.InsertionPoint(user):
                tensor = user.operands[place]
                user.operands[place] = make("tensor.extract", tensor.type.element_type, tensor)
        for each in counters:
            _make_scalar(each.argument, ir.InsertionPoint.at_block_begin(each.argument.owner))
            if each.result is not None:
                _make_scalar(each.result, ir.InsertionPoint.after(loop))


def _is_counter(carried: _Carried, counters: Sequence[_Carried]) -> bool:
    for user, place in carried.sources:
        tracer = _Tracer()
        with ir.InsertionPoint(user):
            for each in counters:
                tracer.known[each.argument, ()] = mlir.integer(each.argument.type.element_type, 1)
            try:
                tracer.element(user.operands[place], [])
            except _UntraceableError:
                return False
    return True


def _make_scalar(value: Any, after: Any) -> None:
    tensor = value.type
    value.set_type(tensor.element_type)
    with after:
        rebuilt = make("tensor.from_elements", tensor, value)
    value.replace_all_uses_except(rebuilt, rebuilt.owner.operation)


def _shape_of(tensor: Any) -> list[int]:
    kind = tensor.type
    if not kind.has_static_shape or math.prod(kind.shape) > MAX_ELEMENTS:
        raise _UntraceableError
    return list(kind.shape)


def _constant(value: Any) -> int:
    op = mlir.producer(value)
    if op is None or op.name != "arith.constant":
        raise _UntraceableError
    return int(op.attributes["value"].value)


def _flatten(at: Sequence[int], shape: Sequence[int]) -> int:
    return sum(place * math.prod(shape[axis + 1 :]) for axis, place in enumerate(at))


def _unflatten(flat: int, shape: Sequence[int]) -> list[int]:
    return [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


class _Tracer:
    """Adds scalar operations at the current insertion point."""

    def __init__(self) -> None:
        self.known: dict[tuple[Any, tuple[int, ...]], Any] = {}

    def read(self, tensor: Any, positions: Sequence[Any]) -> Any:
        """The element at positions that may be known only in a call."""
        shape = _shape_of(tensor)
        if all((op := mlir.producer(p)) and op.name == "arith.constant" for p in positions):
            return self.element(tensor, list(map(_constant, positions)))
        if len(shape) != 1 or not shape[0]:
            raise _UntraceableError
        chosen = self.element(tensor, [0])
        for place in range(1, shape[0]):
            reached = mlir.compare("sge", positions[0], mlir.index(place))
            chosen = make(
                "arith.select", chosen.type, reached, self.element(tensor, [place]), chosen
            )
        return chosen

    def element(self, tensor: Any, at: Sequence[int]) -> Any:
        key = tensor, tuple(at)
        if key not in self.known:
            shape, op = _shape_of(tensor), mlir.producer(tensor)
            if op is None or not all(
                0 <= place < size for place, size in zip(at, shape, strict=True)
            ):
                raise _UntraceableError
            self.known[key] = self._trace(op, tensor, list(at), _flatten(at, shape))
        return self.known[key]

    def _trace(self, op: Any, tensor: Any, at: list[int], flat: int) -> Any:
        kind, operands = tensor.type.element_type, list(op.operands)
        if op.name == "arith.constant":
            return make("tensor.extract", kind, tensor, *map(mlir.index, at))
        if op.name == "tensor.from_elements":
            return operands[flat]
        if op.name in ("linalg.fill", "tensor.splat"):
            return operands[0]
        if op.name in _SAME_ORDER:
            return self.element(operands[0], _unflatten(flat, _shape_of(operands[0])))
        if op.name == "tensor.concat":
            axis = op.attributes["dim"].value
            for part in operands:
                if at[axis] < _shape_of(part)[axis]:
                    return self.element(part, at)
                at[axis] -= _shape_of(part)[axis]
        if op.name == "tensor.extract_slice" and len(operands) == 1:
            return self.element(operands[0], _slice(op)[flat])
        if op.name == "tensor.insert_slice" and len(operands) == 2:
            if at not in (places := _slice(op)):
                return self.element(operands[1], at)
            return self.element(operands[0], _unflatten(places.index(at), _shape_of(operands[0])))
        if op.name == "linalg.generic":
            return self._compute(op, tensor.result_number, at)
        raise _UntraceableError

    def _compute(self, generic: Any, result: int, at: list[int]) -> Any:
        """Runs the body at each point of the loops that writes the element."""
        operands, body = list(generic.operands), generic.regions[0].blocks[0]
        maps = [list(each.value.results) for each in generic.attributes["indexing_maps"]]
        if len(generic.results) != 1:
            raise _UntraceableError
        extents = {}
        for operand, axes in zip(operands, maps, strict=True):
            for axis, size in zip(axes, _shape_of(operand) if axes else [], strict=True):
                if isinstance(axis, ir.AffineDimExpr):
                    extents[axis.position] = size
        loops = [extents[loop] for loop in range(len(extents))]
        if math.prod(loops) > MAX_ELEMENTS:
            raise _UntraceableError

        value = None
        for point in (_unflatten(flat, loops) for flat in range(math.prod(loops))):
            places = [[_locate(axis, point) for axis in axes] for axes in maps]
            if places[-1] != at:
                continue
            values = {}
            for argument, operand, place in zip(body.arguments, operands, places, strict=True):
                if argument.arg_number == len(operands) - 1 and value is not None:
                    values[argument] = value
                elif not isinstance(operand.type, ir.RankedTensorType):
                    values[argument] = operand
                elif any(True for _ in argument.uses):
                    values[argument] = self.element(operand, place)
            value = self._run(body, values, point)[result]
        return value or self.element(operands[-1], at)

    def _run(self, body: Any, values: dict[Any, Any], point: Sequence[int]) -> list[Any]:
        for op in (view.operation for view in body.operations):
            operands = [values.get(each, each) for each in op.operands]
            if op.name == "linalg.index":
                values[op.result] = mlir.index(point[op.attributes["dim"].value])
            elif op.name == "tensor.extract":
                values[op.result] = self.read(operands[0], operands[1:])
            elif op.regions:
                raise _UntraceableError
            elif op.results:
                copy = op.clone()
                for place, operand in enumerate(operands):
                    copy.operands[place] = operand
                values.update(zip(op.results, copy.results, strict=True))
        return operands


def _locate(axis: Any, point: Sequence[int]) -> int:
    if isinstance(axis, ir.AffineDimExpr):
        return point[int(axis.position)]
    if isinstance(axis, ir.AffineConstantExpr):
        return int(axis.value)
    raise _UntraceableError


def _slice(op: Any) -> list[list[int]]:
    """The places in the larger tensor that a slice covers, in order."""
    offsets, sizes, strides = (
        list(op.attributes[f"static_{x}"]) for x in ("offsets", "sizes", "strides")
    )
    points = (_unflatten(flat, sizes) for flat in range(math.prod(sizes)))
    return [
        [o + p * s for o, p, s in zip(offsets, point, strides, strict=True)] for point in points
    ]
