"""Fixtures for the tests in the guest."""

import os
from pathlib import Path

import pytest
import shunter

from tests.numa.placement import interleaved
from tests.numa.probe import WAIT_SECONDS, Probe
from tests.support.daemon import Daemon


@pytest.fixture(scope="session", autouse=True)
def modules():
    """The folder that `modules.pack_all` has filled."""
    if "SHUNTER_NUMA_MODULES" not in os.environ:
        pytest.skip("it needs the two-node guest that `./dev test numa` boots")
    return Path(os.environ["SHUNTER_NUMA_MODULES"])


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """Its memory is interleaved by default. Otherwise a bound thread's touch would put a page on
    the right node, and hide that the page itself was never bound."""
    with interleaved():
        started = Daemon(tmp_path_factory.mktemp("daemon"), ["--devices", "cpu"])
    with started:
        yield started


@pytest.fixture(scope="module")
def client(daemon):
    with shunter.connect(daemon.address, timeout=WAIT_SECONDS) as connected:
        assert connected.local
        yield connected


@pytest.fixture(scope="module")
def probe(client, modules):
    return Probe(client, modules)
