"""The front end for PyTorch, which takes a captured model."""

from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import (
    ContextCache,
    FxImporter,
    FxImporterHooks,
    create_mlir_tensor_type,
)

from .. import graph
from ..capture import TYPE_NAMES, Model
from ..errors import CompileError
from . import mlir
from .source import Source, Tensor, check_positive

# Capturing has checked these over the dimensions' ranges.
_CHECKS = ("_assert_", "sym_constrain_range")
# IREE can fold smaller weights into its kernels.
_MIN_PARAMETER_BYTES = 2**20


class _NamingCache(ContextCache):  # type: ignore[misc]
    """Makes a node's operation the location of what is made from it, to name it in errors."""

    __slots__ = ()

    def get_node_location(self, node: Any) -> Any:
        return ir.Location.name(str(node.target), context=self._c)


class _Parameters(FxImporterHooks):  # type: ignore[misc]
    """Gives IREE only the names of large weights, which it would take minutes to copy about."""

    def __init__(self) -> None:
        self.contents: dict[str, bytes] = {}
        self._names: dict[tuple[str, bytes], str] = {}

    def resolve_literal(self, importer: Any, literal: Any, _: Any) -> Any:
        if not isinstance(literal, torch.Tensor) or literal.nbytes < _MIN_PARAMETER_BYTES:
            return None
        if not literal.is_floating_point():
            return None
        kind, module = create_mlir_tensor_type(literal), importer.fx_importer.module
        content = literal.flatten().view(torch.uint8).numpy().tobytes()
        name = self._names.setdefault((str(kind), content), f"weight{len(self._names)}")
        if name not in self.contents:
            self.contents[name] = content
            text = f'util.global private @{name} = #flow.parameter.named<"w"::"{name}"> : {kind}'
            declared = ir.Module.parse(text)
            ir.InsertionPoint.at_block_begin(module.body).insert(
                declared.body.operations[0].detach_from_parent()
            )
        loaded = mlir.make("util.global.load", kind, **{"global": ir.FlatSymbolRefAttr.get(name)})
        wanted = importer._cc.tensor_to_vtensor_type(literal)
        return mlir.make("torch_c.from_builtin_tensor", wanted, loaded)


def decompositions() -> Any:
    """To core ATen, less the operations in it that IREE lacks."""
    aten = torch.ops.aten
    lacking = [
        aten._native_batch_norm_legit.no_stats,
        aten.grid_sampler_2d.default,
        aten.squeeze.dims,
    ]
    table = torch.export.default_decompositions()
    table.update(torch._decomp.get_decompositions(lacking))
    table[aten._native_batch_norm_legit_no_training.default] = _normalize_batch
    return table


def _normalize_batch(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, _momentum: float, epsilon: float
) -> tuple[Any, Any, Any]:
    """PyTorch's own decomposition goes through an operation that changes its inputs."""
    wide = torch.promote_types(x.dtype, torch.float32)
    scale = torch.rsqrt(variance.to(wide) + epsilon) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    channels = [-1] + [1] * (x.dim() - 2)
    result = x * scale.view(channels) + shift.view(channels)
    return result.to(x.dtype), x.new_zeros(0), x.new_zeros(0)


def read(model: Model, weights_apart: bool) -> Source:
    """`weights_apart` is for targets whose kernels can prepare the weights on this processor."""
    graph.refuse_random(model.graph)
    ranges = check_positive(model.ranges)
    inputs = []
    for name, node in model.inputs.items():
        shape = tuple(int(size) if size.isdigit() else size for size in model.shape(node))
        if any(isinstance(size, str) and size not in ranges for size in shape):
            raise CompileError(
                f"input {name!r} has shape {list(shape)}; for cpu and vulkan each axis must be a "
                "size or a dimension"
            )
        inputs.append(Tensor(name, TYPE_NAMES[graph.value(node).dtype], shape))
    results = zip(model.output_names, model.graph.output_node().args[0], strict=True)
    outputs = [Tensor(name, TYPE_NAMES[graph.value(node).dtype]) for name, node in results]

    frozen = _freeze(model.graph)
    calls = [node for node in frozen.nodes if isinstance(node.target, torch._ops.OpOverload)]
    operations = list(dict.fromkeys(str(node.target) for node in calls))
    parameters = _Parameters()
    importer = FxImporter(hooks=parameters if weights_apart else None)
    importer._cc.__class__ = _NamingCache
    try:
        importer.import_stateless_graph(frozen, func_name="main")
        importer.module.operation.verify()
    except Exception as error:  # The importer raises whatever it runs into.
        raise CompileError(f"IREE cannot import the model: {str(error)[:400]}") from error
    code = mlir.to_bytes(importer.module)
    return Source(
        code, "torch", inputs, outputs, ranges, operations, parameters=parameters.contents
    )


def _freeze(original: Any) -> Any:
    """A copy in which each weight is a tensor among its users' arguments."""
    frozen = torch.fx.Graph()
    values: dict[Any, Any] = {}
    for node in original.nodes:
        if graph.WEIGHT in node.meta:
            values[node] = node.meta[graph.WEIGHT]
        elif not getattr(node.target, "__name__", "").startswith(_CHECKS):
            values[node] = frozen.node_copy(node, values.__getitem__)
    frozen.eliminate_dead_code()
    return frozen
