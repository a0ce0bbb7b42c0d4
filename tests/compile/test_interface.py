"""The names, refusals and command line of the compiler."""

import shutil
import subprocess
import sys

import pytest
import torch
from shunter.compile import CompileError, from_torch
from shunter.compile.__main__ import main
from torch import nn
from torch.nn import functional

from tests.compile.emulator import Emulator
from tests.support import triton_kernels
from tests.support.networks import Apply

BATCH = {"batch": (1, 8)}


class Named(nn.Module):
    def forward(self, left, right, scale=1):
        return {"sum": left + scale * right, "nothing": None, "pair": (left * 2, right * 3)}


def signature(model, inputs, folder, **options):
    with Emulator() as module:
        options = {"architectures": ["sm_90"], "progress": False} | options
        from_torch(model, inputs, folder / "model.shunt", **options)
    entry_point = module.contents.entry_point
    return {p["name"]: p["shape"] for p in entry_point["inputs"] + entry_point["outputs"]}


def test_tensors_are_named_after_arguments_and_keys(tmp_path):
    inputs = {"left": torch.ones(1, 3), "right": torch.ones(3), "scale": 2}
    assert signature(Named(), inputs, tmp_path, dimensions=BATCH, axes={"left": ["batch"]}) == {
        "left": ["batch", "3"],
        "right": ["3"],
        "sum": ["batch", "3"],
        "pair_0": ["batch", "3"],
        "pair_1": ["3"],
    }


def test_tensors_can_be_renamed(tmp_path):
    names = {"input_names": ["x"], "output_names": ["y"]}
    assert signature(nn.ReLU(), torch.ones(2), tmp_path, **names) == {"x": ["2"], "y": ["2"]}


@torch.library.custom_op("example::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Apply(opaque), "unsupported operation example.opaque"),
        (Apply(torch.nonzero), "unsupported operation aten.nonzero"),
        (Apply(lambda x: x * x.sum().item()), "unsupported operation aten.item"),
        (Apply(lambda x: x.topk(2)[0]), "unsupported operation aten.topk"),
        (Apply(torch.linalg.inv), "unsupported operation aten.linalg_inv_ex"),
        (Apply(lambda x: x.long() @ x.long()), "aten.bmm.*not torch.int64"),
        (Apply(torch.rand_like), "aten.rand_like.*random"),
        (Apply(lambda x: functional.dropout(x, 0.5)), r"dropout.*\.eval\(\)"),
        (Apply(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))), "higher_order.cond"),
        (Apply(lambda x: x.add_(1)), "changes 'inputs_0' in place"),
        (Apply(lambda x: x.to(torch.complex64)), "unsupported type torch.complex64"),
        (Apply(lambda x: x if x.sum() > 0 else -x), "torch.export failed"),
        (Apply(lambda x: (x, 3)), "'output_1' is not a tensor"),
        (nn.ConvTranspose1d(4, 4, 2), "aten.convolution.*transposed"),
        (nn.BatchNorm1d(4), r"in place.*\.eval\(\)"),
        (torch.relu, "expected a torch.nn.Module"),
    ],
)
def test_unsupported_model_is_refused_by_name(model, message, tmp_path):
    with pytest.raises(CompileError, match=message):
        signature(model, torch.ones(2, 4, 4), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dimensions": {"batch": (8, 1)}}, r"'batch' is \(8, 1\); expected \(min, max\)"),
        ({"dimensions": {"batch": 8}}, "'batch' is 8"),
        ({"dimensions": {"a b": (1, 8)}}, "must be an ASCII identifier"),
        ({"dimensions": {"batch": (4, 8)}}, "axis 0 of the example 'inputs_0' is 2"),
        ({"dimensions": {"batch": (0, 8)}}, "batch may only be 0 if"),
        ({"dimensions": BATCH, "axes": {"x": ["batch"]}}, r"inputs are \['inputs_0'\]"),
        ({"dimensions": BATCH, "axes": {"inputs_0": ["rows"]}}, "'rows', which is not in"),
        ({"dimensions": BATCH, "axes": {}}, "what varies is: nothing"),
        ({"dimensions": BATCH, "specialize": [{"batch": 9}]}, "batch=9: outside 1 to 8"),
        ({"specialize": [{"batch": 1}]}, "cannot specialize 'batch'"),
        ({"input_names": ["a", "b"]}, "input names are"),
        ({"output_names": ['a"\n']}, "must be an ASCII identifier"),
        ({"output_names": ["inputs_0"]}, "two tensors are named 'inputs_0'"),
        ({"dimensions": ["batch"]}, "expected a dictionary"),
        ({"dimensions": BATCH, "axes": ["batch"]}, "expected a dictionary"),
        ({"dimensions": BATCH, "specialize": {"batch": 1}}, "expected a dictionary"),
        ({"dimensions": {"batch": (0, 1)}}, "must reach 2"),
        ({"architectures": ["sm_50"]}, "unknown architecture 'sm_50'"),
    ],
)
def test_bad_option_is_named(options, message, tmp_path):
    with pytest.raises(CompileError, match=message):
        signature(Apply(torch.sum), torch.ones(2, 4), tmp_path, **options)


