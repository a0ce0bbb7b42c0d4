"""Servers that the tests share, and Triton's clients for them."""

import contextlib
import itertools

import pytest

from tests.serving import catalogue
from tests.serving.gate import Gate
from tests.support.daemon import Daemon
from tests.support.kserve import grpc_client, http_client
from tests.support.repository import Repository

_numbers = itertools.count()


@pytest.fixture(scope="session")
def shared_gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture
def gate(shared_gate):
    shared_gate.forget()
    return shared_gate


@pytest.fixture(scope="session")
def repository(tmp_path_factory, shared_gate):
    repository = Repository(tmp_path_factory.mktemp("serving") / "models")
    catalogue.fill(repository, shared_gate)
    return repository


@pytest.fixture(scope="session")
def server(repository):
    """Has the catalogue. It does not poll, so what a test adds is read only when the test asks."""
    flags = ["--devices", "cpu", "--allow-system-shared-memory", "--model-control-mode", "none"]
    flags.append("--no-sandbox")  # The gate's kernel writes to a file.
    with Daemon(repository.path.parent / "daemon", flags + repository.flags) as daemon:
        yield daemon


@pytest.fixture
def grpc(server):
    with grpc_client(server) as client:
        yield client


@pytest.fixture
def http(server):
    with http_client(server, concurrency=4) as client:
        yield client


@pytest.fixture(params=["grpc", "http"])
def client(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def name():
    """One that no other test's model or region has."""
    return f"own{next(_numbers):04}"


@pytest.fixture
def deploy(repository, grpc, name):
    """Adds a model to the shared server, as Repository.add does, and gives its name."""

    def deploy(model, config=None, files=None, suffix=""):
        repository.add(name + suffix, model, config, files)
        grpc.load_model(name + suffix)
        return name + suffix

    return deploy


@pytest.fixture
def own_repository(tmp_path):
    return Repository(tmp_path / "models")


@pytest.fixture
def launch(own_repository, tmp_path, request):
    """Starts a server on `own_repository`, and gives it and a gRPC client."""
    with contextlib.ExitStack() as stack:

        def launch(*flags, env=None):
            flags = ["--devices", "cpu", *own_repository.flags, *flags]
            if "gate" in request.fixturenames:
                flags.append("--no-sandbox")
            daemon = stack.enter_context(Daemon(tmp_path / "daemon", flags, env))
            return daemon, stack.enter_context(grpc_client(daemon))

        yield launch
