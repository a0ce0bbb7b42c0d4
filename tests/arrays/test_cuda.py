"""As much of the CUDA path as runs with no GPU. The other files run the rest on one."""

import cubed
import numpy as np
import pytest
from shunter.compile import CompileError
from shunter.cubed import modules, toolchains

from tests.arrays.conftest import Arrays
from tests.arrays.test_functions import DTYPES, every_ufunc, mapped
from tests.support.card import Card, needs_stand_in
from tests.support.daemon import Daemon

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@needs_stand_in
def test_every_kind_of_kernel_compiles_for_an_h100(on_cpu, monkeypatch):
    try:
        toolchains.cuda("", "sm_90")
    except CompileError as error:
        pytest.skip(str(error))
    built, build = [], modules.build

    def build_both(kernel, *device):
        built.append((kernel[-1].op, build(kernel, "cuda", "sm_90")[0]))
        return build(kernel, *device)

    monkeypatch.setattr(modules, "build", build_both)
    x = on_cpu.store(np.ones((600, 3)), (600, 3))
    results = [mapped(on_cpu, *every_ufunc(dtype, "cuda:0"))[0] for dtype in DTYPES]
    on_cpu.compute(*results, cubed.argmax(x, axis=0), cubed.var(x), x.T @ x)
    assert on_cpu.places() == {"cpu:0"}
    assert {"gemm", "reduce", "where"} <= {op for op, _ in built}
    assert all((b"\x7fELF" in module) == (op != "gemm") for op, module in built)


@needs_stand_in
def test_chunks_stay_on_a_stand_in_card(tmp_path):
    with Daemon(tmp_path / "daemon", env=Card().env) as daemon:
        arrays, data = Arrays(tmp_path, daemon.address, "cuda:0"), np.arange(40.0)[::-1]
        x = cubed.map_blocks(np.sort, arrays.store(data, (10,)), dtype=float)
        tail, negated = arrays.compute(x[5:], -x)
    expected = np.sort(data.reshape(4, 10)).ravel()
    np.testing.assert_array_equal(tail, expected[5:])
    np.testing.assert_array_equal(negated, -expected)
    assert arrays.summary.resident_chunks == 4
