"""Gets a model's graph from torch.export, with a name for each tensor and dimension."""

import dataclasses
import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from . import assumptions, expression
from .dimensions import MAX_SIZE, Point, Ranges, check_ranges
from .errors import CompileError, unsupported
from .graph import WEIGHT
from .manifest import check_name

TYPE_NAMES = {
    torch.bool: "bool",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
} | {
    getattr(torch, f"{prefix}{bits}"): f"{prefix[0]}{bits}"
    for prefix in ("int", "uint")
    for bits in (8, 16, 32, 64)
}

# Per input, the dimension of each leading axis, or None where the axis is fixed.
Axes = Mapping[str, Sequence[str | None]]


@dataclasses.dataclass(frozen=True)
class Model:
    """A functional ATen graph whose placeholders are weights (see graph.WEIGHT) and inputs."""

    graph: Any
    # The placeholder of each input, by the input's name.
    inputs: dict[str, Any]
    output_names: list[str]
    ranges: Ranges
    # The dimension that each symbol in the graph's shapes stands for.
    names: dict[Any, str]
    # The sizes to optimise for.
    example: Point

    def shape(self, node: Any) -> list[str]:
        return [expression.write(size, self.names) for size in _sizes(node)]


def export(module: Any, example_inputs: Any, ranges: Ranges, axes: Axes | None) -> Any:
    """Runs torch.export. Without `axes`, the dimensions are every input's leading axes."""
    if not isinstance(module, torch.nn.Module):
        raise CompileError(
            f"the model is a {type(module).__name__}; expected a torch.nn.Module or an "
            "ExportedProgram"
        )
    if isinstance(example_inputs, torch.Tensor):
        example_inputs = (example_inputs,)
    if not isinstance(example_inputs, Mapping | tuple | list):
        raise CompileError(
            f"example_inputs is a {type(example_inputs).__name__}; expected a tensor, a tuple of "
            "arguments or a dictionary of keyword arguments"
        )
    given: tuple[tuple[Any, ...], dict[str, Any]] = (
        ((), dict(example_inputs))
        if isinstance(example_inputs, Mapping)
        else (tuple(example_inputs), {})
    )
    leaves, structure = pytree.tree_flatten_with_path(given)
    names = [_argument_name(module, path) for path, _ in leaves]
    if unknown := sorted(set(axes or ()) - set(names)):
        raise CompileError(f"axes names {unknown[0]!r}, but the inputs are {names}")

    # torch.export fixes any axis whose example is 1, and has no use for a range of one value.
    symbols = {
        name: torch.export.Dim(name, min=low, max=high)
        for name, (low, high) in ranges.items()
        if low < high and high > 1
    }
    shapes = torch.export.ShapesCollection()
    values = []
    for name, (_, value) in zip(names, leaves, strict=True):
        if isinstance(value, torch.Tensor):
            labels = list(ranges)[: value.ndim] if axes is None else axes.get(name, ())
            value = _widen(name, value, labels, ranges)
            shapes[value] = {
                i: symbols[label] for i, label in enumerate(labels) if label in symbols
            }
        values.append(value)
    args, kwargs = pytree.tree_unflatten(values, structure)
    try:
        with torch.no_grad():
            return torch.export.export(
                module,
                args,
                kwargs,
                dynamic_shapes=shapes if symbols else None,
                # Otherwise it refuses what it cannot prove, such as min(n, 2 * n) == n.
                prefer_deferred_runtime_asserts_over_guards=True,
            )
    except Exception as error:
        raise CompileError(f"torch.export failed: {error}") from error


def _argument_name(module: Any, path: Sequence[Any]) -> str:
    """The name that torch.export gives the input at `path` within (args, kwargs)."""
    keys = [_key(entry) for entry in path[1:]]
    if path[0].idx == 0:
        position = path[1].idx
        for index, parameter in enumerate(inspect.signature(module.forward).parameters.values()):
            if parameter.kind == parameter.VAR_POSITIONAL:
                keys[0] = f"{parameter.name}_{position - index}"
                break
            if index == position:
                keys[0] = parameter.name
                break
    return "_".join(keys)


