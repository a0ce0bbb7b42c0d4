"""Runs Inductor on a model, with fake tensors, and stops at its list of launches.

No GPU is involved: weights are inputs of the graph, and the device is described, not asked. This
file, library.py and commands.py use PyTorch's private interfaces, so its version is pinned.
"""

import dataclasses
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen.wrapper_fxir import WrapperFxCodegen
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops, view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import ValueRanges

from . import fusion, library
from .capture import Model
from .dimensions import Point, Ranges
from .errors import CompileError, unsupported
from .graph import WEIGHT, aten, calls, run, value

_DEVICE = torch.device("cuda", 0)
_MULTIPROCESSORS = {80: 108, 90: 132, 100: 148, 103: 148}
_USUAL_MULTIPROCESSORS = 84

_SETTINGS = {
    # The daemon's planner reuses memory, and knows which commands may overlap.
    "allow_buffer_reuse": False,
    "comprehensive_padding": False,
    "inplace_padding": False,
    # Each of these would add lines of Python, or need a device.
    "size_asserts": False,
    "alignment_asserts": False,
    "scalar_asserts": False,
    "nan_asserts": False,
    "graph_partition": False,
    "autotune_local_cache": False,
    "autotune_remote_cache": False,
    "max_autotune": False,
    "max_autotune_pointwise": False,
    "benchmark_kernel": False,
    "compile_threads": 1,
    "triton.autotune_at_compile_time": False,
    "triton.multi_kernel": 0,
    "triton.mix_order_reduction": False,
    "triton.enable_pdl": False,
    "triton.unique_kernel_names": True,
    "triton.descriptive_names": "original_aten",
    # Sorts, scans and the like that have no kernel then reach the list, and are refused by name.
    "implicit_fallbacks": True,
}

# For a model that works on one row. Its kernels are tiny, so their number and latency set its time.
_ONE_ROW_SETTINGS = {"max_pointwise_cat_inputs": 64}
_ONE_PASS_TERMS = 1024
_ONE_PASS_ELEMENTS = 2**21


class _OneRowChoices(InductorChoices):  # type: ignore[misc]
    def should_use_persistent_reduction(self, features: Any, cooperative: bool) -> bool:
        """Such a kernel starts all its loads at once."""
        at_most, terms = V.graph.sizevars.statically_known_leq, features.reduction_numel
        small = at_most(terms, _ONE_PASS_TERMS) and at_most(
            terms * features.numel, _ONE_PASS_ELEMENTS
        )
        fixed = sympy.sympify(terms).is_number
        return bool(
            (fixed and small) or super().should_use_persistent_reduction(features, cooperative)
        )


@dataclasses.dataclass(frozen=True)
class ZeroLine:
    """Clears a kernel's workspace."""

    name: str


@dataclasses.dataclass(frozen=True)
class Lowered:
    # Inductor's GraphLowering. Its wrapper_code.lines are the allocations and launches.
    graph: Any
    # What each input of that graph is: the name of one of the model's inputs, or a weight.
    sources: dict[str, Any]
    # The dimension that each symbol stands for.
    names: dict[Any, str]

    def guards(self) -> list[Any]:
        """What must hold of the symbols for the launches to be valid."""
        shapes = self.graph.sizevars.shape_env
        asserts = [check for checks in shapes.deferred_runtime_asserts.values() for check in checks]
        guards = [check.expr for check in (*shapes.guards, *asserts)]
        guards += [sympy.Eq(symbol, size) for symbol, size in shapes.replacements.items()]
        return list(dict.fromkeys(guards))


class _Wrapper(WrapperFxCodegen):  # type: ignore[misc]
    def make_zero_buffer(self, name: str) -> ZeroLine:
        return ZeroLine(name)

    def _generate(self, is_inference: bool) -> tuple[None, None]:
        self.run_wrapper_ir_passes(is_inference)
        return None, None


class _Lowering(GraphLowering):  # type: ignore[misc]
    def init_wrapper_code(self, *args: Any, **kwargs: Any) -> None:
        super().init_wrapper_code(*args, **kwargs)
        self.wrapper_code = _Wrapper()


