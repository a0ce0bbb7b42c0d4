"""The bundled example."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import shunter

from tests.support.daemon import Daemon

EXAMPLE = Path(__file__).parents[2] / "clients/examples/digits/run.py"


@pytest.mark.parametrize("starts_its_own", [True, False])
def test_the_example_classifies_digits_on_every_device(tmp_path, starts_its_own):
    pytest.importorskip("sklearn", reason="the example's data and training need scikit-learn")
    with Daemon(tmp_path, devices=None) as daemon, shunter.connect(daemon.address) as client:
        arguments = [] if starts_its_own else ["--address", daemon.unix_address]
        output = subprocess.check_output([sys.executable, EXAMPLE, *arguments], text=True)
        devices = client.devices()
    accuracies = [float(found) for found in re.findall(r"accuracy +([\d.]+)%", output)]
    assert len(accuracies) + output.count("left out: no compiler") == len(devices)
    assert min(accuracies) > 95
    assert output.count("agrees with scikit-learn") == len(accuracies)