def _key(entry: Any) -> str:
    return next(str(getattr(entry, f)) for f in ("key", "name", "idx") if hasattr(entry, f))


def _widen(name: str, tensor: Any, labels: Sequence[str | None], ranges: Ranges) -> Any:
    """A dense copy of the example in which no axis that varies has size 1."""
    if isinstance(labels, str) or len(labels) > tensor.ndim:
        raise CompileError(f"axes of {name!r} is {labels!r}; expected at most {tensor.ndim} names")
    for axis, label in enumerate(labels):
        if label is None:
            continue
        if label not in ranges:
            raise CompileError(f"axes of {name!r} names {label!r}, which is not in dimensions")
        low, high = max(ranges[label][0], 1), ranges[label][1]
        if not low <= tensor.shape[axis] <= high:
            raise CompileError(
                f"axis {axis} of the example {name!r} is {tensor.shape[axis]}, but {label} is "
                f"{low} to {high}"
            )
        if tensor.shape[axis] == 1 and high > 1:
            tensor = torch.cat([tensor, tensor], axis)
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def capture(
    program: Any,
    ranges: Ranges,
    axes: Axes | None,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    table: Any = None,
) -> Model:
    """Reduces an ExportedProgram to core ATen operations and attention, or else by `table`."""
    exported = program
    _check_operations(program.graph)
    if table is None:
        table = torch.export.default_decompositions()
        del table[torch.ops.aten.scaled_dot_product_attention.default]
    try:
        with warnings.catch_warnings():
            # PyTorch warns about its own use of a deprecated class.
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            program = program.run_decompositions(table)
    except Exception as error:
        raise CompileError(f"torch.export cannot decompose the model: {error}") from error
    graph = program.graph
    _check_operations(graph)

    inputs = {}
    placeholders = graph.find_nodes(op="placeholder")
    weights = program.state_dict | program.constants
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if isinstance(weights.get(spec.target), torch.Tensor):
            node.meta[WEIGHT] = weights[spec.target].detach().cpu().contiguous()
        elif spec.kind == InputKind.USER_INPUT and isinstance(node.meta["val"], torch.Tensor):
            inputs[node.name] = node
        elif node.users:
            raise CompileError(f"input {node.name!r} varies but is not a tensor")
        else:
            graph.erase_node(node)

    default_names = _keep_tensor_outputs(program)
    names, ranges, example = _name_dimensions(program, inputs, ranges, axes)
    assumptions.check(exported, names, ranges, example)
    input_names = _rename("input", list(inputs), input_names)
    output_names = _rename("output", default_names, output_names)
    everything = [*input_names, *output_names]
    if repeated := [name for name in everything if everything.count(name) > 1]:
        raise CompileError(f"two tensors are named {repeated[0]!r}; give input or output names")
    inputs = dict(zip(input_names, inputs.values(), strict=True))
    return Model(graph, inputs, output_names, ranges, names, example)


