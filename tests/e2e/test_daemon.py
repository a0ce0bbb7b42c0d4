"""shunterd as an operator meets it: flags, probes, metrics, logs and the state directory."""

import json
import stat
import subprocess

import numpy as np
import pytest
import shunter

from tests.support.daemon import Daemon
from tests.support.errors import fails

X = np.arange(4, dtype=np.float32)


def test_probes_answer(own_daemon):
    assert own_daemon.get("/healthz") == (200, "ok\n")
    assert own_daemon.get("/readyz") == (200, "ready\n")
    assert own_daemon.get("/other")[0] == 404
    assert stat.S_IMODE(own_daemon.socket_path.stat().st_mode) == 0o660


def test_metrics_count_what_happened(own_daemon, sample_module, monkeypatch):
    monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with shunter.connect(own_daemon.address) as client:
        model, buffer = client.load(sample_module), client.buffer("cpu:0", 1000)
        model(X), model(X)
        with fails("INVALID_ARGUMENT"):
            model(X.astype(int))
        client.queue("cpu:0").fill(buffer, 1).wait()
        metrics = own_daemon.metrics()
    expected = {
        'shunter_requests_total{code="OK",method="Invoke"}': 2,
        'shunter_requests_total{code="INVALID_ARGUMENT",method="Invoke"}': 1,
        'shunter_invoke_duration_seconds_count{device="cpu:0"}': 2,
        'shunter_submissions_total{code="OK",device="cpu:0"}': 1,
        'shunter_buffer_bytes{device="cpu:0"}': 1000,
        'shunter_device_ready{device="cpu:0"}': 1,
        "shunter_sessions": 1,
        "shunter_modules": 1,
    }
    assert {name: metrics.get(name) for name in expected} == expected


def test_json_logs_hold_one_object_a_line_whatever_the_text(tmp_path):
    state = tmp_path / 'a"\n\\b'
    flags = ["--devices", "cpu", "--log-format", "json"]
    with Daemon(state, flags) as daemon:
        second = start(daemon.state_dir, *flags)
    events = [json.loads(line) for line in (daemon.log + second.stderr).splitlines()]
    assert all(event.keys() == {"time", "level", "source", "message"} for event in events)
    assert events[-1]["level"] == "error" and 'a\\"\\n\\\\b' in events[-1]["message"]


def start(state, *flags):
    """Runs a daemon that is expected to refuse to start."""
    options = {"--listen": "127.0.0.1:0", "--http": "127.0.0.1:0", "--state-dir": state}
    options |= zip(flags[::2], flags[1::2], strict=True)
    command = ["shunterd", *(word for option in options.items() for word in option)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_a_daemon_that_cannot_start_says_why_on_its_last_line(own_daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "no-driver.json"))
    (tmp_path / "file").write_text("precious")
    for flag, value, reason in [
        ("--listen", own_daemon.address, "Address already in use"),
        ("--http", own_daemon.http_address, "Address already in use"),
        ("--listen", "8001", "is not HOST:PORT"),
        ("--listen", "0.0.0.0:0", "add --insecure"),
        ("--socket", own_daemon.socket_path, "another process is listening"),
        ("--socket", tmp_path / "file", "is not a socket"),
        ("--state-dir", own_daemon.state_dir, "another daemon is using"),
        ("--state-dir", tmp_path / "file" / "state", "Not a directory"),
        ("--devices", "vulkan", "no device to serve"),
    ]:
        result = start(tmp_path / "other", "--devices", "cpu", flag, value)
        assert result.returncode == 1 and reason in result.stderr.splitlines()[-1], flag
    assert (tmp_path / "file").read_text() == "precious"


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ("cpu,gpu", '"gpu": expected cpu, cuda, vulkan'),
        ("cuda@0", "expected cpu, cuda, vulkan"),
        ("cpu@", "a core or a rising range"),
        ("cpu@2-1", "a core or a rising range"),
        ("cpu@-1", "a core or a rising range"),
        ("cpu,cpu@8", "there is no core 8; this process may use cores 0 to 7"),
        ("cpu@3-4", "must be on one NUMA node; node 0 has cores 0 to 3"),
        (",".join(["cpu@0"] * 65), "limit of 64 devices"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_entry_of_devices_is_named(tmp_path, monkeypatch, entries, reason):
    monkeypatch.setenv("HWLOC_SYNTHETIC", "pack:2 numa:1 core:4 pu:2")
    result = start(tmp_path, "--devices", entries)
    assert result.returncode == 1 and reason in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--memory-budget", "lots"),
        ("--memory-budget", "-1"),
        ("--memory-budget", "99999999TiB"),
        ("--debug", "all"),
    ],
)
def test_a_bad_budget_or_debug_mode_is_named(tmp_path, flag, value):
    result = start(tmp_path, "--devices", "cpu", flag, value)
    assert result.returncode != 0 and flag in result.stderr


def test_the_memory_budget_limits_a_device(tmp_path):
    flags = ["--devices", "cpu", "--memory-budget", "64MiB"]
    with Daemon(tmp_path, flags) as daemon, shunter.connect(daemon.address) as client:
        with fails("RESOURCE_EXHAUSTED", "budget"):
            client.buffer("cpu:0", 65 << 20)
        assert client.buffer("cpu:0", 60 << 20).size == 60 << 20


def test_in_a_debug_mode_a_crash_names_its_command(tmp_path, sample_module):
    flags = ["--devices", "cpu", "--debug", "synchronous"]
    with Daemon(tmp_path, flags) as daemon, shunter.connect(daemon.address) as client:
        with fails("UNAVAILABLE", "signal 11", "while running sample/crash: command 0 (crash)"):
            client.load(sample_module).using(entry="crash")()
        assert "while running sample/crash" in daemon.log


@pytest.mark.parametrize("ending", [Daemon.stop, Daemon.kill])
def test_named_modules_survive_a_restart_and_others_do_not(own_daemon, sample_module, ending):
    with shunter.connect(own_daemon.address) as client:
        client.load(sample_module, name="kept")
        client.load(sample_module, name="dropped").unload()
        ending(own_daemon)
    own_daemon.restart()
    with shunter.connect(own_daemon.address) as client:
        np.testing.assert_array_equal(client.model("kept")(X), 2 * X)
        assert [list(module.names) for module in client.modules()] == [["kept"]]
        client.load(sample_module)
        client.unload("kept")
        ending(own_daemon)
    own_daemon.restart()
    assert not any((own_daemon.state_dir / "modules").iterdir())


def test_a_stored_module_that_was_damaged_is_named_and_can_be_replaced(own_daemon, sample_module):
    with shunter.connect(own_daemon.address) as client:
        client.load(sample_module, name="model")
    own_daemon.stop()
    (stored,) = (own_daemon.state_dir / "modules").iterdir()
    stored.write_bytes(stored.read_bytes()[:-1])
    own_daemon.restart()
    with shunter.connect(own_daemon.address) as client:
        with fails("DATA_LOSS", '"model" is damaged', "truncated"):
            client.model("model")
        np.testing.assert_array_equal(client.load(sample_module, name="model")(X), 2 * X)
    assert stored.read_bytes() == sample_module.read_bytes()
