"""What `shunter compile` makes runs in the daemon on a GPU, and gives PyTorch's results."""

import dataclasses
import subprocess

import numpy as np
import pytest
import torch
from shunter.compile import Builder, from_torch, from_triton

from tests.support import triton_kernels
from tests.support.gpu import check_on_gpu, loaded, needs_gpu
from tests.support.networks import Apply, Case, relative_error
from tests.support.small_models import SMALL_MODELS, hooked_layers

pytestmark = needs_gpu


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_small_model_matches_pytorch(name, shared_daemon, tmp_path):
    check_on_gpu(SMALL_MODELS[name], shared_daemon, tmp_path)


def test_one_compiled_model_fills_the_hooks_of_another(shared_daemon, tmp_path):
    hooked, changed = SMALL_MODELS["empty_hooks"], hooked_layers(lambda x, _: x.flip(1) * 2)
    model = hooked.compile(hooked.model(), tmp_path / "model.shunt")
    sizes = {"rows": (1, 32), "columns": (1, 32)}
    change = Apply(lambda x: x.flip(1) * 2)
    path = from_torch(change, torch.randn(3, 5), tmp_path / "change.shunt", dimensions=sizes)
    b = Builder(hooked.dimensions)
    hooks = dict.fromkeys(["input", "turned", "hidden"], lambda x: b.call(path, x, out=x))
    for name, value in b.call(model, b.input("x", "f32", ["batch", 16]), hooks=hooks).items():
        b.output(name, value)
    with loaded(shared_daemon, b.save(tmp_path / "whole.shunt")) as module:
        changed.check(changed.model(), module, "cuda")


def test_long_scan_matches_pytorch_on_every_call(shared_daemon, tmp_path):
    case = Case(
        lambda: Apply(lambda x: x.cumsum(0)),
        lambda count: (torch.rand(count),),
        {"count": (2, 2**22)},
        [(2**20,), (2**20,), (3,)],
        torch.float32,
    )
    check_on_gpu(case, shared_daemon, tmp_path)


def test_module_for_an_older_card_runs_from_its_ptx(shared_daemon, tmp_path):
    case = dataclasses.replace(SMALL_MODELS["products"], options={"architectures": ["sm_80"]})
    check_on_gpu(case, shared_daemon, tmp_path)


def test_command_line_compiles_and_runs_a_model_exported_on_the_gpu(shared_daemon, tmp_path):
    layers = torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.LayerNorm(32)
    model, x = torch.nn.Sequential(*layers).cuda(), torch.randn(5, 16, device="cuda")
    shapes = [{0: torch.export.Dim("batch", max=64)}]
    program = torch.export.export(model, (x[:2].clone(),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    np.save(tmp_path / "x.npy", x.cpu().numpy())
    for words in (
        "compile model.pt2 -o model.shunt --target cuda",
        f"--address {shared_daemon.address} run model.shunt --input input=x.npy --output-dir .",
    ):
        subprocess.run(["shunter", *words.split()], cwd=tmp_path, check=True)
    assert relative_error(np.load(tmp_path / "output.npy"), model(x)) < 1e-4


def test_triton_kernel_runs_at_any_size(shared_daemon, tmp_path):
    path = from_triton(triton_kernels.SCALED_SUM, tmp_path / "sum.shunt")
    with loaded(shared_daemon, path) as module:
        for n in (0, 1, 4096, 100_003):
            x, y = np.random.default_rng(n).random((2, n), np.float32)
            results = module(x, y)
            np.testing.assert_allclose(results["out"], 2.5 * x + y, rtol=1e-6)
            np.testing.assert_allclose(results["total"], results["out"].sum(), rtol=1e-4)


@pytest.mark.parametrize("blocks_per_cluster", [1, 2])
def test_triton_kernel_with_tensor_descriptors(blocks_per_cluster, shared_daemon, tmp_path):
    if blocks_per_cluster > 1 and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("clusters need compute capability 9.0")
    options = {"num_warps": 4, "num_ctas": blocks_per_cluster}
    kernel = dataclasses.replace(triton_kernels.PRODUCT, options=options)
    a, b = torch.randn(300, 128).half(), torch.randn(128, 128).half()
    with loaded(shared_daemon, from_triton(kernel, tmp_path / "product.shunt")) as module:
        assert relative_error(module(a, b), a.float() @ b.float()) < 1e-3