def _check_operations(graph: Any) -> None:
    for node in graph.nodes:
        value = node.meta.get("val")
        name = node.target
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            # Grad mode and autocast are inlined by the decomposition.
            if not node.target.name().startswith("wrap_with_"):
                raise unsupported(f"higher_order.{node.target.name()}")
        elif node.op == "call_function" and any(
            free_unbacked_symbols(leaf)
            for leaf in pytree.tree_leaves(value)
            if isinstance(leaf, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
        ):
            raise unsupported(name, "it turns a tensor's data into a size or a Python number")
        if isinstance(value, torch.Tensor) and value.dtype not in TYPE_NAMES:
            raise CompileError(f"{name} has the unsupported type {value.dtype}")


def _keep_tensor_outputs(program: Any) -> list[str]:
    """Drops the outputs that are None, and returns names for the rest."""
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise CompileError(
                f"the model changes {spec.target!r} in place, which a module cannot do "
                "(is it still in training mode? call .eval())"
            )
    output = program.graph.output_node()
    paths = pytree.tree_flatten_with_path(
        pytree.tree_unflatten(range(len(output.args[0])), program.call_spec.out_spec)
    )[0]
    kept = {}
    for path, index in paths:
        node = output.args[0][index]
        name = "_".join(map(_key, path))
        if not name.isidentifier():
            name = f"output_{name}" if len(paths) > 1 else "output"
        if isinstance(node, torch.fx.Node) and isinstance(node.meta["val"], torch.Tensor):
            kept[index] = name
        elif node is not None:
            raise CompileError(f"output {name!r} is not a tensor")
    if not kept:
        raise CompileError("the model returns no tensor")
    output.args = (tuple(output.args[0][index] for index in kept),)
    return list(kept.values())


def _rename(kind: str, default: list[str], given: Sequence[str] | None) -> list[str]:
    if given is not None and (isinstance(given, str) or len(given) != len(default)):
        raise CompileError(f"{kind} names are {given!r}, but the {kind}s are {default}")
    names = default if given is None else list(given)
    for name in names:
        check_name(kind, name)
    return names


def _sizes(node: Any) -> list[Any]:
    return [
        size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
        for size in node.meta["val"].shape
    ]


def _name_dimensions(
    program: Any, inputs: Mapping[str, Any], given: Ranges, axes: Axes | None
) -> tuple[dict[Any, str], Ranges, Point]:
    """Matches the program's symbols with the user's dimensions: by `axes`, or else in order."""
    places: dict[Any, tuple[str, int]] = {}
    for name, node in inputs.items():
        for axis, size in enumerate(_sizes(node)):
            if size.is_Symbol:
                places.setdefault(size, (name, axis))
    for name, node in inputs.items():
        if any(size.free_symbols - set(places) for size in _sizes(node)):
            raise CompileError(
                f"input {name!r} has shape {_sizes(node)}: each dimension must stand alone as an "
                "axis of some input"
            )

    varying = [name for name, (low, high) in given.items() if low < high and high > 1]
    if axes is not None:
        labels = {
            size: label
            for name, node in inputs.items()
            for size, label in zip(_sizes(node), axes.get(name, ()), strict=False)
        }
        chosen = [labels.get(symbol) for symbol in places]
    else:
        chosen = list(varying) or [f"d{index}" for index in range(len(places))]
    if len(set(chosen)) != len(places) or (given and set(chosen) != set(varying)):
        where = ", ".join(f"axis {axis} of {name!r}" for name, axis in places.values())
        raise CompileError(
            f"the dimensions are {varying}, but what varies is: {where or 'nothing'}"
        )

    names = dict(zip(places, map(str, chosen), strict=True))
    ranges, example = {}, {}
    for symbol, name in names.items():
        input_name, axis = places[symbol]
        exported = program.range_constraints[symbol]
        low, high = int(exported.lower), int(min(exported.upper, MAX_SIZE + 1))
        if name not in given and high > MAX_SIZE:
            raise CompileError(
                f"axis {axis} of {input_name!r} has no upper bound; give the name and range of "
                "each dimension, in order (--dimension batch=1:64)"
            )
        ranges[name] = given.get(name, (max(low, 1), high))
        # torch.export reports 2 for sizes that it also lets be 0 or 1.
        if ranges[name][1] > high or (low > 2 and ranges[name][0] < low):
            raise CompileError(
                f"{name} is {ranges[name][0]} to {ranges[name][1]}, but the model was exported for "
                f"{low} to {high}"
            )
        hint = inputs[input_name].meta["val"].shape[axis].node.hint or 2
        example[name] = min(max(int(hint), ranges[name][0]), ranges[name][1])
    return names, check_ranges(ranges), example
