"""The front end for ONNX."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from iree.compiler import ir
from iree.compiler.extras import onnx_importer
from onnx import TensorProto, helper, numpy_helper

from ..errors import CompileError, unsupported
from . import mlir, onnx_declared_shapes, onnx_rewrites
from .source import Guard, Source, Tensor, choose_ranges, fix, name_tensors

ADVICE = (
    "ONNX Runtime runs the model as it is: load the .onnx file itself, or `shunter pack` it "
    "(see docs/onnx.md)"
)
# IREE's importer lacks the older forms of many operators.
_LEAST_OPSET = 17
_TYPES = {
    TensorProto.BOOL: "bool",
    TensorProto.FLOAT16: "f16",
    TensorProto.BFLOAT16: "bf16",
    TensorProto.FLOAT: "f32",
    TensorProto.DOUBLE: "f64",
} | {
    TensorProto.DataType.Value(f"{prefix}{bits}"): f"{prefix[0].lower()}{bits}"
    for prefix in ("INT", "UINT")
    for bits in (8, 16, 32, 64)
}


def read(
    given: Any,
    dimensions: Mapping[str, tuple[int, int]] | None,
    constants: Mapping[str, Any] | None,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> Source:
    model = _load(given)
    graph = model.graph
    weights = {weight.name for weight in graph.initializer}
    _keep(graph.input, lambda value: value.name not in weights)
    _fix_inputs(graph, constants or {})
    operations = list(dict.fromkeys(node.op_type for node in onnx_rewrites.nodes(graph)))

    shapes = [_shape_of(value) for value in graph.input]
    ranges = choose_ranges([s for shape in shapes for s in shape if isinstance(s, str)], dimensions)
    inputs = []
    for value, shape in zip(graph.input, shapes, strict=True):
        inputs.append(Tensor(value.name, _type_of(value, operations), fix(shape, ranges)))
        value.type.CopyFrom(
            helper.make_tensor_type_proto(value.type.tensor_type.elem_type, inputs[-1].shape)
        )
    outputs = [
        Tensor(value.name, _type_of(value, operations), fix(_shape_of(value), ranges))
        for value in graph.output
    ]
    inputs, outputs = name_tensors(inputs, outputs, input_names, output_names)
    code, guards = _import(model, operations)
    return Source(code, "onnx", inputs, outputs, ranges, operations, ADVICE, guards)


def _load(given: Any) -> Any:
    model = onnx.ModelProto()
    try:
        if isinstance(given, onnx.ModelProto):
            model.CopyFrom(given)
        else:
            model = onnx.load(os.fspath(given), "protobuf")
        onnx.checker.check_model(model)
    except Exception as error:  # Protobuf's and ONNX's errors have no common base.
        raise CompileError(f"cannot read the ONNX model: {_first_line(error)}") from error
    return model


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def _keep(items: Any, wanted: Any) -> None:
    for index in reversed(range(len(items))):
        if not wanted(items[index]):
            del items[index]


def _fix_inputs(graph: Any, constants: Mapping[str, Any]) -> None:
    inputs = {value.name: value for value in graph.input}
    for name, given in constants.items():
        if name not in inputs:
            raise CompileError(f"cannot fix {name!r}: the inputs are {list(inputs)}")
        array, shape = np.asarray(given), _shape_of(inputs[name])
        kind = helper.tensor_dtype_to_np_dtype(inputs[name].type.tensor_type.elem_type)
        sizes = zip(shape, array.shape, strict=False)
        if (array.dtype, array.ndim) != (kind, len(shape)) or any(
            isinstance(expected, int) and expected != size for expected, size in sizes
        ):
            raise CompileError(
                f"the constant {name!r} is {array.dtype}{list(array.shape)}, expected {kind}{shape}"
            )
        graph.initializer.append(numpy_helper.from_array(array, name))
    _keep(graph.input, lambda value: value.name not in constants)


def _shape_of(value: Any) -> list[int | str]:
    """An axis with no size or name gets a dimension of its own."""
    shape: list[int | str] = []
    for index, axis in enumerate(value.type.tensor_type.shape.dim):
        name = axis.dim_param if axis.dim_param.strip("?") else f"{value.name}_{index}"
        name = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
        shape.append(axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else name)
    return shape


def _type_of(value: Any, operations: Sequence[str]) -> str:
    if (kind := value.type.tensor_type.elem_type) in _TYPES:
        return _TYPES[kind]
    name = TensorProto.DataType.Name(kind) if kind else value.type.WhichOneof("value")
    raise unsupported(", ".join(operations[:12]), f"{value.name!r} has the type {name}. {ADVICE}")


def _import(model: Any, operations: Sequence[str]) -> tuple[bytes, list[Guard]]:
    try:
        opsets = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
        if opsets and opsets[0] < _LEAST_OPSET:
            model = onnx.version_converter.convert_version(model, _LEAST_OPSET)
        model.graph.name = "main"
        model = onnx_rewrites.apply(model)
        guards = onnx_declared_shapes.guard(model.graph)
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        about = onnx_importer.ModelInfo(model)
        module = about.create_module(ir.Context())
        onnx_importer.NodeImporter.define_function(about.main_graph, module.operation).import_all()
        module.operation.verify()
    except CompileError as error:
        raise CompileError(f"{error}. {ADVICE}") from None
    except Exception as error:  # The importer raises whatever it runs into.
        why = f"IREE cannot import it: {_first_line(error)}. {ADVICE}"
        raise unsupported(", ".join(operations[:12]), why) from error
    return mlir.to_bytes(module), guards
