"""How tests run Vulkan devices, and why they may have none.

$SHUNTER_REQUIRE_VULKAN makes their absence a failure: "validated" asks for any device with the
validation layer, and "hardware" for one that is not software.
"""

import functools
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import shunter

from tests.support.daemon import Daemon


class Survey(NamedTuple):
    devices: tuple[shunter.Device, ...] = ()
    # Why there are no devices, or else why they run without the validation layer.
    problem: str = ""


def is_software(device: shunter.Device) -> bool:
    return device.description.endswith(", in software")


def _look(validate: bool) -> Survey:
    environment = {"SHUNTER_VULKAN_VALIDATE": str(int(validate))}
    with (
        tempfile.TemporaryDirectory() as directory,
        Daemon(Path(directory), ["--devices", "cpu,vulkan"], environment) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        found = tuple(each for each in client.devices() if each.target == "vulkan")
        return Survey(found, "" if found else client.missing_devices()["vulkan"])


@functools.cache
def survey() -> Survey:
    if os.environ.get("SHUNTER_TEST_WRAPPER"):
        return Survey(problem="the daemon runs under a tool for CUDA")
    if shutil.which(os.environ.get("GLSLC", "glslc")) is None:
        return Survey(problem="glslc, which compiles the tests' kernels, is not on PATH")
    validated = _look(validate=True)
    if validated.devices:
        return validated
    bare = _look(validate=False)
    return Survey(bare.devices, bare.problem or validated.problem)


def find_lavapipe() -> str | None:
    names = (each.name for each in survey().devices if each.description.startswith("llvmpipe"))
    return next(names, None)


def stand_in_environment(directory: Path, variant: str) -> dict[str, str]:
    """Makes that variant of tests/vulkan/stand_in_driver.cc a process's only Vulkan driver."""
    if find_lavapipe() is None:
        pytest.skip("the stand-in for a discrete card needs lavapipe")
    library = Path(shutil.which("shunterd")).parents[1] / "tests/bin/libstand_in_vulkan.so"
    driver = {"library_path": str(library), "api_version": "1.3.0"}
    directory.mkdir(parents=True, exist_ok=True)
    manifest = directory / "driver.json"
    manifest.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
    return {"VK_DRIVER_FILES": str(manifest), "STAND_IN_VULKAN": variant}


def start(directory: Path, *args: str, others: str = "cpu", stand_in: str | None = None) -> Daemon:
    """A daemon with any Vulkan devices and `others`. A validation error makes its stop fail.

    With `stand_in`, its only Vulkan device is that variant of tests/vulkan/stand_in_driver.cc.
    """
    environment = {"SHUNTER_VULKAN_VALIDATE": str(int(not survey().problem))}
    if stand_in is not None:
        environment |= stand_in_environment(directory, stand_in)
    devices = others + ",vulkan" * bool(survey().devices)
    return Daemon(directory, ["--devices", devices, *args], environment)


def check_coverage() -> None:
    """Skips, or fails if more was required, unless there is a device with validation."""
    devices, problem = survey()
    required = os.environ.get("SHUNTER_REQUIRE_VULKAN")
    if required == "hardware" and all(map(is_software, devices)):
        pytest.fail(f"no Vulkan device is hardware: {problem or devices}")
    if problem:
        text = f"Vulkan ran without validation: {problem}" if devices else f"no Vulkan: {problem}"
        (pytest.fail if required == "validated" else pytest.skip)(text)
