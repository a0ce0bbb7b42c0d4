"""An f32 product of one row gets a kernel of its own, which takes in what surrounds it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.compile.emulator import Emulator
from tests.support.gpu import check_on_gpu, needs_gpu
from tests.support.networks import Apply, Case


def _layers(norm, bare_norm, first, sibling, second, odd, x):
    normal = norm(x)
    hidden = functional.gelu(first(normal)) * functional.gelu(sibling(normal))
    y = second(bare_norm(hidden)) + x
    return normal, y, odd(y).relu(), functional.gelu(odd(x), approximate="tanh")


def _build():
    norms = nn.LayerNorm(20), nn.LayerNorm(328, bias=False)
    products = nn.Linear(20, 328), nn.Linear(20, 328, False), nn.Linear(328, 20), nn.Linear(20, 321)
    return Apply(_layers, *norms, *products)


def case(*shape, dtype=torch.float32):
    return Case(_build, lambda: (torch.randn(*shape, 20) + 1,), {}, [()], dtype)


@pytest.mark.parametrize(
    ("given", "kernels", "library_calls"),
    [(case(1, 1), 4, 0), (case(2), 0, 4), (case(1, dtype=torch.float16), 0, 4)],
    ids=["one row", "two rows", "f16"],
)
def test_only_one_row_of_f32_gets_the_kernel(given, kernels, library_calls, tmp_path):
    model = given.model()
    with Emulator() as module:
        given.compile(model, tmp_path / "model.shunt", architectures=["sm_90", "sm_80"])
    given.check(model, module)
    assert [command["label"] for command in module.programs[0]["commands"]].count(
        "matvec"
    ) == kernels
    assert len(module.commands("gemm")) == library_calls


@needs_gpu
def test_the_kernel_matches_pytorch_on_a_gpu(shared_daemon, tmp_path):
    check_on_gpu(case(1), shared_daemon, tmp_path)