def padded_mean(x):
    return (functional.pad(x, (0, 1)) if x.shape[1] % 4 else x).mean(1)


def test_branch_that_the_export_took_must_hold_over_the_ranges(tmp_path):
    model, x = Apply(padded_mean), torch.ones(2, 8)
    shapes = (({1: torch.export.Dim.AUTO},),)
    program = torch.export.export(model, (x,), dynamic_shapes=shapes)
    with pytest.raises(CompileError, match=r"other shapes than n=2.*% 4"):
        signature(program, None, tmp_path, dimensions={"n": (2, 32)})
    with pytest.raises(CompileError, match=r"other shapes than.*n"):
        signature(model, x, tmp_path, dimensions={"n": (2, 32)}, axes={"inputs_0": [None, "n"]})


def test_squeezing_an_axis_that_may_be_one_is_refused(tmp_path):
    model, x = Apply(lambda x: x.squeeze().softmax(0)), torch.ones(2, 1, 5)
    with pytest.raises(CompileError, match=r"aten\.squeeze.*only when batch is 1"):
        signature(model, x, tmp_path, dimensions=BATCH)
    assert signature(model, x, tmp_path, dimensions={"batch": (2, 8)})["output"] == ["batch", "5"]


def test_importing_the_package_loads_no_compiler():
    compilers = {"torch", "triton", "sympy", "iree", "jax", "onnx"}
    check = f"import sys, shunter.compile; assert not {compilers} & {{*sys.modules}}"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Runs in a folder with an exported model whose batch has no upper bound."""
    monkeypatch.chdir(tmp_path)
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(nn.Linear(4, 3), (torch.ones(2, 4),), dynamic_shapes=shapes)
    torch.export.save(program, "model.pt2")
    shutil.copy(triton_kernels.__file__, "kernels.py")
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "model.pt2").read_bytes()[:100])


def inspect(path):
    return subprocess.check_output(["shunter-module", "inspect", path], text=True)


def test_command_compiles_an_exported_model_and_shows_progress(files, capsys):
    flags = ["--dimension", "rows=1:9", "--specialize", "rows=4", "--output-names", "scores"]
    assert main(["model.pt2", "-o", "a model.shunt", "--target", "cuda", *flags]) == 0
    assert "generating kernels for rows=4" in capsys.readouterr().err
    assert all(word in inspect("a model.shunt") for word in ("scores", "f32[rows,3]"))


def test_command_compiles_a_named_kernel(files, capsys):
    assert main(["kernels.py:SCALED_SUM", "-o", "sum.shunt", "--quiet"]) == 0
    assert capsys.readouterr().err == ""
    assert "f32[n]" in inspect("sum.shunt")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.pt2 --target tpu", "there is no target 'tpu'"),
        ("kernels.py:PRODUCT --target cpu", "only for the target cuda"),
        ("model.pt2", "axis 0 of 'input' has no upper bound"),
        ("model.pt2 --dimension a=1:4 --dimension b=1:4", "what varies is: axis 0 of 'input'"),
        ("model.pt2 -o absent/out.shunt", "its folder is missing"),
        ("absent.pt2", "there is no file 'absent.pt2'"),
        ("cut.pt2", "not an archive written by torch.export.save"),
        ("model.bin", "FILE.pt2 or FILE.py"),
        ("kernels.py", "['SCALED_SUM', 'PRODUCT']; name one"),
        ("kernels.py:PRODUCT --dimension a=1:4", "--dimension does not apply to a Triton kernel"),
    ],
)
def test_command_reports_a_mistake(words, message, files, capsys):
    assert main(["-o", "out.shunt", *words.split()]) == 1
    assert message in capsys.readouterr().err
