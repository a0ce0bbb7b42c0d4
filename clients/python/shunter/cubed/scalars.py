"""NumPy's ufuncs as expressions, in the part of C, CUDA and GLSL that the preludes make alike.

{0}, {1} and {2} are the operands, {T} converts to their type, and {U} to an unsigned one, in which
arithmetic wraps.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .errors import UnsuitedError
from .graph import TYPES

_ORDERED = {
    "equal": "{0} == {1}",
    "not_equal": "!({0} == {1})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
}
_EXACT = {"isnan": "false", "isinf": "false", "isfinite": "true"}
_EXACT |= dict.fromkeys(("floor", "ceil", "trunc"), "{0}")

_BOOLEAN = _EXACT | {
    **{name: text.format("i32({0})", "i32({1})") for name, text in _ORDERED.items()},
    **dict.fromkeys(("add", "maximum", "fmax", "bitwise_or"), "{0} || {1}"),
    **dict.fromkeys(("multiply", "minimum", "fmin", "bitwise_and"), "{0} && {1}"),
    "bitwise_xor": "{0} != {1}",
    "invert": "!{0}",
    "absolute": "{0}",
}
_NUMERIC = _ORDERED | {"positive": "{0}", "conjugate": "{0}"}
_INTEGER = {
    **_NUMERIC,
    **_EXACT,
    **dict.fromkeys(("maximum", "fmax"), "{0} > {1} ? {0} : {1}"),
    **dict.fromkeys(("minimum", "fmin"), "{0} < {1} ? {0} : {1}"),
    "add": "{T}({U}({0}) + {U}({1}))",
    "subtract": "{T}({U}({0}) - {U}({1}))",
    "multiply": "{T}({U}({0}) * {U}({1}))",
    "square": "{T}({U}({0}) * {U}({0}))",
    "negative": "{T}({U}(0) - {U}({0}))",
    "absolute": "{0} < {T}(0) ? {T}({U}(0) - {U}({0})) : {0}",
    "sign": "{T}(i32({0} > {T}(0)) - i32({0} < {T}(0)))",
    "bitwise_and": "{T}({0} & {1})",
    "bitwise_or": "{T}({0} | {1})",
    "bitwise_xor": "{T}({0} ^ {1})",
    "invert": "{T}(~{0})",
}
_FLOATING = _NUMERIC | {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "square": "{0} * {0}",
    "reciprocal": "{T}(1) / {0}",
    "negative": "-{0}",
    "maximum": "{0} > {1} || isnan({0}) ? {0} : {1}",
    "minimum": "{0} < {1} || isnan({0}) ? {0} : {1}",
    "fmax": "{0} > {1} || isnan({1}) ? {0} : {1}",
    "fmin": "{0} < {1} || isnan({1}) ? {0} : {1}",
    "sign": "isnan({0}) ? {0} : {T}(i32({0} > {T}(0)) - i32({0} < {T}(0)))",
    "isnan": "isnan({0})",
    "isinf": "isinf({0})",
    "isfinite": "!(isnan({0}) || isinf({0}))",
}
_BY_KIND = {"b": _BOOLEAN, "i": _INTEGER, "u": _INTEGER, "f": _FLOATING}

# Functions of floating-point numbers, by their names in C.
LIBRARY = {
    **{name: name for name in ("sqrt", "cbrt", "floor", "ceil", "trunc", "rint", "fabs")},
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: name for name in ("hypot", "copysign", "fmod", "nextafter")},
    **{name + h: name + h for name in ("sin", "cos", "tan") for h in ("", "h")},
    **{f"arc{name}{h}": f"a{name}{h}" for name in ("sin", "cos", "tan") for h in ("", "h")},
    "absolute": "fabs",
    "arctan2": "atan2",
    "power": "pow",
}
# GLSL's other functions are for 32 bits only, and promise few digits even there.
_IN_GLSL = {name: name + "({0})" for name in ("sqrt", "floor", "ceil")}
_IN_GLSL |= {"fabs": "abs({0})"}
# Lavapipe's trunc and roundEven are wrong in 64 bits.
_IN_GLSL["trunc"] = "{0} < 0 ? ceil({0}) : floor({0})"
# A tie goes up when its floor is odd.
_IN_GLSL["rint"] = (
    "{0} - floor({0}) > 0.5 || ({0} - floor({0}) == 0.5 && floor({0} / 2) * 2 != floor({0}))"
    " ? ceil({0}) : floor({0})"
)
_IN_GLSL |= {name: f"{{T}}(wide_{name}(f64({{0}})))" for name in ("exp", "log")}


def exists(name: str, dtype: np.dtype[Any]) -> bool:
    return name in _BY_KIND.get(dtype.kind, ()) or (dtype.kind == "f" and name in LIBRARY)


def expression(name: str, dtype: np.dtype[Any], operands: Sequence[str], target: str) -> str:
    """`dtype` is that of the operands."""
    if name in _BY_KIND[dtype.kind]:
        text = _BY_KIND[dtype.kind][name]
    elif target != "vulkan":
        return f"{LIBRARY[name]}{'f' * (dtype.itemsize == 4)}({', '.join(operands)})"
    elif LIBRARY[name] in _IN_GLSL:
        text = _IN_GLSL[LIBRARY[name]]
    else:
        raise UnsuitedError(f"Vulkan has no accurate {name}")
    return text.format(*operands, T=TYPES[dtype], U="u64" if dtype.itemsize == 8 else "u32")
