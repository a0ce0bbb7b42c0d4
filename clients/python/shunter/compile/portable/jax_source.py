"""The front end for JAX, which goes through jax.export to StableHLO."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.pallas import pallas_call

from ..dimensions import Ranges, check_ranges
from ..errors import CompileError
from . import stablehlo_source
from .source import Source, Tensor, check_naming, check_positive, choose_ranges, fix, name_tensors
from .stablehlo_source import Axes


def read(
    function: Any,
    example_inputs: Any,
    dimensions: Mapping[str, tuple[int, int]] | None,
    axes: Axes | None,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> Source:
    if isinstance(function, jax.export.Exported):
        if example_inputs is not None or axes is not None:
            raise CompileError("an Exported has its own shapes; pass None for inputs and axes")
        exported, own_names = function, _names("input", function.in_tree, 1)
        named = [
            str(size)
            for each in exported.in_avals
            for size in each.shape
            if not isinstance(size, int)
        ]
        ranges = choose_ranges([name for name in named if name.isidentifier()], dimensions)
    else:
        check_naming(dimensions, axes)
        ranges = check_positive(check_ranges(dimensions or {}))
        exported, own_names = _export(function, example_inputs, ranges, axes)
    if len(exported.platforms) != 1 or exported.nr_devices != 1:
        raise CompileError("the function must be exported for one platform and one device")

    module = stablehlo_source.load(exported.mlir_module().encode())
    types, results = stablehlo_source.signature(module)
    kept = exported.module_kept_var_idx
    if len(types) != len(kept) or len(results) != len(exported.out_avals):
        raise CompileError("the function has effects, such as a callback or a debug print")
    inputs = [
        Tensor(own_names[index], each.type, fix(_shape(exported.in_avals[index], ranges), ranges))
        for index, each in zip(kept, types, strict=True)
    ]
    names = _names("output", exported.out_tree, 0)
    outputs = [Tensor(name, each.type) for name, each in zip(names, results, strict=True)]
    used = {size for tensor in inputs for size in tensor.shape}
    if unused := [name for name, (low, high) in ranges.items() if low < high and name not in used]:
        raise CompileError(f"the dimension {unused[0]!r} is an axis of no input")
    inputs, outputs = name_tensors(inputs, outputs, input_names, output_names)
    return stablehlo_source.finish(module, inputs, outputs, ranges)


def _shape(array: Any, ranges: Ranges) -> list[int | str]:
    shape = [size if isinstance(size, int) else str(size) for size in array.shape]
    if any(isinstance(size, str) and size not in ranges for size in shape):
        raise CompileError(
            f"an input has the shape {array.shape}; each axis must be a size or a name"
        )
    return shape


def _key(entry: Any) -> str:
    return next(str(getattr(entry, f)) for f in ("key", "name", "idx") if hasattr(entry, f))


def _names(stem: str, structure: Any, skipped: int) -> list[str]:
    """Of each leaf: its keys or fields, less the first `skipped`, or else its position."""
    tree = jax.tree.unflatten(structure, range(structure.num_leaves))
    names = ["_".join(map(_key, path[skipped:])) for path, _ in jax.tree.leaves_with_path(tree)]
    return [n if n.isidentifier() else f"{stem}_{n}" if len(names) > 1 else stem for n in names]


def _export(
    function: Any, examples: Any, ranges: Ranges, axes: Axes | None
) -> tuple[Any, list[str]]:
    """Also returns the name of each input."""
    if not callable(function):
        raise CompileError(f"the function is a {type(function).__name__}, which cannot be called")
    given: Any = ((), dict(examples)) if isinstance(examples, Mapping) else None
    given = given or (tuple(examples) if isinstance(examples, tuple | list) else (examples,), {})
    leaves, structure = jax.tree.flatten_with_path(given)
    positional = _positional_parameters(function)
    names = []
    for (side, first, *rest), _ in leaves:
        stem = _key(first) if side.idx else positional.get(first.idx, f"input_{first.idx}")
        names.append("_".join([stem, *map(_key, rest)]))
    if unknown := sorted(set(axes or ()) - set(names)):
        raise CompileError(f"axes names {unknown[0]!r}, but the inputs are {names}")

    varying = [name for name, (low, high) in ranges.items() if low < high]
    limits = [
        f"{n} {sign} {x}" for n in varying for sign, x in zip((">=", "<="), ranges[n], strict=True)
    ]
    try:
        symbols = jax.export.symbolic_shape(",".join(varying), constraints=limits)
    except ValueError as error:
        raise CompileError(f"JAX cannot take the dimensions {varying}: {error}") from error
    sizes = {name: low for name, (low, _) in ranges.items()} | dict(
        zip(varying, symbols, strict=True)
    )
    arrays = [
        _describe(name, leaf, sizes, axes) for name, (_, leaf) in zip(names, leaves, strict=True)
    ]
    args, kwargs = jax.tree.unflatten(structure, arrays)
    # Otherwise JAX would take 64-bit inputs as 32-bit ones.
    wide = jax.config.jax_enable_x64 or any(each.dtype.itemsize == 8 for each in arrays)
    rules = ((pallas_call.pallas_call_p, _lower_pallas),)
    try:
        with jax.enable_x64(wide):
            compiled = jax.jit(function, keep_unused=True)
            export = jax.export.export(compiled, platforms=["cpu"], _override_lowering_rules=rules)
            return export(*args, **kwargs), names
    except Exception as error:  # The function may raise anything.
        raise CompileError(f"jax.export failed: {error}") from error


def _positional_parameters(function: Any) -> dict[int, str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {i: p.name for i, p in enumerate(parameters) if p.kind <= p.POSITIONAL_OR_KEYWORD}


def _describe(name: str, example: Any, sizes: Mapping[str, Any], axes: Axes | None) -> Any:
    if not hasattr(example, "shape") or not hasattr(example, "dtype"):
        raise CompileError(f"the example {name!r} is a {type(example).__name__}; expected an array")
    shape = list(example.shape)
    labels = list(sizes)[: len(shape)] if axes is None else axes.get(name, ())
    if len(labels) > len(shape):
        raise CompileError(f"axes of {name!r} is {labels!r}; expected at most {len(shape)} names")
    for axis, label in enumerate(labels):
        if label is not None and label not in sizes:
            raise CompileError(f"axes of {name!r} names {label!r}, which is not in dimensions")
        shape[axis] = shape[axis] if label is None else sizes[label]
    try:
        return jax.ShapeDtypeStruct(shape, np.dtype(example.dtype))
    except TypeError as error:
        raise CompileError(f"the example {name!r} has the type {example.dtype}") from error


def _lower_pallas(context: Any, *operands: Any, **parameters: Any) -> Any:
    """Pallas's interpreter makes a kernel a loop over its grid, in plain StableHLO."""
    return pallas_call._pallas_call_lowering(context, *operands, **parameters | {"interpret": True})
