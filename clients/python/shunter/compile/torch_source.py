"""Turns a captured PyTorch model into an entry point."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy

from . import commands, dimensions, fusion, gelu, graph, indices, inductor, kernels, matvec
from .attention import use_fused_attention
from .capture import TYPE_NAMES, Model
from .convolutions import arrange_convolutions
from .dimensions import Point, Ranges
from .errors import CompileError
from .guards import Condition, find_uncovered
from .manifest import ALIGNMENT, Contents, Message
from .progress import Progress

MAX_SPECIALIZED = 32
# The most programs that it may take to cover the declared ranges.
MAX_GENERAL = 8


def build(
    model: Model,
    specialize: Sequence[Mapping[str, int]],
    capabilities: Sequence[int],
    progress: Progress,
) -> Contents:
    """Consumes the model's graph."""
    if len(specialize) > MAX_SPECIALIZED:
        raise CompileError(
            f"{len(specialize)} shapes to specialize; the limit is {MAX_SPECIALIZED}"
        )
    for pinned in specialize:
        dimensions.check_point(pinned, model.ranges)
    contents = Contents(_signature(model))
    tunes = capabilities[0] == kernels.local_capability()
    compilation = commands.Compilation(contents, capabilities, tunes, progress)

    progress("folding weights and fusing library calls")
    _optimize(model)
    # A call with an empty dimension runs no commands, as _signature has checked.
    ranges = {name: (max(low, 1), high) for name, (low, high) in model.ranges.items()}
    with inductor.described_device(capabilities[0]), kernels.without_line_information():
        # A call takes the first program that fits, so the most specific go first.
        special = sorted(filter(None, specialize), key=len, reverse=True)
        conditions = [_add_program(compilation, model, ranges, s, model.example) for s in special]
        example = model.example
        while (uncovered := find_uncovered(conditions, ranges)) is not None:
            if len(conditions) == len(special) + MAX_GENERAL:
                raise CompileError(
                    f"{MAX_GENERAL} programs do not cover {dimensions.describe(ranges)}; the last "
                    f"needs {conditions[-1].text()}. Narrow the ranges"
                )
            if len(conditions) > len(special):
                # As near the user's example as will still reach the shapes that are left.
                example = uncovered
                for name, size in model.example.items():
                    nearer = example | {name: size}
                    if find_uncovered(conditions, {n: (s, s) for n, s in nearer.items()}):
                        example = nearer
            ones = {name: 1 for name, size in example.items() if size == 1}
            conditions.append(_add_program(compilation, model, ranges, ones, example))
    contents.entry_point["programs"][-1]["when"] = ""
    return contents


def _optimize(model: Model) -> None:
    graph.forget_strides(model.graph)
    graph.merge_repeats(model.graph)
    graph.fold_constants(model.graph)
    use_fused_attention(model)
    graph.remove_unused(model.graph)
    graph.refuse_random(model.graph)
    indices.confine(model.graph)
    gelu.recognize_tanh_form(model.graph)
    fusion.use_library_calls(model.graph)
    fusion.fold_batch_norms(model.graph)
    fusion.fuse_epilogues(model.graph)
    fusion.arrange_gemm_weights(model.graph)
    matvec.use_kernel(model.graph)
    arrange_convolutions(model.graph)
    graph.remove_unused(model.graph)


def _add_program(
    compilation: commands.Compilation,
    model: Model,
    ranges: Ranges,
    pinned: Mapping[str, int],
    example: Point,
) -> Condition:
    """Returns where, within `ranges`, the new program is valid."""
    narrowed = ranges | {name: (size, size) for name, size in pinned.items()}
    example = example | dict(pinned)
    compilation.progress(f"generating kernels for {dimensions.describe(narrowed)}")
    with inductor.lower(model, narrowed, example) as lowered:
        program = commands.translate(compilation, lowered, model.output_names, example)
        guards = lowered.guards()
    fixed = {sympy.Symbol(name, integer=True): name for name in pinned}
    equalities = [sympy.Eq(symbol, pinned[name]) for symbol, name in fixed.items()]
    condition = Condition(equalities + guards, fixed | lowered.names).within(ranges)
    compilation.contents.entry_point["programs"].append(program | {"when": condition.text()})
    return condition


def _signature(model: Model) -> Message:
    def parameter(name: str, node: Any) -> Message:
        kind = TYPE_NAMES[graph.value(node).dtype]
        return {"name": name, "type": kind, "shape": model.shape(node), "alignment": ALIGNMENT}

    results = zip(model.output_names, model.graph.output_node().args[0], strict=True)
    outputs = [parameter(name, node) for name, node in results]
    for name in (name for name, (low, _) in model.ranges.items() if low == 0):
        for output in outputs:
            if name not in output["shape"]:
                raise CompileError(
                    f"{name} may only be 0 if it is an axis of every output, and "
                    f"{output['name']!r} has shape {output['shape']}"
                )
    return {
        "name": "forward",
        "dimensions": dimensions.to_messages(model.ranges),
        "inputs": [parameter(name, node) for name, node in model.inputs.items()],
        "outputs": outputs,
        "programs": [],
    }
