"""What a chunk function is given in place of an array while it is traced."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from . import values
from .errors import Untraceable, reason_for
from .functions import FUNCTIONS, apply_ufunc, index
from .graph import Graph, Shape
from .values import Value

_METHODS = {"all", "any", "argmax", "argmin", "astype", "clip", "copy", "max", "mean", "min"}
_METHODS |= {"prod", "ravel", "squeeze", "std", "sum", "swapaxes", "take", "var"}


class Block(NDArrayOperatorsMixin):
    """NumPy hands it every call that it is an argument of, so Cubed's backend stays NumPy."""

    def __init__(self, value: Value) -> None:
        self._value = value
        self.shape: Shape = value.shape
        self.dtype = value.dtype
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        """So that `isinstance` and `numpy.isscalar` choose the branch that they would for NumPy."""
        return np.ndarray if self.ndim or self._value.node.op == "input" else self.dtype.type

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Block:
        if method != "__call__" or kwargs:
            how = f"with {', '.join(kwargs)}" if method == "__call__" else method
            self._refuse(f"there is no kernel for numpy.{ufunc.__name__} {how}")
        with self._noting_failure():
            return Block(apply_ufunc(ufunc, *_unwrap(args)))

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        if function not in FUNCTIONS:
            self._refuse(f"there is no kernel for {function.__module__}.{function.__name__}")
        named = {name: _unwrap(each) for name, each in kwargs.items()}
        with self._noting_failure():
            result = FUNCTIONS[function](*_unwrap(args), **named)
        return Block(result) if isinstance(result, Value) else result

    def __getitem__(self, key: Any) -> Block:
        with self._noting_failure():
            return Block(index(self._value, key))

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *args, **kwargs: getattr(np, name)(self, *args, **kwargs)
        if name == "T":
            return np.transpose(self)
        if name in ("reshape", "transpose"):
            return lambda *axes: getattr(np, name)(
                self, axes[0] if len(axes) == 1 else axes or None
            )
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        self._refuse(f"there is no kernel for ndarray.{name}")

    def __setitem__(self, key: object, value: object) -> NoReturn:
        self._refuse("it assigns to part of a block")

    def _needs_values(self, *args: object, **kwargs: object) -> NoReturn:
        self._refuse("it needs a block's values in Python")

    def _refuse(self, why: str) -> NoReturn:
        self._value.graph.failure = self._value.graph.failure or why
        raise Untraceable(why)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (Untraceable, Exception) as error:
            self._value.graph.failure = self._value.graph.failure or reason_for(error)
            raise

    __array__ = __bool__ = __int__ = __index__ = __float__ = __complex__ = _needs_values
    __iter__ = __str__ = __format__ = __reduce_ex__ = __dlpack__ = __round__ = _needs_values


def _unwrap(argument: Any) -> Any:
    if isinstance(argument, Block):
        return argument._value
    return type(argument)(map(_unwrap, argument)) if type(argument) in (list, tuple) else argument


def value_of(graph: Graph, result: Any) -> Value:
    if isinstance(result, Block):
        if result._value.graph is not graph:
            raise Untraceable("it keeps a block from one task to the next")
        return result._value
    if type(result) is not np.ndarray and not isinstance(result, np.generic | int | float):
        raise Untraceable(f"it gives a {type(result).__name__}")
    return values.from_host(graph, np.asarray(result))
