"""Runs a real shunterd, found on PATH, for a test or a benchmark.

$SHUNTER_TEST_WRAPPER is a command to run it under, such as
"compute-sanitizer --target-processes all". The daemon then fails its test if the wrapper reports
errors. One given `--devices cpu` runs bare, since that tool fails a program that never calls CUDA.
An error from Vulkan's validation layer fails the test in the same way.
"""

from __future__ import annotations

import contextlib
import http.client
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import ssl
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

START_SECONDS = 120
STOP_SECONDS = 60

_READY = re.compile(r"^shunterd ready grpc=(\S+) http=(\S+)\n", re.MULTILINE)
_CHECKER_ERRORS = re.compile(r"ERROR SUMMARY: [1-9]|Vulkan validation error.*")


def eventually(condition: Callable[[], object], seconds: float = 30) -> None:
    """Waits for what another process does with no word to this one."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.005)


def _find_daemon(pid: int) -> int | None:
    """The shunterd that is `pid` or lies below it."""
    with contextlib.suppress(OSError):
        if Path(f"/proc/{pid}/comm").read_text().strip() == "shunterd":
            return pid
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                if found := _find_daemon(int(child)):
                    return found
    return None


def _configuration(start: str, tenants: Mapping[str, Mapping[str, object]]) -> str:
    lines = ["version = 1", start]
    for name, keys in tenants.items():
        lines += [f"[tenants.{name}]", *(f"{key} = {json.dumps(keys[key])}" for key in keys)]
        lines += ["[[credentials]]", f'tenant = "{name}"', f'token = "{Daemon.token(name)}"']
        lines.append('roles = ["invoke", "load", "admin"]')
    return "\n".join(lines) + "\n"


class Daemon:
    """A daemon on free loopback ports, with its state and log in `directory`. It starts at once."""

    address: str
    http_address: str
    pid: int

    def __init__(
        self,
        directory: Path,
        args: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        devices: str | None = "cpu,cuda",
        tenants: Mapping[str, Mapping[str, object]] | None = None,
        config: str = "",
        ca: Path | None = None,
        launcher: Sequence[str] = (),
    ) -> None:
        """`devices` serves if `args` name none, and None leaves them to the daemon.

        `tenants` have those keys, and each a `token` with every role. `config` is more of the file.
        `ca` is for this object's own requests, if the daemon has TLS. `launcher` is a command that
        becomes the one that follows it.
        """
        directory.mkdir(parents=True, exist_ok=True)
        self.state_dir = directory / "state"
        self.args = list(args)
        if "--devices" not in args and devices is not None:
            self.args += ["--devices", devices]
        if tenants or config:
            (directory / "shunter.toml").write_text(_configuration(config, tenants or {}))
            self.args += ["--config", str(directory / "shunter.toml")]
        self._admin = self.token(next(iter(tenants))) if tenants else None
        self._ca = ca
        self._launcher = list(launcher)
        self.env = dict(env or {})
        self._log = directory / "shunterd.log"
        self._output = directory / "shunterd.out"
        cpu_only = ("--devices", "cpu") in itertools.pairwise(args)
        self._wrapper = [] if cpu_only else shlex.split(os.environ.get("SHUNTER_TEST_WRAPPER", ""))
        # The checker, and the stand-in for a driver, reach other processes.
        if (self._wrapper or "STAND_IN_ONNXRUNTIME" in self.env) and "--no-sandbox" not in args:
            self.args.append("--no-sandbox")
        # A socket's path is limited to 107 bytes, which a test's own directory can exceed.
        self._socket_directory = tempfile.TemporaryDirectory(prefix="shunter-")
        self.socket_path = Path(self._socket_directory.name) / "socket"
        self.unix_address = f"unix:{self.socket_path}"
        self._start("127.0.0.1:0", "127.0.0.1:0")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.stop()
        finally:
            self._socket_directory.cleanup()

    @property
    def log(self) -> str:
        """What the daemon and its workers have written to stderr, over all restarts."""
        return self._log.read_text(errors="replace")

    @staticmethod
    def token(tenant: str) -> str:
        return f"the-secret-token-of-{tenant}"

    def get(self, path: str) -> tuple[int, str]:
        """The status and body of an HTTP GET, by the first tenant if there is one."""
        return self.request("GET", path, self._admin)

    def request(self, method: str, path: str, token: str | None = None) -> tuple[int, str]:
        connection = http.client.HTTPConnection(self.http_address)
        if self._ca:
            context = ssl.create_default_context(cafile=self._ca)
            connection = http.client.HTTPSConnection(self.http_address, context=context)
        with contextlib.closing(connection):
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self) -> dict[str, float]:
        lines = [line for line in self.get("/metrics")[1].splitlines() if not line.startswith("#")]
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}

    def stop(self) -> None:
        """Sends SIGTERM, and raises unless the exit is clean. Does nothing after stop or kill."""
        if not self._ended:
            self._check_exit(self._end(signal.SIGTERM))

    def wait(self) -> None:
        """As stop, for a daemon that has had its signal already."""
        self._check_exit(self._end(None))

    def _check_exit(self, code: int) -> None:
        report = self._output.read_text(errors="replace") + self.log
        if found := _CHECKER_ERRORS.search(report):
            raise RuntimeError(f"a checker reported: {found[0]}\n{report[-20000:]}")
        if code != 0:
            raise RuntimeError(f"shunterd did not end cleanly (status {code}):\n{report[-20000:]}")

    def kill(self) -> None:
        """Sends SIGKILL to the daemon alone, not to its workers."""
        if not self._ended:
            self._end(signal.SIGKILL)

    def restart(self) -> None:
        """Stops it if it runs, and starts it with the same state and addresses."""
        self.stop()
        self._start(self.address, self.http_address)

    def _start(self, listen: str, http: str) -> None:
        program = shutil.which("shunterd")
        if program is None:
            raise RuntimeError("shunterd is not on PATH; run this through ./dev exec")
        command = [*self._launcher, *self._wrapper, program, "--listen", listen, "--http", http]
        command += ["--socket", str(self.socket_path), "--state-dir", str(self.state_dir)]
        with self._log.open("ab") as log, self._output.open("wb") as output:
            self._process = subprocess.Popen(
                command + self.args,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                env=os.environ | self.env,
            )
        self._ended = False
        self.pid = self._process.pid
        try:
            self.address, self.http_address = self._await_ready()
        except BaseException:
            self.kill()
            raise
        self.pid = _find_daemon(self.pid) or self.pid

    def _await_ready(self) -> tuple[str, str]:
        # Output goes to a file because a wrapper may write more than an unread pipe holds.
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            if ready := _READY.search(self._output.read_text(errors="replace")):
                return ready[1], ready[2]
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = self._process.wait(0.01)
                raise RuntimeError(f"shunterd exited with status {code}:\n{self.log}")
        raise RuntimeError(f"shunterd was not ready within {START_SECONDS} s:\n{self.log}")

    def _end(self, number: signal.Signals | None) -> int:
        self._ended = True
        if number and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
        try:
            return self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._process.kill()
            return self._process.wait()
