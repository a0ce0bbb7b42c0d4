"""The bundled example."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import shunter

EXAMPLE = Path(__file__).parents[2] / "clients/examples/digits/run.py"


@pytest.mark.parametrize("own_daemon", [True, False])
def test_the_example_classifies_digits_on_every_device(shared_daemon, own_daemon):
    pytest.importorskip("sklearn", reason="the example's data and training need scikit-learn")
    arguments = [] if own_daemon else ["--address", shared_daemon.unix_address]
    output = subprocess.check_output([sys.executable, EXAMPLE, *arguments], text=True)
    accuracies = [float(found) for found in re.findall(r"accuracy +([\d.]+)%", output)]
    with shunter.connect(shared_daemon.address) as client:
        assert len(accuracies) + output.count("left out: no compiler") == len(client.devices())
    assert min(accuracies) > 95
    assert output.count("agrees with scikit-learn") == len(accuracies)
