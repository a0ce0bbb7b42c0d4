"""Fixtures for every Python suite."""

import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.daemon import Daemon
from tests.support.samples import pack_sample


@pytest.fixture(scope="session")
def shared_daemon(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    """One with CPU and CUDA devices, for tests that neither stop it nor count what it holds."""
    with Daemon(tmp_path_factory.mktemp("daemon")) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def sample_module(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return pack_sample(tmp_path_factory.mktemp("sample"))


@pytest.fixture
def own_daemon(tmp_path: Path) -> Iterator[Daemon]:
    """A daemon with CPU devices, for one test to count, break or restart."""
    with Daemon(tmp_path / "daemon", ["--devices", "cpu"]) as daemon:
        yield daemon
