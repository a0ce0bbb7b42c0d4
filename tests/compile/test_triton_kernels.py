"""Modules made from users' Triton kernels."""

import dataclasses

import pytest
import torch
import triton
from shunter.compile import CompileError, Input, from_triton

from tests.compile.emulator import Emulator
from tests.support.triton_kernels import PRODUCT, SCALED_SUM


def emulate(kernel, folder, architectures=("sm_90",)):
    with Emulator() as module:
        from_triton(kernel, folder / "kernel.shunt", architectures=architectures, progress=False)
    return module


def test_kernel_computes_at_sizes_with_and_without_the_divisibility_hint(tmp_path):
    module = emulate(SCALED_SUM, tmp_path)
    assert module.program(n=512) is not module.program(n=513)
    for n in (1, 512, 513):
        x, y = torch.randn(2, n, generator=torch.manual_seed(n))
        out, total = module(x, y)
        torch.testing.assert_close(out, 2.5 * x + y)
        torch.testing.assert_close(total, out.sum(), atol=1e-3, rtol=0)


def test_each_architecture_gets_a_cubin_and_ptx_with_no_local_paths(tmp_path):
    module = emulate(SCALED_SUM, tmp_path, ["sm_90", "sm_80"])
    for kernel in module.contents.kernels.values():
        forms = [(code["format"], code["architecture"]) for code in kernel["code"]]
        assert forms == [(f, a) for a in ("sm_90a", "sm_80") for f in ("cubin", "ptx")]
    assert b"triton_kernels.py" not in (tmp_path / "kernel.shunt").read_bytes()


def test_tensor_descriptors_get_scratch(tmp_path):
    module = emulate(PRODUCT, tmp_path)
    ((scratch,), (dispatch,)) = module.programs[-1]["scratch"], module.commands("dispatch")
    assert dispatch["arguments"][-2] == {"write": {"buffer": scratch["name"]}}


def test_size_that_can_pass_32_bits_is_wide(tmp_path):
    module = emulate(dataclasses.replace(SCALED_SUM, dimensions={"n": (1, 2**31)}), tmp_path)
    assert {"i64": "n"} in module.commands("dispatch")[0]["arguments"]


def arguments(**changes):
    return {"arguments": SCALED_SUM.arguments | changes}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"function": print}, "not a @triton.jit function"),
        ({"function": triton.heuristics({})(SCALED_SUM.function)}, "pass its .fn"),
        ({"arguments": {}}, "missing a required argument: 'x'"),
        (arguments(z=1), "unexpected keyword argument 'z'"),
        (arguments(x=Input("float", ["n"])), "'x' has type 'float'"),
        (arguments(x=Input("f32", "n")), "expected a list of axes"),
        (arguments(x=[1]), "argument 'x' is a list"),
        (arguments(n="m"), "'m', which is not a dimension"),
        (arguments(n="n.real"), "not an expression"),
        (arguments(out=Input("f32", ["n"]), total=Input("f32", [])), "no Output"),
        (arguments(block=100), "Triton cannot compile scaled_sum for sm_90"),
        ({"grid": []}, "the grid has 0 axes"),
        ({"grid": ["n +"]}, "cannot evaluate"),
        ({"options": {"warps": 4}}, "no option 'warps'"),
        ({"dimensions": {"n": (1, 8), "unused": (1, 2)}}, "cannot pack .*unused"),
    ],
)
def test_mistake_is_named_and_nothing_is_written(changes, message, tmp_path):
    with pytest.raises(CompileError, match=message):
        emulate(dataclasses.replace(SCALED_SUM, **changes), tmp_path)
    assert not list(tmp_path.iterdir())
