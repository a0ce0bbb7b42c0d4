"""Memory, resident chunks, the choice of a device, callbacks and settings."""

import os
import subprocess
import sys
from pathlib import Path

import cubed
import numpy as np
import pytest
from cubed.diagnostics.tqdm import TqdmProgressBar
from shunter.cubed import ComputeError, ShunterExecutor

from tests.arrays.conftest import Arrays
from tests.support import vulkan
from tests.support.daemon import Daemon
from tests.support.errors import fails

DATA = np.random.default_rng(0).normal(size=(64, 2**14))
CHUNKS = 4, 2**14
CHUNK_BYTES = 2**19


def written(arrays):
    """The chunks in Cubed's own store."""
    return len([path for path in arrays.folder.glob("cubed-*/array-*/**/c/**/*") if path.is_file()])


def test_intermediates_stay_in_the_daemon(arrays):
    x = arrays.store(DATA, CHUNKS) * 2
    arrays.check(cubed.min(x - cubed.max(x, axis=0), axis=0), (2 * DATA - 2 * DATA.max(0)).min(0))
    assert arrays.summary.resident_chunks > 16
    assert (arrays.summary.spilled_chunks, written(arrays)) == (0, 1)


def test_intermediates_spill_and_the_device_keeps_to_its_limit(tmp_path, device):
    # The daemon's own budget would fail any allocation past the limit.
    limit = (24 if device == "cuda:0" else 6) * 2**20
    flags = ["--devices", device.split(":")[0], "--memory-budget", str(limit)]
    with Daemon(tmp_path / "daemon", flags) as daemon:
        arrays = Arrays(tmp_path, daemon.address, device)
        x = arrays.store(DATA, CHUNKS) * 2
        result = arrays.compute(cubed.min(x - cubed.max(x, axis=0), axis=0), device_mem=limit)
    np.testing.assert_array_equal(result, (2 * DATA - 2 * DATA.max(0)).min(0))
    summary = arrays.summary
    assert arrays.places() == {device}
    assert summary.resident_chunks > 0 and written(arrays) == summary.spilled_chunks + 1 > 1
    assert summary.projected_device_bytes <= limit


def test_an_array_that_is_asked_for_is_stored_though_others_read_it(on_cpu):
    x = on_cpu.store(DATA, CHUNKS) * 2
    first, second, third = on_cpu.compute(x, x[5:, 3:], cubed.map_blocks(np.sort, x, dtype=float))
    np.testing.assert_array_equal(first, 2 * DATA)
    np.testing.assert_array_equal(second, 2 * DATA[5:, 3:])
    np.testing.assert_array_equal(third, np.sort(2 * DATA))


def test_python_and_slices_read_resident_chunks(arrays):
    x = arrays.store(DATA, CHUNKS) * 2
    sliced, ordered = arrays.compute(-x[5:, 3:], cubed.map_blocks(np.sort, x, dtype=float))
    np.testing.assert_array_equal(sliced, -2 * DATA[5:, 3:])
    np.testing.assert_array_equal(ordered, np.sort(2 * DATA))
    assert arrays.summary.resident_chunks == 16


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_an_array_that_a_function_opens_for_itself_is_stored(on_cpu):
    def direct(block, array, block_id=None):
        return array._zarray.open()[4 * block_id[0] : 4 * block_id[0] + 4]

    x = on_cpu.store(DATA, CHUNKS) * 2
    y = cubed.core.ops.map_direct(
        direct, x, shape=x.shape, dtype=float, chunks=x.chunks, extra_projected_mem=0
    )
    np.testing.assert_array_equal(on_cpu.compute(y + x), 4 * DATA)


def test_a_plan_that_cannot_fit_is_refused_before_it_starts(arrays):
    needed = 2**21 if arrays.device == "cuda:0" else 2 * CHUNK_BYTES
    message = rf"op-\d+ \(negative\) needs {needed:,} bytes on {arrays.device} .* limit is 900,000"
    with pytest.raises(ComputeError, match=message):
        arrays.compute(cubed.negative(arrays.store(DATA, CHUNKS)), device_mem="900kB")
    assert not list(arrays.folder.glob("cubed-*"))


def test_fewer_tasks_run_at_once_when_memory_is_short(on_cpu):
    result = on_cpu.compute(-on_cpu.store(DATA, CHUNKS), max_workers=8, device_mem=7 * CHUNK_BYTES)
    np.testing.assert_array_equal(result, -DATA)
    assert on_cpu.summary.projected_device_bytes == 3 * 2 * CHUNK_BYTES


