"""What the daemon says of its devices, and how it picks one."""

import os

import numpy as np
import pytest
import shunter

from tests.support import vulkan
from tests.support.errors import fails


def test_the_suite_covers_a_gpu(shared_daemon):
    with shunter.connect(shared_daemon.address) as client:
        if reason := client.missing_devices().get("cuda"):
            if os.environ.get("SHUNTER_REQUIRE_GPU") == "1":
                pytest.fail(f"SHUNTER_REQUIRE_GPU is set, and there is no GPU: {reason}")
            pytest.skip(f"the suite ran on no GPU: {reason}")
        assert "cuda:0" in [device.name for device in client.devices()]


def test_the_suite_covers_vulkan_with_validation(shared_daemon):
    vulkan.check_coverage()
    with shunter.connect(shared_daemon.address) as client:
        assert "vulkan:0" in [device.name for device in client.devices()]


def test_a_device_describes_itself(client, device):
    (found,) = [each for each in client.devices() if each.name == device]
    assert device.startswith(f"{found.target}:")
    assert found.target not in client.missing_devices()
    assert found.ready
    assert found.description and found.architecture and found.uuid
    assert found.memory_bytes > 0


def test_each_device_has_its_own_worker_and_uuid(pair):
    devices = pair[0].devices()
    assert len({device.worker_pid for device in devices}) == len(devices) > 1
    # One card may be seen through both CUDA and Vulkan.
    assert len({(device.target, device.uuid) for device in devices}) == len(devices)


def test_a_module_runs_only_where_it_has_code(client, device, module_files):
    model = client.load(module_files["cpu_only"])
    assert model(np.int32(0)) == 0
    if not device.startswith("cpu"):
        with fails("FAILED_PRECONDITION", "cpu_only", device.split(":")[0]):
            model.using(device=device)(np.int32(0))
