"""Puts a GPU in the servers of the folder above."""

import pytest

from tests.serving import configs
from tests.serving.catalogue import ADD_SUB_SIGNATURE
from tests.support import onnx_models
from tests.support.card import Card
from tests.support.daemon import Daemon
from tests.support.repository import Repository

FLAGS = ["--allow-cuda-shared-memory", "--allow-system-shared-memory"]


@pytest.fixture(scope="session")
def card():
    return Card()


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("gpu") / "models")
    repository.add("add_sub", onnx_models.add_sub(), ADD_SUB_SIGNATURE + "dynamic_batching {}")
    repository.add("gpu", onnx_models.adds(1))
    repository.add("cpu", onnx_models.adds(1), "instance_group { kind: KIND_CPU }")
    repository.add("ensemble", None, configs.ensemble(configs.link("gpu", "x", "y")))
    repository.add("nonzero", onnx_models.nonzero())
    repository.add("exclaims", onnx_models.exclaims())
    repository.add("negates_pairs", onnx_models.negates_pairs())
    return repository


@pytest.fixture(scope="session")
def server(repository, card):
    flags = [*FLAGS, "--model-control-mode", "none", *repository.flags]
    with Daemon(repository.path.parent / "daemon", flags, card.env) as daemon:
        yield daemon


@pytest.fixture
def own_server(own_repository, card, tmp_path):
    own_repository.add("gpu", onnx_models.adds(1))
    with Daemon(tmp_path / "daemon", FLAGS + own_repository.flags, card.env) as daemon:
        yield daemon
