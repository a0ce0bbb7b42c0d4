"""The uses of ONNX's operators that IREE accepts and gets wrong."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import TensorProto, helper

# IREE passes over any attribute that is newer.
_KNOWN_OPSET = 21
# These only restate a type, or concern types that a module cannot carry.
_HARMLESS_ATTRIBUTES = ("output_dtype", "round_mode")
_WRONG_AS_OPERATORS = ("DynamicQuantizeLinear", "HammingWindow", "SoftmaxCrossEntropyLoss")
_RECURRENT = ("GRU", "LSTM", "RNN")


def needs_definition(node: Any) -> bool:
    """Whether to replace it by the graph that defines it, if the standard has one."""
    return not node.domain and (node.op_type in _WRONG_AS_OPERATORS or bool(_new_attribute(node)))


def find(node: Any, types: Mapping[str, Any]) -> str | None:
    """What IREE would get wrong in it. `types` has those of the tensors that are known."""
    if node.domain:
        return None
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    operands = [types[name] for name in node.input if name in types]
    if name := _new_attribute(node):
        return f"its attribute {name}"
    if node.op_type in (*_WRONG_AS_OPERATORS, "GridSample"):
        return "it"
    if node.op_type in _RECURRENT and any(node.input[4:5] + node.input[7:]):
        return "sequence lengths and peepholes"
    if node.op_type in _RECURRENT and (attributes.get("clip") or attributes.get("input_forget")):
        return "clip and input_forget"
    if node.op_type == "QLinearMatMul" and any(len(each.shape.dim) > 2 for each in operands):
        return "a batch"
    if node.op_type.startswith("Scatter") and attributes.get("reduction") == b"mean":
        floats = TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE
        return None if any(each.elem_type in floats for each in operands) else "a mean of integers"
    return None


def _new_attribute(node: Any) -> str | None:
    if not onnx.defs.has(node.op_type, _KNOWN_OPSET):
        return None
    known = [*onnx.defs.get_schema(node.op_type, _KNOWN_OPSET).attributes, *_HARMLESS_ATTRIBUTES]
    newest = onnx.defs.get_schema(node.op_type).attributes
    return next((a.name for a in node.attribute if a.name in newest and a.name not in known), None)
