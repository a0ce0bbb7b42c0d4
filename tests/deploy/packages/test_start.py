"""What an operator sees when the daemon starts, or cannot."""

import os
import socket
import statistics
import subprocess
import time

import pytest

from tests.deploy.commands import attempt, run


def command(state, changes=()):
    flags = {"--listen": "127.0.0.1:0", "--http": "127.0.0.1:0", "--devices": "cpu"}
    flags |= {"--state-dir": state, **dict(changes)}
    return ["shunterd", *(f"{flag}={value}" for flag, value in flags.items())]


def only_line(*words, **options):
    done = attempt(*words, timeout=60, **options)
    assert done.returncode == 1 and not done.stdout
    (line,) = done.stderr.splitlines()
    return line


def test_it_becomes_ready_and_the_time_is_reported(tmp_path, record_property):
    seconds = []
    for number in range(5):
        start = time.monotonic()
        with subprocess.Popen(command(tmp_path / str(number)), stdout=subprocess.PIPE) as daemon:
            line = daemon.stdout.readline()
            seconds.append(time.monotonic() - start)
            daemon.terminate()
        assert line.startswith(b"shunterd ready") and daemon.returncode == 0
    record_property("Start to ready, median ms", round(statistics.median(seconds) * 1e3))


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_a_taken_port(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        line = only_line(*command(tmp_path, {flag: address}))
    assert flag in line and address in line and "in use" in line


def test_a_missing_cuda_driver(tmp_path):
    if "libcuda.so.1 " in run("/sbin/ldconfig", "-p"):
        pytest.skip("this machine has the driver")
    assert "no NVIDIA driver" in only_line(*command(tmp_path, {"--devices": "cuda"}))


def test_a_missing_vulkan_driver(tmp_path):
    none = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    line = only_line(*command(tmp_path, {"--devices": "vulkan"}), env=os.environ | none)
    assert "Vulkan" in line and "driver" in line


@pytest.mark.parametrize("below", ["", "state"])
def test_an_unwritable_state_directory(tmp_path, below):
    tmp_path.chmod(0o555)
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    line = only_line(*powerless, *command(tmp_path / below))
    assert str(tmp_path) in line and "Permission denied" in line
