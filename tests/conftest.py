"""Fixtures for every Python suite."""

import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.daemon import Daemon


@pytest.fixture(scope="session")
def shared_daemon(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    """One daemon with every device, for tests that neither stop it nor count what it holds."""
    with Daemon(tmp_path_factory.mktemp("daemon")) as daemon:
        yield daemon
