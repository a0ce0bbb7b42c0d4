"""Vulkan applications, under the validation layer: the example, and application_test.cc."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import shunter

from tests.support import vulkan
from tests.support.daemon import Daemon
from tests.support.modules import pack
from tests.vulkan.shaders import scale

LAYER = "VK_LAYER_KHRONOS_validation"
# Debian 12's layer stalls, and then reports a fault of its own, if one thread's wait ends before
# it has recorded another's signal. So only tests of memory get its stateful checks.
STATEFUL = {"VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"}
STATELESS = {"VK_LAYER_DISABLES": "VK_VALIDATION_FEATURE_DISABLE_CORE_CHECKS_EXT"}
RIGHT = "100000 of 100000 right\n"


class Drivers(NamedTuple):
    """Variants of the stand-in, or None for those that are installed, and what should follow."""

    daemon: str | None
    application: str | None
    route: str
    suites: str


ALWAYS = "Memory.* Semaphores.*"
BRIDGED = "host memory, in bridged, out bridged"
CASES = {
    "installed": Drivers(None, None, "", f"{ALWAYS} MemoryFds.* WithoutHostImport.*"),
    "fds": Drivers(
        "plain",
        "application",
        "device memory, in by fd, out by fd",
        f"{ALWAYS} MemoryFds.* StandIn.* StandInSemaphores.*",
    ),
    "daemon_exports_nothing": Drivers("bare", "application,imports", BRIDGED, ALWAYS),
    "other_driver": Drivers("imports", None, BRIDGED, f"{ALWAYS} OtherDriver.*"),
}


class Application(NamedTuple):
    daemon: Daemon
    environment: dict[str, str]

    def run(self, *command, checks=STATELESS, **variables):
        environment = os.environ | self.environment | variables
        environment |= {"SHUNTER_ADDRESS": self.daemon.address, "DAEMON_PID": str(self.daemon.pid)}
        if validated := not vulkan.survey().problem:
            environment |= checks | {"VK_INSTANCE_LAYERS": LAYER, "VK_LOADER_DEBUG": "layer"}
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=120, check=False
        )
        assert not validated or re.search(f"Insert instance layer .?{LAYER}", done.stderr)
        assert "Validation Error" not in done.stdout + done.stderr
        return done

    def example(self, *arguments, **variables):
        return self.run("shunter-example-vulkan", *arguments, **variables)

    def check(self, suites):
        program = Path(shutil.which("shunterd")).parents[1] / "tests/bin/vulkan_application"
        for suite in suites.split():
            checks = STATELESS if "Semaphores" in suite or "Death" in suite else STATEFUL
            done = self.run(program, f"--gtest_filter={suite}", checks=checks)
            assert done.returncode == 0, done.stdout + done.stderr[-2000:]
            assert f"[       OK ] {suite.rstrip('*')}" in done.stdout


@contextlib.contextmanager
def start(directory, case):
    drivers = CASES[case]
    environment = {}
    if drivers.application:
        environment = vulkan.stand_in_environment(directory, drivers.application)
    elif drivers.daemon and vulkan.survey().devices[0].name != vulkan.find_lavapipe():
        pytest.skip("the application would choose a card, and the stand-in is lavapipe's")
    with vulkan.start(directory / "daemon", stand_in=drivers.daemon) as daemon:
        yield Application(daemon, environment)


def publish(application, module):
    with shunter.connect(application.daemon.address) as client:
        client.load(module, name="model")


@pytest.mark.parametrize("case", CASES)
def test_the_example_passes_frames_through_a_model(tmp_path, case):
    with start(tmp_path, case) as application:
        publish(application, scale(tmp_path))
        done = application.example("model")
        assert done.stdout.startswith(f"vulkan:0: {CASES[case].route}"), done.stderr[-2000:]
        assert done.stdout.endswith(RIGHT) and done.returncode == 0


DOUBLE_ON_CPU = """name: "double" kernels { name: "twice" code { data { file: "twice.c" } } }
  entry_points { name: "forward"
    inputs { name: "x" type: F32 shape: "100000" } outputs { name: "y" type: F32 shape: "100000" }
    programs { targets: "cpu" commands { dispatch { kernel: "twice" grid: "1"
      arguments { read { buffer: "x" } } arguments { write { buffer: "y" } } } } } }"""
TWICE = """#include <shunter/abi.h>
SHUNTER_KERNEL(twice) {
  const float* x = call->arguments[0].buffer.data;
  float* y = call->arguments[1].buffer.data;
  for (int i = 0; i < 100000; ++i) y[i] = 2 * x[i];
  return 0;
}"""


def test_the_example_needs_no_vulkan_in_the_daemon(tmp_path, lavapipe):
    with Daemon(tmp_path / "daemon", ["--devices", "cpu"]) as daemon:
        application = Application(
            daemon, vulkan.stand_in_environment(tmp_path, "application,imports")
        )
        publish(application, pack(tmp_path, DOUBLE_ON_CPU, {"twice.c": TWICE}))
        assert application.example("model", "cpu:0").stdout == f"cpu:0: {BRIDGED}: {RIGHT}"
        assert "no device on this card" in application.example("model").stderr
        remote = application.example("model", "cpu:0", SHUNTER_TRANSPORT="grpc")
        assert "needs a local connection" in remote.stderr


@pytest.mark.parametrize("case", ["installed", "fds"])
def test_the_example_ends_with_the_cause_of_a_failure(tmp_path, case):
    with start(tmp_path, case) as application:
        done = application.example("absent")
        assert done.returncode == 1 and re.search('no module "absent"', done.stderr)


def test_a_driver_that_shares_nothing_names_both_refusals(tmp_path):
    with start(tmp_path, "daemon_exports_nothing") as application:
        done = application.example("model", STAND_IN_VULKAN="application")
        assert re.search("cannot be mapped or exported.*INVALID_EXTERNAL_HANDLE", done.stderr)


@pytest.mark.parametrize("case", CASES)
def test_an_application(tmp_path, case):
    with start(tmp_path, case) as application:
        application.check(CASES[case].suites)


@pytest.mark.parametrize("case", ["installed", "fds"])
def test_an_application_outlives_the_worker(tmp_path, case):
    with start(tmp_path, case) as application:
        application.check("Death.SemaphoresOutliveTheWorker")


@pytest.mark.parametrize("case", ["installed", "fds"])
def test_an_application_outlives_the_daemon(tmp_path, case):
    with start(tmp_path, case) as application:
        application.check("Death.WaitsAreReleasedWhenTheDaemonDies")
        application.daemon.kill()


def test_an_application_shares_a_cuda_devices_memory(tmp_path):
    with Daemon(tmp_path, ["--devices", "cpu,cuda"]) as daemon:
        with shunter.connect(daemon.address) as client:
            cards = [each.uuid for each in client.devices() if each.target == "cuda"]
        if vulkan.survey().devices[0].uuid not in cards:
            pytest.skip("the first Vulkan device is not a CUDA card")
        Application(daemon, {}).check("Cuda.*")
