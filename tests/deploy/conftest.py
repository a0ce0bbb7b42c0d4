"""Images, which are built once for the whole suite."""

import os
import shutil
from pathlib import Path

import pytest

from tests.deploy.commands import package
from tests.deploy.engine import BASE, Engine
from tests.support import onnx_models
from tests.support.modules import pack
from tests.support.repository import Repository

_WAIT = """
#include <shunter/abi.h>
#include <sys/time.h>
#include <unistd.h>

SHUNTER_KERNEL(wait_until) {
  const double moment = *(const double*)call->arguments[0].buffer.data;
  for (struct timeval now; gettimeofday(&now, 0), now.tv_sec + now.tv_usec / 1e6 < moment;) {
    usleep(5000);
  }
  *(double*)call->arguments[1].buffer.data = moment + 1;
  return 0;
}
"""

_LATE = """
name: "late"
kernels { name: "wait_until" code { data { file: "kernels.c" } } }
entry_points {
  name: "forward"
  inputs { name: "x" type: F64 shape: "1" }
  outputs { name: "y" type: F64 shape: "1" }
  programs { targets: "cpu" commands { dispatch { kernel: "wait_until" grid: "1"
    arguments { read { buffer: "x" } } arguments { write { buffer: "y" } } } } }
}
"""


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A repository. `adds` gives x + 3, and `late` gives x + 1 once the Unix time is x."""
    repository = Repository(tmp_path_factory.mktemp("repository") / "models")
    repository.add("adds", onnx_models.adds(3))
    repository.add("late", pack(tmp_path_factory.mktemp("late"), _LATE, {"kernels.c": _WAIT}))
    return repository.path


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """$SHUNTER_IMAGE_STORE keeps images and their layers from one run to the next."""
    kept = os.environ.get("SHUNTER_IMAGE_STORE")
    store = Path(kept) if kept else tmp_path_factory.mktemp("images")
    engine = Engine(store)
    yield engine
    engine.close()
    if not kept:
        shutil.rmtree(store)


@pytest.fixture(scope="session")
def cpu_image(engine):
    return engine.build_target("cpu")


@pytest.fixture(scope="session")
def debian_machine(engine, tmp_path_factory):
    """A bare Debian on which apt has installed the .deb, systemd, and what the example needs."""
    context = tmp_path_factory.mktemp("machine")
    shutil.copy(package(".deb"), context / "shunter.deb")
    install = "DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends"
    (context / "Dockerfile").write_text(f"""
        FROM {BASE}
        RUN apt-get update -qq && {install} systemd gcc libc6-dev python3-sklearn
        COPY shunter.deb /
        RUN {install} /shunter.deb
    """)
    return engine.build("localhost/machine", context)


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for name, value in report.user_properties:
            terminalreporter.write_line(f"{name}: {value}")
