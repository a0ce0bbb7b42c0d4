"""Loaded modules, and calling them with arrays."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from shunter import _arrays, _attachments, _gpu_arrays, _native, _waiting
from shunter._attachments import Attach
from shunter._error import Error, StatusCode
from shunter._gpu_calls import GpuCall, GpuCalls

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Dimension:
    """A size that each call chooses, from `min` to `max` inclusive."""

    name: str
    min: int
    max: int


@dataclass(frozen=True)
class Parameter:
    """An input or output. Each axis of `shape` is an expression, such as "batch" or "768".

    An output may be a `state`, which calls read too, and which a sequence keeps. Or it may have a
    `length`: the name of another output, which says how many of its rows hold results.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[str, ...]
    alignment: int
    state: bool = False
    length: str | None = None


@dataclass(frozen=True)
class Signature:
    name: str
    dimensions: tuple[Dimension, ...]
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]


@dataclass(frozen=True)
class ModuleInfo:
    """A module as the daemon last described it. `id` is its checksum.

    `devices` hold it now. Those in `quarantined` refuse it, since it has killed their workers.
    """

    id: str
    label: str
    names: tuple[str, ...]
    size_bytes: int
    targets: tuple[str, ...]
    entry_points: tuple[Signature, ...]
    devices: tuple[str, ...]
    quarantined: tuple[str, ...] = ()


def _parameters(fields: Sequence[_native.Parameter]) -> tuple[Parameter, ...]:
    dtypes = _arrays.DTYPES | {_arrays.STRING: np.dtype(object)}
    return tuple(
        Parameter(name, dtypes.get(number, np.dtype("V0")), shape, alignment, state, length or None)
        for name, number, shape, alignment, state, length in fields
    )


def module_info(fields: _native.Module) -> ModuleInfo:
    signatures = tuple(
        Signature(
            name, tuple(Dimension(*d) for d in dimensions), _parameters(ins), _parameters(outs)
        )
        for name, dimensions, ins, outs in fields[5]
    )
    return ModuleInfo(*fields[:5], signatures, fields[6], fields[7])


def _gpu_of(inputs: Mapping[str, Any]) -> int | None:
    gpus = {_gpu_arrays.gpu_of(value) for value in inputs.values()}
    if len(gpus) > 1:
        raise ValueError("the inputs must all be on the host, or all on one GPU")
    return gpus.pop() if gpus else None


def _unwrap(outputs: dict[str, Any]) -> Any:
    return next(iter(outputs.values())) if len(outputs) == 1 else outputs


