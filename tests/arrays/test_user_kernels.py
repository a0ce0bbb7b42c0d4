"""`shunter.cubed.map_blocks`, and results as PyTorch tensors."""

import cubed
import numpy as np
import pytest
import shunter
import shunter.cubed
import torch
from cubed.runtime.executors.local import SingleThreadedExecutor
from shunter.cubed import ComputeError

from tests.support.modules import pack

DATA = np.random.default_rng(0).normal(size=(12, 8)).astype(np.float32)

_TRIPLE = """
#include <shunter/abi.h>
SHUNTER_KERNEL(triple) {
  const float* x = call->arguments[0].buffer.data;
  float* y = call->arguments[1].buffer.data;
  y[call->workgroup[0]] = 3 * x[call->workgroup[0]];
  return x[call->workgroup[0]] == 1000;
}"""
_MANIFEST = """
  name: "triple"
  kernels { name: "triple" code { data { file: "triple.c" } } }
  entry_points {
    name: "run"
    dimensions { name: "n" min: 1 max: 1000 }
    inputs { name: "x" type: F32 shape: "n" }
    outputs { name: "y" type: F32 shape: "n" }
    programs { targets: "cpu" commands { dispatch { kernel: "triple" grid: "n"
      arguments { read { buffer: "x" } } arguments { write { buffer: "y" } } } } }
  }"""


@pytest.fixture(scope="module")
def triple(daemon, tmp_path_factory):
    path = pack(tmp_path_factory.mktemp("triple"), _MANIFEST, {"triple.c": _TRIPLE})
    with shunter.connect(daemon.address) as client:
        yield client.load(path)


def test_a_loaded_entry_point_runs_where_it_has_code(arrays, triple):
    tripled = shunter.cubed.map_blocks(triple, -arrays.store(DATA, (5, 8)), dtype=np.float32)
    np.testing.assert_array_equal(arrays.compute(-tripled), 3 * DATA, strict=True)
    calls = {route.where for route in arrays.summary.tasks if route.calls == ("call",)}
    assert calls == {"cpu:0"}


@pytest.mark.parametrize("debug", [False, True])
def test_a_kernel_that_fails_names_the_chunk(on_cpu, triple, debug):
    data = DATA.copy()
    data[6, 2] = 1000
    tripled = shunter.cubed.map_blocks(triple, on_cpu.store(data, (5, 8)), dtype=np.float32)
    with pytest.raises(ComputeError, match=r"\(map_blocks\), chunk \(1, 0\): .*triple"):
        on_cpu.compute(tripled, debug=debug)


def test_misuse_is_named(on_cpu, triple):
    x = on_cpu.store(DATA, (5, 8))
    with pytest.raises(TypeError, match="the kernel is a ufunc"):
        shunter.cubed.map_blocks(np.sin, x, dtype=np.float32)
    with pytest.raises(TypeError, match="has 1 inputs and 1 outputs; expected 2 and 1"):
        shunter.cubed.map_blocks(triple, x, x, dtype=np.float32)
    with pytest.raises(ComputeError, match=r"f64\[\d+\], expected f32"):
        on_cpu.compute(shunter.cubed.map_blocks(triple, x, dtype=np.float64))
    with pytest.raises(ComputeError, match="only a ShunterExecutor"):
        shunter.cubed.map_blocks(triple, x, dtype=np.float32).compute(
            executor=SingleThreadedExecutor()
        )


def test_a_pytorch_module_is_taken_as_it_was(arrays):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 3), torch.nn.ReLU())
    expected = net(torch.from_numpy(DATA)).detach().numpy()
    result = shunter.cubed.map_blocks(
        net, arrays.store(DATA, (6, 8)), dtype=np.float32, chunks=(6, 3)
    )
    torch.nn.init.zeros_(net[0].weight)
    arrays.check(result, expected)


def test_a_triton_kernel(arrays):
    from tests.arrays.triton_kernel import SCALE

    result = shunter.cubed.map_blocks(SCALE, arrays.store(DATA, (5, 8)), dtype=np.float32)
    if arrays.device == "cuda:0" or torch.cuda.is_available():
        np.testing.assert_array_equal(arrays.compute(result), 2.5 * DATA, strict=True)
        assert arrays.places() == {"cuda:0"}
    else:
        with pytest.raises(ComputeError, match="cpu:0: a Triton kernel needs CUDA"):
            arrays.compute(result)


@pytest.mark.parametrize("spills", [False, True])
def test_results_come_back_as_tensors(arrays, spills):
    page = 2**21 if arrays.device == "cuda:0" else 4096
    executor = arrays.executor(max_workers=1, device_mem=2 * page if spills else None)
    tensor = executor.to_torch(-arrays.store(DATA, (5, 8)))
    assert tensor.device.type == ("cuda" if arrays.device == "cuda:0" else "cpu")
    np.testing.assert_array_equal(tensor.cpu().numpy(), -DATA, strict=True)
    summary = executor.summary
    assert (summary.resident_chunks, summary.spilled_chunks) == ((1, 2) if spills else (3, 0))
    assert executor.to_torch(cubed.sum(arrays.store(np.arange(5), (5,)))).item() == 10
    np.testing.assert_array_equal(executor.to_torch(arrays.store(DATA, (5, 8))).cpu(), DATA)
