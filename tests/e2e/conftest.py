"""Fixtures for the tests that run on every device."""

import pytest

from tests.e2e import host_programs


def pytest_generate_tests(metafunc):
    if "each_device" in metafunc.fixturenames:
        metafunc.parametrize("each_device", host_programs.devices())


@pytest.fixture(scope="session")
def whole_daemon(tmp_path_factory):
    """Unlike `shared_daemon`, it has Vulkan's devices too."""
    with host_programs.start_daemon(tmp_path_factory.mktemp("whole")) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def host_module(tmp_path_factory):
    return host_programs.pack_module(tmp_path_factory.mktemp("host"))
