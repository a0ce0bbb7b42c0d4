"""Loading and unloading modules leaves no memory behind."""

import gc
import re
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import shunter

from tests.conformance import manifests
from tests.conformance.calls import ramp
from tests.support import vulkan
from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails
from tests.support.modules import pack
from tests.support.processes import held_by, resident_bytes
from tests.support.weighty import MIB, WIDTH, answer, pack_weighty, save_weighty_onnx

BUDGET = 16 * MIB
LOADS = 200
# Until then, threads and libraries are still touching their stacks and code for the first time.
FIRST_LOADS = 100
TOLERANCE = 1.02
X = ramp(WIDTH)
ENVIRONMENT = {
    # The layer keeps memory of its own for every shader.
    "SHUNTER_VULKAN_VALIDATE": "0",
    # glibc otherwise keeps freed megabytes in each thread's heap, which come and go with no trend,
    # and would hide a leak.
    "GLIBC_TUNABLES": "glibc.malloc.arena_max=1",
}

KERNELS = 'name: "kernels"' + manifests.kernel("axpy", 256)
KERNELS += manifests.entry(
    "forward",
    manifests.dimensions("n"),
    manifests.takes("x"),
    manifests.gives("y"),
    manifests.program(manifests.axpy(1, "x", None, "y")),
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("churn")
    files = {
        "kernels": pack(directory / "kernels", KERNELS, manifests.FILES),
        "weights": pack_weighty(directory, 1, 2 * MIB, MIB),
        "onnx": save_weighty_onnx(directory, 2, 2 * MIB),
        "too_large": pack_weighty(directory, 3, BUDGET + MIB),
        "damaged": directory / "damaged.shunt",
    }
    files["damaged"].write_bytes(files["weights"].read_bytes()[:-1])
    return files


def churn(daemon, device, files, loads):
    """Two in five fail: one in the front, and one in the worker."""
    third = "onnx" if device.startswith("cpu") else "weights"
    answers = {"kernels": X + 1, "weights": answer(1, 2 * MIB, X), "onnx": answer(2, 2 * MIB, X)}
    with shunter.connect(daemon.address) as client:
        for turn in range(loads // 5):
            for kind in ("kernels", "weights", third):
                model = client.load(files[kind], device=device, name="named" if turn % 2 else None)
                np.testing.assert_array_equal(model(X), answers[kind])
                model.unload()
            with pytest.raises(shunter.Error):
                client.load(files["damaged"], device=device)
            with fails("RESOURCE_EXHAUSTED", "budget"):
                client.load(files["too_large"], device=device)
    # The errors refer to the client, whose connection has read buffers in the front.
    del client, model
    gc.collect()
    eventually(lambda: daemon.metrics()["shunter_sessions"] == 0)


def card_bytes(device):
    """What the driver says is in use on the whole card, if it is NVIDIA's."""
    if "NVIDIA" not in device.description or not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split())) * MIB


def measure(daemon, device):
    """Once no module is mapped."""
    maps = Path(f"/proc/{device.worker_pid}/maps")
    eventually(lambda: not re.search("/state/(modules|uploads)/", maps.read_text()))
    return {
        "bytes in the budget": daemon.metrics()[f'shunter_memory_bytes{{device="{device.name}"}}'],
        "bytes on the card": card_bytes(device),
        "resident bytes": resident_bytes(daemon.pid) + resident_bytes(device.worker_pid),
        "mappings": held_by(daemon.pid)[1] + held_by(device.worker_pid)[1],
        "the worker's fds": held_by(device.worker_pid)[0],
    }


@pytest.mark.parametrize("target", ["cpu", "vulkan", "cuda"])
def test_memory_is_back_after_loads_and_unloads(tmp_path, files, target):
    if target == "vulkan" and not vulkan.survey().devices:
        pytest.skip("this machine has no vulkan device")
    flags = ["--devices", f"cpu,{target}".removesuffix(",cpu"), "--memory-budget", str(BUDGET)]
    with Daemon(tmp_path, flags, ENVIRONMENT) as daemon:
        with shunter.connect(daemon.address) as client:
            device = next((each for each in client.devices() if each.target == target), None)
        if device is None:
            pytest.skip(f"this machine has no {target} device")
        churn(daemon, device.name, files, FIRST_LOADS)
        # The least in this time, since the front trims its heap a moment after the last load.
        end, before = time.monotonic() + 1.5, measure(daemon, device)
        while time.monotonic() < end:
            before = {k: min(v, before[k]) for k, v in measure(daemon, device).items()}
        churn(daemon, device.name, files, LOADS)
        try:
            eventually(
                lambda: all(v <= before[k] * TOLERANCE for k, v in measure(daemon, device).items()),
                10,
            )
        finally:
            print(f"before: {before}\nafter: {measure(daemon, device)}")
