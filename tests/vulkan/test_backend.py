"""Runs device_test.cc on the first device, and on the stand-in for a discrete card."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import vulkan


@pytest.mark.parametrize("stand_in", [None, "plain", "imports"])
def test_device(tmp_path, stand_in):
    environment = {"SHUNTER_VULKAN_VALIDATE": str(int(not vulkan.survey().problem))}
    if stand_in is not None:
        environment |= vulkan.stand_in_environment(tmp_path, stand_in)
    program = Path(shutil.which("shunterd")).parents[1] / "tests/bin/vulkan_device"
    done = subprocess.run(
        [program], capture_output=True, text=True, env=os.environ | environment, timeout=120
    )
    output = done.stdout + done.stderr
    assert done.returncode == 0 and "[       OK ]" in output, output
    assert "Vulkan validation error" not in output