class Model:
    """A module in the daemon, from `Daemon.load` or `Daemon.model`, and a way of calling it."""

    def __init__(
        self,
        client: _native.Client,
        gpu_calls: GpuCalls,
        reference: str,
        info: ModuleInfo,
        device: str,
    ):
        self.info = info
        self._client = client
        self._reference = reference
        self._signatures = {signature.name: signature for signature in info.entry_points}
        self._entry = info.entry_points[0].name if len(info.entry_points) == 1 else "forward"
        self._device = device
        self._timeout: float | None = None
        self._priority = 0
        self._attach: Attach = {}
        self._sequence: _native.CallSequence | None = None
        self._gpu_calls = gpu_calls

    @property
    def signature(self) -> Signature:
        """That of the entry point in use: the only one, "forward", or the one given to `using`."""
        signature = self._signatures.get(self._entry)
        if signature is None:
            raise Error(
                StatusCode.NOT_FOUND,
                f"{self.info.label} has no entry point {self._entry!r}; "
                f"choose one of {list(self._signatures)} with using(entry=...)",
            )
        return signature

    def using(
        self,
        *,
        entry: str | None = None,
        device: str | None = None,
        timeout: float | None = None,
        attach: Attach | None = None,
        priority: int | None = None,
    ) -> Self:
        """The same module with another entry point, device, or limit in seconds on each call.

        `attach` has the files and callbacks that the program names. A function, an open file or an
        fd is given a handle for each call, or on a queue for each run of unfinished calls.
        `priority` is as a queue's.
        """
        model = copy.copy(self)
        if entry is not None:
            model._entry = entry
        if device is not None:
            model._device = device
        if timeout is not None:
            model._timeout = timeout
        if attach is not None:
            model._attach = dict(attach)
        if priority is not None:
            model._priority = priority
        return model

    def sequence(self) -> ModelSequence:
        """The same model, whose calls keep their state, starting from zeros."""
        return ModelSequence(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes inputs by position or name. Returns the one output, or a dict of several.

        Unless an input has that name, `attach` adds to the files and callbacks given to `using`.
        """
        if "attach" in kwargs:
            self = self._take_attach(kwargs)
        return _unwrap(self.invoke(self._gather(args, kwargs)))

    async def call_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns once the call has ended. Cancelling the task leaves the call running."""
        if "attach" in kwargs:
            self = self._take_attach(kwargs)
        inputs = self._gather(args, kwargs)
        gpu = _gpu_of(inputs)
        if gpu is None or not any(map(_gpu_arrays.library_of, inputs.values())):
            return _unwrap(await asyncio.to_thread(self.invoke, inputs))
        # Not on another thread, which would have another current stream.
        started = self._gpu_calls.start(self._gpu_call(gpu, inputs))
        await _waiting.until(_native.notify_submission(started.submission))
        _native.wait_submission(started.submission, None)
        return _unwrap(started.cut())

    def invoke(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the outputs by name, in the signature's order, cut to their lengths. Not states.

        Arrays on the host give NumPy arrays. Those on a GPU give their own kind, and for PyTorch
        and CuPy the call is put on the current stream and returns at once. If it then fails, a
        later such call or `Daemon.synchronize` raises its error. A call that has attachments or
        lengths always waits for its end.
        """
        if (gpu := _gpu_of(inputs)) is not None:
            return self._gpu_calls.invoke(self._gpu_call(gpu, inputs))
        tensors = [(name, *_arrays.encode(value)) for name, value in inputs.items()]
        attached = self._attach_for(tensors) if self._attach else ()
        outputs = _native.invoke(self._client, self._target, tensors, attached, self._timeout)
        return {name: _arrays.decode(number, shape, data) for name, number, shape, data in outputs}

    def unload(self) -> None:
        """Drops the name that it was loaded or found by, or else this client's hold on it."""
        _native.unload_module(self._client, self._reference)

    @property
    def _target(self) -> _native.Target:
        return self._reference, self._entry, self._device, self._sequence, self._priority

    def _gpu_call(self, gpu: int, inputs: Mapping[str, Any]) -> GpuCall:
        return GpuCall(self._target, gpu, inputs, self._attach, self._timeout)

    def _take_attach(self, kwargs: dict[str, Any]) -> Self:
        if any(parameter.name == "attach" for parameter in self.signature.inputs):
            return self
        return self.using(attach={**self._attach, **(kwargs.pop("attach") or {})})

    def _attach_for(self, tensors: _native.HostInputs) -> list[_native.Attachment]:
        device = self._device or _attachments.device_of(self._attach)
        if not device:
            device = _native.resolve_on_host(self._client, self._target, tensors, self._timeout)[0]
        return _attachments.handles(self._client, device, self._attach)

    def _gather(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        inputs = self._name(args, self.signature.inputs, "inputs") if args else {}
        if repeated := inputs.keys() & kwargs.keys():
            raise TypeError(f"{sorted(repeated)} given both by position and by name")
        return inputs | kwargs

    def _name(
        self, values: Sequence[_Value], parameters: Sequence[Parameter], kind: str
    ) -> dict[str, _Value]:
        if len(values) > len(parameters):
            raise TypeError(
                f"{self.info.label}/{self._entry} has the {kind} "
                f"{[parameter.name for parameter in parameters]}, but {len(values)} were given"
            )
        return {parameter.name: value for parameter, value in zip(parameters, values, strict=False)}

    def __repr__(self) -> str:
        return f"<shunter.Model {self.info.label}/{self._entry}>"


class ModelSequence(Model):
    """A model whose calls keep their state, from `Model.sequence`. What `using` gives shares it.

    The calls run one at a time, on the device of the first. The state is freed by `close`, at the
    end of a `with` block, or when nothing refers to it. Once the module is replaced, calls fail.
    """

    _sequence: _native.CallSequence

    def __init__(self, model: Model) -> None:
        vars(self).update(vars(model))
        self._sequence = _native.create_sequence()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the state once the calls made so far are over. Later ones fail."""
        _native.end_sequence(self._sequence)
