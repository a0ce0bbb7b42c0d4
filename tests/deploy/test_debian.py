"""The .deb on a bare Debian, under a real systemd."""

import pytest

from tests.deploy.commands import AGREES, attempt, run
from tests.support.daemon import eventually

EXAMPLE = ["python3", "/usr/share/shunter/examples/digits/run.py"]


@pytest.fixture
def on_machine(engine, debian_machine, models):
    """The start of a command that runs there. systemd needs SYS_ADMIN to confine a service."""
    flags = ["--systemd=always", "--cap-add=SYS_ADMIN", f"--volume={models}:/srv/shunter/models:ro"]
    with engine.started(*flags, debian_machine, "/lib/systemd/systemd") as container:
        there = [*engine.podman, "exec", container]
        eventually(
            lambda: attempt(*there, "systemctl", "is-active", "basic.target").returncode == 0
        )
        yield there
        print(attempt(*there, "journalctl", "-u", "shunter").stdout)


def test_it_runs_the_example(engine, debian_machine):
    assert AGREES in run(*engine.run_command("--rm", debian_machine, *EXAMPLE))


def test_the_service_serves_confined_and_goes_with_the_package(on_machine, record_property):
    assert attempt(*on_machine, "systemctl", "is-active", "shunter").stdout == "inactive\n"
    run(*on_machine, "systemctl", "enable", "--now", "shunter")
    eventually(lambda: "adds" in attempt(*on_machine, "shunter", "list").stdout)
    assert AGREES in run(*on_machine, *EXAMPLE, "--address", "unix:/run/shunter/socket")

    pid = run(*on_machine, "systemctl", "show", "--value", "-p", "MainPID", "shunter").strip()
    status = run(*on_machine, "cat", f"/proc/{pid}/status")
    assert "Uid:\t0\t" not in status and "CapBnd:\t0000000000000000" in status
    mounts = [line.split() for line in run(*on_machine, "cat", f"/proc/{pid}/mounts").splitlines()]
    assert [options for _, path, _, options, *_ in mounts if path == "/"][-1].startswith("ro,")
    assert "warning" not in run(*on_machine, "journalctl", "-t", "shunterd")
    rating = run(*on_machine, "systemd-analyze", "security", "--threshold=25", "shunter")
    record_property("systemd's exposure level, of 10", rating.rsplit(":", 1)[1].split()[0])

    run(*on_machine, "dpkg", "--install", "/shunter.deb")
    assert run(*on_machine, "systemctl", "is-active", "shunter") == "active\n"
    assert (
        run(*on_machine, "systemctl", "show", "--value", "-p", "MainPID", "shunter").strip() != pid
    )
    run(*on_machine, "dpkg", "--purge", "shunter")
    assert attempt(*on_machine, "systemctl", "is-active", "shunter").stdout == "inactive\n"
    for path in ("/var/lib/shunter", "/usr/lib/python3/dist-packages/shunter", "/etc/shunter"):
        assert attempt(*on_machine, "test", "-e", path).returncode == 1, path
