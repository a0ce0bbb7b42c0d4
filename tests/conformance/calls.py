"""The two ways to run an entry point, behind one signature."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import shunter
from numpy.typing import NDArray

Arrays: TypeAlias = Mapping[str, NDArray[Any]]
# Takes a model, its inputs, and arrays with the types and shapes of its outputs.
Call: TypeAlias = Callable[[shunter.Model, Arrays, Arrays], Arrays]

# Seconds after which a wait that should end counts as a hang.
PATIENCE = 300

_GUARD_BYTES = 256
_GUARD = 0xA5


def invoke(
    client: shunter.Daemon, device: str, model: shunter.Model, inputs: Arrays, like: Arrays
) -> Arrays:
    return model.using(device=device, timeout=PATIENCE).invoke(inputs)


def submit(
    client: shunter.Daemon, device: str, model: shunter.Model, inputs: Arrays, like: Arrays
) -> Arrays:
    """Also checks that the inputs, and the bytes on both sides of each output, are untouched."""
    queue = client.queue(device)
    given = {name: client.upload(device, array) for name, array in inputs.items()}
    outputs = {}
    for name, array in like.items():
        buffer = client.buffer(device, array.nbytes + 2 * _GUARD_BYTES)
        queue.fill(buffer, _GUARD)
        outputs[name] = buffer.view(array.dtype, array.shape, _GUARD_BYTES)
    queue.call(model, given, outputs).wait(PATIENCE)
    for name, tensor in given.items():
        assert tensor.numpy().tobytes() == inputs[name].tobytes()
    for tensor in outputs.values():
        data = tensor.buffer.read()
        assert {*data[:_GUARD_BYTES], *data[-_GUARD_BYTES:]} == {_GUARD}
    return {name: tensor.numpy() for name, tensor in outputs.items()}


def expect(call: Call, model: shunter.Model, inputs: Arrays, expected: Arrays) -> None:
    """Checks the outputs' names, order, types, shapes and bits."""
    outputs = call(model, inputs, expected)
    assert list(outputs) == list(expected)
    for name, array in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (array.dtype, array.shape)
        np.testing.assert_array_equal(_bits(outputs[name]), _bits(array))


def _bits(array: NDArray[Any]) -> NDArray[Any]:
    return np.frombuffer(array.tobytes(), f"u{array.itemsize}")


def ramp(count: int) -> NDArray[np.float32]:
    """Small whole numbers, on which the suite's arithmetic is exact."""
    return (np.arange(count) % 1009).astype(np.float32)


def slow_work(
    client: shunter.Daemon, general: shunter.Model, device: str
) -> tuple[shunter.Model, shunter.Tensor, shunter.Tensor, int]:
    """A call that takes tens of milliseconds: its model, input, output and right answer."""
    steps = 20_000_000 if device.startswith("cpu") else 2_000_000
    return (
        general.using(entry="churn"),
        client.upload(device, np.uint64(steps)),
        client.zeros(device, (), np.uint64),
        pow(6364136223846793005, steps, 2**64),
    )
