"""Runs each test on every device, over every connection, and through both ways of calling."""

import functools
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
import shunter

from tests.conformance import flow_manifests, manifests, program_manifests
from tests.conformance.calls import Call, invoke, submit
from tests.support import vulkan
from tests.support.daemon import Daemon
from tests.support.modules import pack

TWO_NODES = {"HWLOC_SYNTHETIC": "pack:2 numa:1 core:1 pu:1"}


@functools.cache
def _devices() -> list[str]:
    with (
        tempfile.TemporaryDirectory() as directory,
        vulkan.start(Path(directory), others="cpu,cuda") as daemon,
        shunter.connect(daemon.address) as client,
    ):
        return [device.name for device in client.devices()]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", _devices())
    if "pair" in metafunc.fixturenames:
        pairs = [("two_node_daemon", "cpu:0", "cpu:1")]
        pairs += [("shared_daemon", *pair) for pair in itertools.permutations(_devices(), 2)]
        metafunc.parametrize("pair", pairs, ids=["-".join(pair) for pair in pairs], indirect=True)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """A backend sees the transport only in the memory that it is given, so Vulkan repeats over
    gRPC only the tests of that."""

    def repeats(item: pytest.Item) -> bool:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if not given.get("device", "").startswith("vulkan"):
            return False
        about_memory = item.path.stem in ("test_buffers", "test_entry_points", "test_pooled")
        return given.get("address") in (("unix",) if about_memory else ("unix", "tcp"))

    items[:] = itertools.filterfalse(repeats, items)


@pytest.fixture(scope="session")
def shared_daemon(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    """Unlike the other suites', it has Vulkan's devices too."""
    with vulkan.start(tmp_path_factory.mktemp("daemon"), others="cpu,cuda") as daemon:
        yield daemon


@pytest.fixture(scope="session")
def plain_daemon(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    """If lavapipe is Vulkan's only device, it poses here as a discrete card."""
    alone = len(vulkan.survey().devices) == 1 and vulkan.find_lavapipe()
    options = {"others": "cpu,cuda", "stand_in": "plain" if alone else None}
    with vulkan.start(tmp_path_factory.mktemp("plain"), "--plain-replay", **options) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def two_node_daemon(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    with Daemon(tmp_path_factory.mktemp("nodes"), ["--devices", "cpu"], TWO_NODES) as daemon:
        yield daemon


@pytest.fixture(params=["ring", "tcp", "unix", "plain_replay"])
def address(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """Each transport, and then the reference mode, which must behave the same."""
    if request.param in ("tcp", "unix"):
        monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    name = "plain_daemon" if request.param == "plain_replay" else "shared_daemon"
    daemon = request.getfixturevalue(name)
    return daemon.unix_address if request.param == "unix" else daemon.address


@pytest.fixture
def client(address: str) -> Iterator[shunter.Daemon]:
    with shunter.connect(address) as client:
        assert client.local == ("SHUNTER_TRANSPORT" not in os.environ)
        yield client


@pytest.fixture
def queue(client: shunter.Daemon, device: str) -> shunter.Queue:
    return client.queue(device)


@pytest.fixture(params=[invoke, submit])
def call(request: pytest.FixtureRequest, client: shunter.Daemon, device: str) -> Call:
    return functools.partial(request.param, client, device)


@pytest.fixture(scope="session")
def module_files(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Path]:
    texts = {"general": manifests.GENERAL, "gemm": manifests.GEMM, "cpu_only": manifests.CPU_ONLY}
    texts |= {"flow": flow_manifests.FLOW, "programs": program_manifests.PROGRAMS}
    return {
        name: pack(tmp_path_factory.mktemp(name), text, manifests.FILES)
        for name, text in texts.items()
    }


def _published(client: shunter.Daemon, file: Path, name: str) -> shunter.Model:
    """Loads a module once for each daemon."""
    try:
        return client.model(name)
    except shunter.Error:
        return client.load(file, name=name)


@pytest.fixture
def general(client: shunter.Daemon, module_files: dict[str, Path]) -> shunter.Model:
    return _published(client, module_files["general"], "conformance-general")


@pytest.fixture
def gemm(client: shunter.Daemon, module_files: dict[str, Path]) -> shunter.Model:
    return _published(client, module_files["gemm"], "conformance-gemm")


@pytest.fixture
def flow(client: shunter.Daemon, module_files: dict[str, Path]) -> shunter.Model:
    return _published(client, module_files["flow"], "conformance-flow")


@pytest.fixture
def programs(client: shunter.Daemon, module_files: dict[str, Path]) -> shunter.Model:
    return _published(client, module_files["programs"], "conformance-programs")


@pytest.fixture
def increment(general: shunter.Model, device: str) -> shunter.Model:
    """y = x + 1, over f32[n]."""
    return general.using(entry="increment", device=device)


@pytest.fixture(params=["address", "unix_address"])
def pair_address(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """Once over gRPC, and once through rings."""
    if request.param == "address":
        monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    return request.param


@pytest.fixture
def pair(
    request: pytest.FixtureRequest, pair_address: str, module_files: dict[str, Path]
) -> Iterator[tuple[shunter.Daemon, shunter.Model, str, str]]:
    """A client, the general module, and two different devices."""
    daemon, first, second = request.param
    with shunter.connect(getattr(request.getfixturevalue(daemon), pair_address)) as client:
        general = _published(client, module_files["general"], "conformance-general")
        yield client, general, first, second
