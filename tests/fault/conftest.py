"""Fixtures for the tests of faults, and the table of recovery times."""

from collections.abc import Iterator
from pathlib import Path

import pytest
import shunter

from tests.fault.faults import Victim, pack_guilty, pack_innocent
from tests.support.daemon import Daemon

TARGET_MILLISECONDS = 1000


@pytest.fixture(scope="session")
def innocent_file(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return pack_innocent(tmp_path_factory.mktemp("innocent"))


@pytest.fixture(scope="session")
def guilty_file(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return pack_guilty(tmp_path_factory.mktemp("guilty"))


@pytest.fixture(params=["ring", "grpc"])
def victim(
    request: pytest.FixtureRequest, own_daemon: Daemon, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Victim]:
    """cpu:0, through each transport."""
    if request.param == "grpc":
        monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with shunter.connect(own_daemon.address) as client:
        yield Victim(own_daemon, client)


@pytest.fixture
def guilty(victim: Victim, guilty_file: Path) -> shunter.Model:
    return victim.client.load(guilty_file, name="guilty", device=victim.name)


@pytest.fixture
def innocent(victim: Victim, innocent_file: Path) -> shunter.Model:
    return victim.client.load(innocent_file, name="innocent", device=victim.name)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reports = (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed"))
    rows = [row for report in reports for key, row in report.user_properties if key == "recovery"]
    if not rows:
        return
    terminalreporter.section("milliseconds from a fault to the next right answer")
    terminalreporter.line(f"{'device':<22}{'fault':<18}{'answer':>8}{'with gemm':>11}")
    for device, fault, first, library, parts in rows:
        late = f"  over {TARGET_MILLISECONDS}" * (max(first, library) > TARGET_MILLISECONDS)
        terminalreporter.line(
            f"{device:<22}{fault:<18}{first:>8.0f}{library:>11.0f}  ({parts}){late}"
        )
