"""What is particular to the Vulkan backend. The conformance suite covers the rest."""

from collections.abc import Iterator

import pytest
import shunter

from tests.support import vulkan
from tests.support.daemon import Daemon


@pytest.fixture(autouse=True, scope="package")
def _needs_a_device() -> None:
    if not vulkan.survey().devices:
        vulkan.check_coverage()


@pytest.fixture(scope="package")
def daemon(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    with vulkan.start(tmp_path_factory.mktemp("vulkan")) as daemon:
        yield daemon


@pytest.fixture(scope="package")
def discrete_daemon(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    with vulkan.start(tmp_path_factory.mktemp("discrete"), stand_in="plain") as daemon:
        yield daemon


@pytest.fixture
def client(daemon: Daemon) -> Iterator[shunter.Daemon]:
    """Afterwards the same workers still serve."""
    with shunter.connect(daemon.address) as client:
        workers = [device.worker_pid for device in client.devices()]
        yield client
        assert [device.worker_pid for device in client.devices()] == workers


@pytest.fixture
def discrete(discrete_daemon: Daemon) -> Iterator[shunter.Daemon]:
    """A client of the stand-in for a discrete card."""
    with shunter.connect(discrete_daemon.address) as client:
        yield client


@pytest.fixture
def lavapipe() -> str:
    """The device's name, for tests that depend on its limits."""
    if name := vulkan.find_lavapipe():
        return name
    pytest.skip("it depends on the limits of lavapipe, which is not installed")
