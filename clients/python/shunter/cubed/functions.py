"""NumPy's functions on traced values, with NumPy's own rules for types.

Each takes only the arguments that it honours. Any other raises, and the task then runs in Python.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import NDArray

from . import scalars, values
from .errors import Untraceable
from .graph import Axis, Graph
from .values import Value, cast, reshape, scalar

_LOGICAL = {f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")}
_LOGICAL["logical_not"] = "invert"


def _graph(operands: Sequence[Any]) -> Graph:
    for each in operands:
        if type(each) not in (Value, np.ndarray, bool, int, float) and not isinstance(
            each, np.generic
        ):
            raise Untraceable(f"it combines a block with a {type(each).__name__}")
    return next(each.graph for each in operands if isinstance(each, Value))


def _as(graph: Graph, operand: Any, dtype: Any) -> Value:
    if isinstance(operand, Value):
        return cast(operand, dtype)
    if isinstance(operand, np.ndarray | np.generic):
        return cast(values.from_host(graph, np.asarray(operand)), dtype)
    return values.from_host(graph, np.asarray(operand, dtype))


def _result_type(*operands: Any) -> np.dtype[Any]:
    return np.result_type(*(each.dtype if isinstance(each, Value) else each for each in operands))


def _promote(*operands: Any) -> list[Value]:
    graph, dtype = _graph(operands), _result_type(*operands)
    return [_as(graph, each, dtype) for each in operands]


def _like(value: Value) -> NDArray[Any]:
    """An array of that shape and no memory, on which NumPy checks arguments and finds shapes."""
    return np.broadcast_to(np.False_, value.shape)


def apply_ufunc(ufunc: np.ufunc, *operands: Any) -> Value:
    name, graph = ufunc.__name__, _graph(operands)
    if getattr(np, name, None) is not ufunc:
        raise Untraceable(f"there is no kernel for the ufunc {name}")
    if name == "matmul":
        return _matmul(*operands)
    if name in _LOGICAL:
        return scalar(_LOGICAL[name], bool, *(_as(graph, each, bool) for each in operands))
    kinds = [type(x) if type(x) in (int, float) else _result_type(x) for x in operands]
    *taken, given = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
    base, exponent = operands[0], operands[-1]
    if name == "power" and not isinstance(exponent, Value) and np.ndim(exponent) == 0:
        if exponent in (1, 2, 3, 4):
            factors = [cast(base, given)] * int(exponent)
            return functools.reduce(lambda a, b: scalar("multiply", given, a, b), factors)
        if exponent == 0.5:
            return scalar("sqrt", given, cast(base, given))
    if ufunc.nout > 1 or len(set(taken)) > 1 or not scalars.exists(name, taken[0]):
        raise Untraceable(f"there is no kernel for numpy.{name} of {', '.join(map(str, taken))}")
    return scalar(name, given, *(_as(graph, each, taken[0]) for each in operands))


def index(a: Value, key: Any) -> Value:
    keys = list(key) if type(key) is tuple else [key]
    for each in keys:
        if each is not None and each is not ... and type(each) not in (int, np.int64, slice):
            raise Untraceable("it indexes a block with an array")
    shape = np.shape(_like(a)[tuple(keys)])
    if ... not in keys:
        keys.append(...)
    at = keys.index(...)
    keys[at : at + 1] = [slice(None)] * (len(a.shape) + 1 - sum(k is not None for k in keys))
    axes: list[Axis] = []
    follows = 0
    for each in keys:
        if isinstance(each, slice):
            start, _, step = each.indices(a.shape[len(axes)])
            axes.append(Axis(follows, step if shape[follows] > 1 else 0, start))
        elif each is not None:
            axes.append(Axis(start=int(each) % a.shape[len(axes)]))
        follows += each is None or isinstance(each, slice)
    whole = math.prod(shape) == a.node.size and all(axis.step >= 0 for axis in axes)
    return reshape(a, shape) if whole else values.view(a, shape, axes)


def _take(a: Value, indices: Any, axis: int) -> Value:
    before = [slice(None)] * normalize_axis_index(axis, len(a.shape))
    return index(a, (*before, operator.index(indices)))


def _reshaping(function: Callable[..., Any]) -> Callable[..., Value]:
    def apply(a: Value, argument: Any = None, **named: Any) -> Value:
        if named.keys() - {"axis", "shape"}:
            raise Untraceable(f"there is no kernel for numpy.{function.__name__} with {[*named]}")
        given = [] if argument is None else [argument]
        return reshape(a, function(_like(a), *given, **named).shape)

    return apply


def _transpose(a: Value, axes: Any = None) -> Value:
    rank = len(a.shape)
    np.transpose(_like(a), axes)
    return values.transpose(
        a, range(rank)[::-1] if axes is None else normalize_axis_tuple(axes, rank)
    )


def _swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    order = list(range(len(a.shape)))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return values.transpose(a, order)


def _concatenate(arrays: Sequence[Any], axis: int = 0) -> Value:
    parts = _promote(*arrays)
    axis = normalize_axis_index(axis, len(parts[0].shape))
    if len({(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise ValueError("the parts do not agree")
    return values.concatenate(parts, axis)


def _where(condition: Any, x: Any, y: Any) -> Value:
    graph, dtype = _graph([condition, x, y]), _result_type(x, y)
    chosen = _as(graph, condition, bool)
    return scalar("where", dtype, chosen, _as(graph, x, dtype), _as(graph, y, dtype))


def _clip(a: Any, min: Any = None, max: Any = None) -> Value:
    result, *bounds = _promote(a, *(bound for bound in (min, max) if bound is not None))
    if min is not None:
        result = apply_ufunc(np.maximum, result, bounds[0])
    return result if max is None else apply_ufunc(np.minimum, result, bounds[-1])


def _round(a: Value, decimals: int = 0) -> Value:
    if decimals or a.dtype.kind == "b":
        raise Untraceable("there is no kernel for numpy.round with decimals, or of bool")
    return apply_ufunc(np.rint, a) if a.dtype.kind == "f" else a


def _axes(a: Value, axis: Any) -> tuple[int, ...]:
    rank = len(a.shape)
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)


def _reduce(combine: str, a: Value, axis: Any, keepdims: bool) -> Value:
    axes = _axes(a, axis)
    result = values.reduce(combine, a, axes)
    return result if keepdims else reshape(result, np.squeeze(_like(result), axes).shape)


def _accumulating(combine: str, instead_of_nan: int | None = None) -> Callable[..., Value]:
    def apply(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
        if instead_of_nan is not None and a.dtype.kind == "f":
            other = values.literal(a.graph, instead_of_nan, a.dtype)
            a = _where(apply_ufunc(np.isnan, a), other, a)
        wide = np.sum(np.zeros(1, a.dtype), dtype=dtype).dtype
        return _reduce(combine, cast(a, wide), axis, keepdims)

    return apply


def _choosing(combine: str, dtype: Any = None) -> Callable[..., Value]:
    def apply(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        return _reduce(combine, cast(a, dtype or a.dtype), axis, keepdims)

    return apply


_sum = _accumulating("add")


def _mean(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    if dtype is None:
        dtype = a.dtype if a.dtype.kind == "f" else np.float64
    count = math.prod(a.shape[each] for each in _axes(a, axis))
    return cast(apply_ufunc(np.divide, _sum(a, axis, dtype, keepdims=keepdims), count), dtype)


def _var(a: Value, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    apart = apply_ufunc(np.subtract, a, _mean(a, axis, keepdims=True))
    total = _sum(apply_ufunc(np.square, apart), axis, keepdims=keepdims)
    count = math.prod(a.shape[each] for each in _axes(a, axis))
    return cast(apply_ufunc(np.divide, total, max(count - ddof, 0)), total.dtype)


def _finding(combine: str) -> Callable[..., Value]:
    def apply(a: Value, axis: int, *, keepdims: bool = False) -> Value:
        axis = normalize_axis_index(axis, len(a.shape))
        # A NaN is the best that there is, and equals nothing.
        found = apply_ufunc(np.equal, a, values.reduce(combine, a, [axis]))
        found = apply_ufunc(np.logical_or, found, apply_ufunc(np.isnan, a))
        last = values.literal(a.graph, a.shape[axis] - 1, np.int32)
        candidates = _where(found, values.positions(a.graph, a.shape, axis), last)
        result = _reduce("minimum", candidates, axis, keepdims)
        a.graph.found.add((result.place, a.shape[axis]))
        return cast(result, np.intp)

    return apply


def _take_along_axis(a: Value, indices: Value, axis: int) -> Value:
    axis = normalize_axis_index(axis, len(a.shape))
    expected = tuple(1 if i == axis else n for i, n in enumerate(a.shape))
    if indices.node.op == "cast" and indices.dtype == np.intp:
        indices = Value(a.graph, indices.node.operands[0])
    # Any other index might be out of range, which must raise.
    if (indices.place, a.shape[axis]) not in a.graph.found or indices.shape != expected:
        raise Untraceable("numpy.take_along_axis has a kernel only after argmax or argmin")
    least = {"f": -np.inf, "b": False}.get(a.dtype.kind)
    chosen = apply_ufunc(np.equal, values.positions(a.graph, a.shape, axis), indices)
    alone = _where(chosen, a, np.iinfo(a.dtype).min if least is None else least)
    return values.reduce("maximum", alone, [axis])


def _matmul(x: Any, y: Any) -> Value:
    a, b = _promote(x, y)
    if not a.shape or not b.shape:
        raise ValueError("matmul takes no scalars")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    m, k, n = math.prod(rows), a.shape[-1], math.prod(columns)
    if b.shape[-1 - len(columns)] != k:
        raise ValueError("the inner axes do not agree")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    sides = []
    for side, matrix in ((a, (m, k)), (b, (k, n))):
        side = reshape(side, (1,) * (len(batch) - len(side.shape[:-2])) + side.shape[:-2] + matrix)
        sides.append(reshape(values.broadcast(side, batch + matrix), [math.prod(batch), *matrix]))
    return reshape(values.product(*sides), batch + rows + columns)


def _tensordot(x: Any, y: Any, axes: Any = 2) -> Value:
    a, b = _promote(x, y)
    first, second = (tuple(range(-axes, 0)), tuple(range(axes))) if isinstance(axes, int) else axes
    first, second = _axes(a, first), _axes(b, second)
    inner = [a.shape[i] for i in first]
    if inner != [b.shape[i] for i in second]:
        raise ValueError("the summed axes do not agree")
    a = values.transpose(a, [*(i for i in range(len(a.shape)) if i not in first), *first])
    b = values.transpose(b, [*second, *(i for i in range(len(b.shape)) if i not in second)])
    rows, columns = a.shape[: len(a.shape) - len(inner)], b.shape[len(inner) :]
    m, k, n = map(math.prod, (rows, inner, columns))
    return reshape(values.product(reshape(a, [1, m, k]), reshape(b, [1, k, n])), rows + columns)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.all: _choosing("bitwise_and", bool),
    np.any: _choosing("bitwise_or", bool),
    np.argmax: _finding("maximum"),
    np.argmin: _finding("minimum"),
    np.astype: lambda a, dtype, *, copy=True: cast(a, np.dtype(dtype)),
    np.broadcast_to: lambda a, shape: values.broadcast(a, np.broadcast_to(_like(a), shape).shape),
    np.clip: _clip,
    np.concatenate: _concatenate,
    np.copy: lambda a: a,
    np.expand_dims: _reshaping(np.expand_dims),
    np.max: _choosing("maximum"),
    np.mean: _mean,
    np.min: _choosing("minimum"),
    np.nanmax: _choosing("fmax"),
    np.nanmin: _choosing("fmin"),
    np.nanprod: _accumulating("multiply", 1),
    np.nansum: _accumulating("add", 0),
    np.ndim: lambda a: len(a.shape),
    np.prod: _accumulating("multiply"),
    np.ravel: lambda a: reshape(a, [a.node.size]),
    np.reshape: _reshaping(np.reshape),
    np.result_type: _result_type,
    np.round: _round,
    np.shape: lambda a: a.shape,
    np.squeeze: _reshaping(np.squeeze),
    np.std: lambda *args, **kwargs: apply_ufunc(np.sqrt, _var(*args, **kwargs)),
    np.sum: _sum,
    np.swapaxes: _swapaxes,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
    np.tensordot: _tensordot,
    np.transpose: _transpose,
    np.var: _var,
    np.where: _where,
}
