"""f32 division rounds to nearest on every target."""

import jax.numpy as jnp
import numpy as np
import pytest
from shunter.compile import from_jax
from shunter.compile.portable import spirv_division


def by_reciprocal(a, b):
    one = spirv_division._constant(b.type, 1.0)
    return spirv_division._as_written("FMul", a, spirv_division._as_written("FDiv", one, b))


def operands(count):
    rng = np.random.default_rng(0)
    wide = rng.standard_normal((2, count)) * 2.0 ** rng.integers(-20, 20, (2, count))
    divisors = rng.integers(1, 1000, count)
    whole = [divisors * rng.integers(-1000, 1000, count), divisors]
    edges = [0.0, -0.0, 2.0, -(2.0**-100), 2.0**100, np.inf, np.nan]
    pairs = np.reshape(np.meshgrid(edges, edges), (2, -1))
    return np.concatenate([wide, whole, pairs], 1).astype(np.float32)


# IREE gives an odd count scalars, and a multiple of four vectors.
@pytest.mark.parametrize("length", [4001, 4096])
@pytest.mark.parametrize("like_a_gpu", [False, True])
def test_a_quotient_is_the_nearest_float(everywhere, path, monkeypatch, like_a_gpu, length):
    if like_a_gpu:
        # Lavapipe's own division is exact.
        monkeypatch.setattr(spirv_division, "_estimate", by_reciprocal)
    a, b = operands(2048)[:, -length:]
    with np.errstate(all="ignore"):
        assert (a * (1 / b) != a / b).mean() > 0.1
        expected = a / b, np.signbit(a / b) & ~np.isnan(a / b)

    def divide(a, b):
        return a / b, jnp.signbit(a / b) & ~jnp.isnan(a / b)

    everywhere(from_jax(divide, (a, b), path)).check([a, b], *expected, tolerance=0)