@contextmanager
def described_device(capability: int) -> Iterator[None]:
    """Answers Inductor's questions about the GPU, and applies the settings."""
    major, minor = divmod(capability, 10)
    properties = DeviceProperties(
        type="cuda",
        index=0,
        multi_processor_count=_MULTIPROCESSORS.get(capability, _USUAL_MULTIPROCESSORS),
        cc=capability,
        major=major,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048 if capability in _MULTIPROCESSORS else 1536,
        max_threads_per_block=1024,
        warp_size=32,
    )
    card = types.SimpleNamespace(**properties._asdict(), minor=minor, name="", gcnArchName="")
    answers = [
        (DeviceProperties, "create", properties),
        (torch.cuda, "get_device_properties", card),
        (torch.utils._triton, "triton_hash_with_backend", ""),
        (torch._inductor.scheduler, "has_triton", True),
        (triton_helpers, "set_driver_to_gpu", None),
    ]
    with ExitStack() as stack:
        for owner, name, answer in answers:
            stack.enter_context(mock.patch.object(owner, name, return_value=answer))
        stack.enter_context(config.patch(_SETTINGS))
        yield


@contextmanager
def lower(model: Model, ranges: Ranges, example: Point) -> Iterator[Lowered]:
    """Compiles for `ranges`, making choices that suit `example`. Use within described_device."""
    # Unlike PyTorch's default, this assumes nothing about a size being more than 1.
    shapes = ShapeEnv(specialize_zero_one=False, duck_shape=False)
    fake_mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    sizes = {name: _size(shapes, name, bounds, example[name]) for name, bounds in ranges.items()}
    names = {size.node.expr: n for n, size in sizes.items() if isinstance(size, torch.SymInt)}
    symbols = {symbol: sizes[name] for symbol, name in model.names.items()}

    placeholders = model.graph.find_nodes(op="placeholder")
    input_names = {node: name for name, node in model.inputs.items()}
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(shape_config.patch(backed_size_oblivious=True))
        stack.enter_context(enable_python_dispatcher())
        if calls(model.graph, library.matvec):
            stack.enter_context(config.patch(_ONE_ROW_SETTINGS))
            stack.enter_context(V.set_choices_handler(_OneRowChoices()))
        with fake_mode:
            inputs = [_fake_input(node, symbols) for node in placeholders]
            module = _trace(model, inputs)
        stack.enter_context(V.set_fake_mode(fake_mode))
        stack.enter_context(V.set_debug_handler(DebugContext()))
        graph = _Lowering(
            module, inputs, shapes, layout_opt=False, is_inference=True, fx_wrapper=True
        )
        stack.enter_context(V.set_graph_handler(graph))
        stack.enter_context(V.set_extern_kernel_nodes([]))
        try:
            with fake_mode:
                graph.run(*inputs)
                graph.codegen()
        except Exception as error:
            raise CompileError(f"Inductor failed: {error}") from error
        sources = {
            name: node.meta[WEIGHT] if WEIGHT in node.meta else input_names[node]
            for name, node in zip(graph.graph_input_names, placeholders, strict=True)
        }
        yield Lowered(graph, sources, names)


def _size(shapes: Any, name: str, bounds: tuple[int, int], example: int) -> Any:
    if bounds[0] == bounds[1]:
        return example
    source = ConstantSource(name)
    symbol = shapes.create_symbol(example, source, DimDynamic.DYNAMIC, positive=True)
    shapes.var_to_range[symbol] = ValueRanges(*bounds)
    return shapes.create_symintnode(symbol, hint=example, source=source)


def _fake_input(node: Any, symbols: dict[Any, Any]) -> Any:
    shape = [
        size
        if isinstance(size, int)
        else sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr)
        for size in value(node).shape
    ]
    return torch.empty(shape, dtype=value(node).dtype, device=_DEVICE)


def _trace(model: Model, inputs: list[Any]) -> Any:
    """The model in the operations that Inductor lowers, with dense row-major outputs."""

    def forward(*tensors: Any) -> list[Any]:
        values = dict(zip(model.graph.find_nodes(op="placeholder"), tensors, strict=True))
        for node in model.graph.nodes:
            if node.op == "call_function":
                try:
                    values[node] = run(node, values, _DEVICE)
                except CompileError:
                    raise
                except Exception as error:
                    raise unsupported(node.target, str(error)) from error
        return [values[node].contiguous() for node in model.graph.output_node().args[0]]

    products = {
        aten.mm.default: fusion.product,
        aten.bmm.default: fusion.product,
        aten.addmm.default: fusion.add_product,
        aten.baddbmm.default: fusion.add_product,
    }
    # Kernels are named after the operations that this records.
    with torch.fx.traceback.preserve_node_meta():
        module = make_fx(forward, {**select_decomp_table(), **products})(*inputs)
    view_to_reshape(module)
    remove_noop_ops(module.graph)
    module.graph.eliminate_dead_code()
    module.recompile()
    output = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))
    output.meta["original_output_strides"] = [value(node).stride() for node in output.args[0]]
    return module
