"""Gives Cubed the `einsum` that it lacks, without which xarray has no `dot` or `weighted`."""

import contextlib
import functools
import operator
import string
from collections.abc import Sequence
from typing import Any

import cubed
import cubed.array_api as xp
import numpy as np


def einsum(subscripts: str, *operands: Any, **options: Any) -> Any:
    """As a sum of a broadcast product, in the explicit form that xarray writes."""
    given, arrow, kept = subscripts.replace(" ", "").partition("->")
    # The axes of an ellipsis are labelled with digits, counting from the last.
    extra = [
        x.ndim - len(term) + 3 if "..." in term else 0
        for term, x in zip(given.split(","), operands, strict=True)
    ]
    terms = [
        term.replace("...", string.digits[:n][::-1])
        for term, n in zip(given.split(","), extra, strict=True)
    ]
    kept = kept.replace("...", string.digits[: max(extra)][::-1])
    if options or not arrow or any(len(set(each)) != len(each) for each in [*terms, kept]):
        raise NotImplementedError(f"einsum of {subscripts!r} with {options} is not supported")
    labels = list(dict.fromkeys(kept + "".join(terms)))
    factors = []
    for term, factor in zip(terms, _alike(operands), strict=True):
        if len(term) != factor.ndim or set(kept) - set("".join(terms)):
            raise ValueError(f"{subscripts!r} must name every axis of its operands, and no other")
        order = [term.index(label) for label in labels if label in term]
        if order != sorted(order):
            factor = xp.permute_dims(factor, tuple(order))
        absent = tuple(axis for axis, label in enumerate(labels) if label not in term)
        factors.append(xp.expand_dims(factor, axis=absent) if absent else factor)
    result = functools.reduce(operator.mul, factors)
    if summed := tuple(range(len(kept), len(labels))):
        result = xp.sum(result, axis=summed)
    return _typed(result, operands)


def install() -> None:
    for module in (cubed, xp):
        vars(module).setdefault("einsum", einsum)
    # xarray goes through opt_einsum if that is installed, which needs these of a library too.
    with contextlib.suppress(ImportError):
        from opt_einsum.backends import dispatch

        dispatch._cached_funcs["tensordot", "cubed"] = _tensordot
        dispatch._cached_funcs["transpose", "cubed"] = lambda x, axes: xp.permute_dims(
            x, tuple(axes)
        )


def _tensordot(a: Any, b: Any, axes: Any) -> Any:
    return _typed(xp.tensordot(*_alike([a, b]), axes=axes), [a, b])


def _typed(result: Any, operands: Sequence[Any]) -> Any:
    return xp.astype(result, np.result_type(*(each.dtype for each in operands)), copy=False)


def _alike(operands: Sequence[Any]) -> list[Any]:
    """As Cubed arrays of one type. Cubed's arithmetic takes no bool, so that is counted instead."""
    spec = next(each.spec for each in operands if isinstance(each, cubed.Array))
    dtype = np.result_type(*(each.dtype for each in operands))
    arrays = (x if isinstance(x, cubed.Array) else cubed.from_array(x, spec=spec) for x in operands)
    return [xp.astype(x, np.int64 if dtype.kind == "b" else dtype, copy=False) for x in arrays]