def test_float64_goes_to_a_device_that_has_it(tmp_path):
    with vulkan.start(tmp_path / "daemon", stand_in="bare") as daemon:
        arrays = Arrays(tmp_path, daemon.address, "vulkan:0")
        x = 1 + np.eye(4) * 2**-40
        arrays.check(-arrays.store(np.float32(x), x.shape), -np.float32(x))
        stored = arrays.store(x, x.shape)
        for result, expected, lacking in (
            (-stored, -x, "Float64"),
            (stored @ stored, x @ x, "f64"),
        ):
            np.testing.assert_allclose(arrays.compute(result), expected, 1e-15, strict=True)
            assert arrays.places() == {"cpu:0"}
            assert lacking in str(arrays.summary)


def test_a_card_whose_memory_the_host_cannot_map(tmp_path):
    with vulkan.start(tmp_path / "daemon", stand_in="plain") as daemon:
        arrays = Arrays(tmp_path, daemon.address, "vulkan:0")
        x = arrays.store(DATA, CHUNKS) * 2
        arrays.check(
            cubed.min(x - cubed.max(x, axis=0), axis=0), (2 * DATA - 2 * DATA.max(0)).min(0)
        )


def test_callbacks_hear_of_every_task(on_cpu, capsys):
    class Listener(cubed.Callback):
        def __init__(self):
            self.events = []

        def on_operation_start(self, event):
            self.events.append(("start", event.name))

        def on_task_end(self, event):
            assert event.function_end_tstamp >= event.function_start_tstamp
            self.events.append(("task", event.name))

        def on_operation_end(self, event):
            self.events.append(("end", event.name))

    result, listener = -on_cpu.store(DATA, CHUNKS), Listener()
    result.compute(executor=on_cpu.executor(), callbacks=[listener, TqdmProgressBar()])
    name = listener.events[-1][1]
    assert listener.events[-18:] == [("start", name), *[("task", name)] * 16, ("end", name)]
    assert "16/16" in "".join(capsys.readouterr())


def test_bad_settings_are_named(on_cpu, monkeypatch):
    x = -on_cpu.store(DATA[:4], CHUNKS)
    with pytest.raises(ComputeError, match=r"no device 'tpu:0'; it has \[.*'cpu:0'"):
        on_cpu.compute(x, device="tpu:0")
    for setting in ({"max_workers": 0}, {"max_workers": 257}, {"device_mem": 0}):
        with pytest.raises(ValueError, match=next(iter(setting))):
            ShunterExecutor(**setting)
    monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with pytest.raises(ComputeError, match="must share memory"):
        on_cpu.compute(x)


def test_a_token_comes_from_the_environment_and_needs_the_role_load(tmp_path, monkeypatch):
    token = "a-token-of-fewer-roles"
    config = f'[[credentials]]\ntenant = "alice"\nroles = ["invoke"]\ntoken = "{token}"\n'
    config += f'[[credentials]]\ntenant = "alice"\nroles = ["invoke", "load"]\ntoken = "{token}-2"'
    with Daemon(tmp_path / "d", devices="cpu", tenants={"alice": {}}, config=config) as daemon:
        arrays = Arrays(tmp_path, daemon.address, "cpu:0")
        x = -arrays.store(DATA[:4], CHUNKS)
        with fails("UNAUTHENTICATED", "needs a bearer token"):
            arrays.compute(x)
        monkeypatch.setenv("SHUNTER_TOKEN", token)
        with pytest.raises(ComputeError, match="needs the role load"):
            arrays.compute(x)
        monkeypatch.setenv("SHUNTER_TOKEN", f"{token}-2")
        arrays.check(x, -DATA[:4])


def test_another_backend_is_refused():
    program = "import cubed, shunter.cubed; shunter.cubed.ShunterExecutor()"
    environment = os.environ | {"CUBED_BACKEND_ARRAY_API_MODULE": "array_api_compat.numpy"}
    ran = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert b"unset CUBED_BACKEND_ARRAY_API_MODULE before importing Cubed" in ran.stderr


def test_the_example_ends_in_a_plot(tmp_path, daemon):
    example = Path(__file__).parents[2] / "clients/examples/arrays/eddies.py"
    command = [sys.executable, example, "--address", daemon.address, "--days", "20"]
    output = subprocess.check_output([*command, "-o", tmp_path / "plot.png"], text=True)
    assert "kernel" in output and "python" not in output
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
