"""Convolution and attention match float64 where a device has them, and are refused elsewhere."""

import numpy as np
import pytest

from tests.conformance.manifests import ATTENTION, CONVOLUTION
from tests.support.errors import fails
from tests.support.modules import pack


def convolve(input, filter, bias):
    padded = np.pad(input, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::2, ::2]
    return np.maximum(np.einsum("nhwcrs,krsc->nhwk", windows, filter) + bias, 0)


def attend(query, key, value):
    weights = np.tril(np.exp(query @ key.swapaxes(-1, -2) / 8))
    return weights / weights.sum(axis=-1, keepdims=True) @ value


CALLS = {"convolution": (CONVOLUTION, convolve), "attention": (ATTENTION, attend)}


@pytest.mark.parametrize("kind", CALLS)
def test_a_library_call_is_right_or_refused_by_name(client, device, call, tmp_path, kind):
    manifest, reference = CALLS[kind]
    file = pack(tmp_path, manifest)
    if not device.startswith("cuda"):
        with fails("FAILED_PRECONDITION", f" {kind}"):
            client.load(file, device=device)
        return

    model = client.load(file, device=device)
    random = np.random.default_rng(3)
    for n in (5, 64):
        inputs = {
            each.name: random.normal(
                size=[n if axis == "n" else int(axis) for axis in each.shape]
            ).astype(each.dtype)
            for each in model.signature.inputs
        }
        expected = reference(**{name: array.astype(float) for name, array in inputs.items()})
        out = call(model, inputs, {"out": expected.astype(np.float16)})["out"]
        np.testing.assert_allclose(out, expected, rtol=0, atol=5e-3 * np.abs(expected).max())
