"""A daemon with every device of this machine, and a way to compute on each."""

import os

import cubed
import numpy as np
import pytest
import shunter
import zarr
from shunter.cubed import ShunterExecutor

from tests.support import vulkan


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Empty at first, and shared by the processes of one run."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHUNTER_COMPILE_CACHE", str(folder / "cache"))
        yield


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    with vulkan.start(tmp_path_factory.mktemp("daemon"), others="cpu,cuda") as daemon:
        yield daemon


@pytest.fixture(scope="session")
def devices(daemon):
    with shunter.connect(daemon.address) as client:
        return [each.name for each in client.devices()]


@pytest.fixture(scope="session", params=["cpu", "vulkan", "cuda"])
def device(request, devices):
    """The first of each kind, which for Vulkan is a card if there is one."""
    if request.param == "vulkan" and not vulkan.survey().devices:
        vulkan.check_coverage()
    if f"{request.param}:0" not in devices:
        assert not os.environ.get("SHUNTER_REQUIRE_GPU"), f"there is no {request.param} device"
        pytest.skip(f"there is no {request.param} device")
    return f"{request.param}:0"


class Arrays:
    """Puts arrays in Zarr, and computes with them."""

    def __init__(self, folder, address, device):
        self.folder, self.address, self.device = folder, address, device
        self.spec = cubed.Spec(str(folder), allowed_mem="200MB")
        self.summary = None
        self._count = 0

    def store(self, data, chunks, **options):
        self._count += 1
        path = self.folder / f"input-{self._count}"
        zarr.create_array(path, data=data, chunks=chunks, **options)
        return cubed.from_zarr(path, spec=self.spec)

    def executor(self, **options):
        return ShunterExecutor(self.address, **{"device": self.device, "max_workers": 2} | options)

    def compute(self, *arrays, **options):
        executor = self.executor(**options)
        results = cubed.compute(*arrays, executor=executor)
        self.summary = executor.summary
        return results[0] if len(arrays) == 1 else results

    def places(self):
        """Where the tasks that computed anything ran."""
        return {route.where for route in self.summary.tasks} - {"copy"}

    def check(self, array, expected, tolerance=None):
        """That it is as NumPy has it, and ran as kernels on the device."""
        result, expected = self.compute(array), np.asarray(expected)
        if expected.dtype.kind == "f":
            tolerance = 50 * np.finfo(expected.dtype).eps if tolerance is None else tolerance
            np.testing.assert_allclose(result, expected, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(result, expected, strict=True)
        assert self.places() == {self.device}, str(self.summary)


@pytest.fixture
def arrays(tmp_path, daemon, device):
    return Arrays(tmp_path, daemon.address, device)


@pytest.fixture
def on_cpu(tmp_path, daemon):
    return Arrays(tmp_path, daemon.address, "cpu:0")
