"""A daemon with every device of this machine, and a way to run a module on each."""

import numpy as np
import pytest
import shunter

from tests.support import vulkan
from tests.support.errors import fails


@pytest.fixture(scope="session", autouse=True)
def _no_cache():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHUNTER_COMPILE_CACHE", "")
        yield


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    directory = tmp_path_factory.mktemp("daemon")
    with vulkan.start(directory, others="cpu,cuda") as daemon, shunter.connect(daemon.address) as c:
        yield c


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.shunt"


class Everywhere:
    """A module on each device that it has code for."""

    def __init__(self, client, path, targets=("cpu", "vulkan", "cuda")):
        model = client.load(path)
        self.signature = model.signature
        devices = [device.name for device in client.devices() if device.target in targets]
        self.models = {device: model.using(device=device) for device in devices}

    def check(self, inputs, *expected, tolerance=1e-5):
        for device, model in self.models.items():
            results = model(*inputs)
            results = results.values() if isinstance(results, dict) else [results]
            for got, wanted in zip(results, map(np.asarray, expected), strict=True):
                assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), device
                if wanted.dtype.kind in "biu":
                    np.testing.assert_array_equal(got, wanted, device)
                else:
                    got, wanted = got.astype(float), wanted.astype(float)
                    np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=device)

    def refuses(self, inputs, *mentions):
        for model in self.models.values():
            with fails("INVALID_ARGUMENT", *mentions):
                model(*inputs)


@pytest.fixture
def everywhere(client):
    return lambda *arguments: Everywhere(client, *arguments)
