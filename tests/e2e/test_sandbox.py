"""What a module's code can and cannot do to the machine."""

import ctypes
import errno
import os

import numpy as np
import pytest
import shunter

from tests.conformance import manifests as m
from tests.support.daemon import Daemon
from tests.support.modules import pack

# Each is an expression that is negative if it fails. `path` is the call's text.
ATTEMPTS = {
    "read": "open(path, O_RDONLY)",
    "write": "open(path, O_WRONLY | O_CREAT, 0600)",
    "remove": "unlink(path)",
    "mode": "chmod(path, 0777)",
    "network": "socket(AF_INET, SOCK_STREAM, 0)",
    "local": "socket(AF_UNIX, SOCK_STREAM, 0)",
    "datagrams": "socketpair(AF_UNIX, SOCK_DGRAM, 0, (int[2]){0})",
    "run": "execl(path, path, NULL)",
    "fork": "({ int child = fork(); if (child == 0) _exit(0); child; })",
    "signal": "kill(getppid(), 0)",
    "owner": "fcntl(0, F_SETOWN, getppid())",
}
SOURCE = """#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <shunter/abi.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>
""" + "".join(
    f"""SHUNTER_KERNEL(try_{name}) {{
      const char* path = call->arguments[0].buffer.data;
      *(int32_t*)call->arguments[1].buffer.data = ({attempt}) < 0 ? errno : 0;
      return 0;
    }}\n"""
    for name, attempt in ATTEMPTS.items()
)
MANIFEST = 'name: "attempts"' + "".join(
    f'kernels {{ name: "try_{name}" code {{ data {{ file: "k.c" }} }} }}'
    + m.entry(
        name,
        m.dimensions("n"),
        m.takes("path", "U8"),
        m.gives("y", "I32", []),
        m.program(
            m.dispatch(f"try_{name}", [1], 'read { buffer: "path" }', m.write("y")), targets=["cpu"]
        ),
    )
    for name in ATTEMPTS
)

LANDLOCK_CREATE_RULESET = 444
needs_landlock = pytest.mark.skipif(
    ctypes.CDLL(None).syscall(LANDLOCK_CREATE_RULESET, None, 0, 1) < 1,
    reason="the kernel has no Landlock",
)


@pytest.fixture(scope="module")
def attempts(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("attempts"), MANIFEST, {"k.c": SOURCE})


@pytest.fixture
def start(attempts, tmp_path, request):
    """Gives a daemon, and a function that gives an attempt's errno."""

    def start(*flags):
        daemon = Daemon(tmp_path / "daemon", ["--devices", "cpu", *flags])
        request.addfinalizer(daemon.__exit__)
        client = shunter.connect(daemon.address)
        request.addfinalizer(client.close)
        model = client.load(attempts)

        def attempt(name, path="/"):
            return int(model.using(entry=name)(np.frombuffer(os.fsencode(path) + b"\0", np.uint8)))

        return daemon, attempt

    return start


def test_a_module_has_no_network_and_no_other_process(start, tmp_path):
    _, attempt = start()
    for name in ("network", "local", "datagrams", "fork", "signal", "owner"):
        assert attempt(name) == errno.EPERM, name
    assert attempt("run", "/bin/true") == attempt("mode", tmp_path) == errno.EPERM


@needs_landlock
def test_a_module_has_only_its_own_files(start, tmp_path):
    secret, allowed = tmp_path / "secret", tmp_path / "allowed"
    secret.write_text("key")
    allowed.write_text("table")
    daemon, attempt = start("--sandbox-read", str(allowed))
    (stored,) = (daemon.state_dir / "modules").iterdir()
    for path in (secret, stored, f"/proc/{daemon.pid}/environ", f"/proc/self/root/{secret}"):
        assert attempt("read", path) == errno.EACCES, path
    for path in (secret, allowed, stored, tmp_path / "new"):
        assert attempt("write", path) == errno.EACCES, path
    assert attempt("remove", stored) == errno.EACCES
    own = daemon.state_dir / "cache" / "own"
    assert [attempt("read", allowed), attempt("write", own), attempt("remove", own)] == [0, 0, 0]


def test_the_sandbox_can_be_turned_off(start, tmp_path):
    _, attempt = start("--no-sandbox")
    assert [attempt("network"), attempt("signal"), attempt("write", tmp_path / "new")] == [0, 0, 0]
