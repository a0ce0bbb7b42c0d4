"""The module format's integer expressions: written from SymPy, and evaluated."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sympy

from .errors import CompileError

_INFIX = {
    "Add": "+",
    "Mul": "*",
    "FloorDiv": "/",
    "CleanDiv": "/",
    "Mod": "%",
    "PythonMod": "%",
    "Equality": "==",
    "Unequality": "!=",
    "StrictLessThan": "<",
    "LessThan": "<=",
    "StrictGreaterThan": ">",
    "GreaterThan": ">=",
    "And": "&&",
    "Or": "||",
}
_BINARY_FUNCTIONS = {"Min": "min", "Max": "max", "CeilDiv": "cdiv"}
_ROUNDINGS = {
    "floor": "({} / {})",
    "FloorToInt": "({} / {})",
    "ceiling": "cdiv({}, {})",
    "CeilToInt": "cdiv({}, {})",
}

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
}
_FUNCTIONS: dict[tuple[str, int], Callable[..., Any]] = {
    ("min", 2): np.minimum,
    ("max", 2): np.maximum,
    ("cdiv", 2): lambda a, b: -(-a // b),
    ("select", 3): np.where,
}


def write(value: Any, names: Mapping[Any, str]) -> str:
    """`value`, an integer or a SymPy expression over the symbols in `names`, as text."""
    if isinstance(value, int | sympy.Integer | sympy.logic.boolalg.BooleanAtom):
        number = int(bool(value) if isinstance(value, sympy.logic.boolalg.BooleanAtom) else value)
        return str(number) if number >= 0 else f"({number})"
    if value in names:
        return names[value]
    kind = type(value).__name__
    if kind in _ROUNDINGS:
        return _ROUNDINGS[kind].format(*(write(part, names) for part in _ratio(value.args[0])))
    if kind == "Mul" and not value.args[0].is_integer and value.args[0].is_Rational:
        # SymPy's form of an exact division.
        return "({} / {})".format(*(write(part, names) for part in _ratio(value)))
    if kind in ("Pow", "PowByNatural") and value.args[1].is_Integer and value.args[1] > 0:
        return "(" + " * ".join([write(value.args[0], names)] * int(value.args[1])) + ")"
    parts = [write(part, names) for part in getattr(value, "args", ())]
    if kind in _INFIX:
        return "(" + f" {_INFIX[kind]} ".join(parts) + ")"
    if kind in _BINARY_FUNCTIONS:
        return functools.reduce(lambda a, b: f"{_BINARY_FUNCTIONS[kind]}({a}, {b})", parts)
    forms = {
        "ModularIndexing": "(({} / {}) % {})",
        "Where": "select({}, {}, {})",
        "Not": "({} == 0)",
        "Abs": "max({0}, -{0})",
        "Identity": "{}",
    }
    if kind in forms:
        return forms[kind].format(*parts)
    raise CompileError(f"the size {value} is not integer arithmetic over the dimensions")


def _ratio(value: Any) -> tuple[Any, Any]:
    if type(value).__name__ == "IntTrueDiv":
        return value.args[0], value.args[1]
    numerator, denominator = sympy.together(value).as_numer_denom()
    return numerator, denominator


def evaluate(text: str, values: Mapping[str, Any]) -> Any:
    """The expression's value. `values` holds integers, or NumPy arrays for many points at once."""

    def visit(node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                if name not in values:
                    raise CompileError(f"{text!r} uses {name!r}, which is not a dimension")
                return values[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -visit(operand)
            case (
                ast.BinOp(left=left, op=op, right=right)
                | ast.Compare(left=left, ops=[op], comparators=[right])
            ) if type(op) in _OPERATORS:
                return 1 * _OPERATORS[type(op)](visit(left), visit(right))
            case ast.BoolOp(op=connective, values=terms):
                return 1 * functools.reduce(_OPERATORS[type(connective)], map(visit, terms))
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if (
                name,
                len(arguments),
            ) in _FUNCTIONS:
                return _FUNCTIONS[name, len(arguments)](*map(visit, arguments))
        raise CompileError(f"{text!r} is not an expression of the module format")

    try:
        return visit(ast.parse(text.replace("&&", " and ").replace("||", " or "), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, ZeroDivisionError) as error:
        raise CompileError(f"cannot evaluate {text!r}: {error}") from error
