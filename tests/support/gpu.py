"""What tests of compiled modules need from a GPU."""

import contextlib

import pytest
import shunter
import torch

needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="compiled models only run on an NVIDIA GPU"
)


@contextlib.contextmanager
def loaded(daemon, path):
    """The module at `path`, called through gRPC."""
    with shunter.connect(daemon.address) as client:
        yield client.load(path)


def check_on_gpu(case, daemon, folder):
    model = case.model()
    with loaded(daemon, case.compile(model, folder / "model.shunt", progress=True)) as module:
        case.check(model, module, "cuda")
