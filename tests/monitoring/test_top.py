"""`shunter top`, into a pipe and on a terminal."""

import contextlib
import json
import os
import pty
import re
import select
import signal
import subprocess
import termios

import pytest

from tests.monitoring.scrapes import HOSTILE, overview
from tests.monitoring.traffic import connect, loaded_daemon, named_session
from tests.support.daemon import eventually

HOME = "\x1b[H"
OWN_CODES = re.compile(r"\x1b\[(?:[\d;]*m|K|J)")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, sample_module):
    with (
        loaded_daemon(tmp_path_factory.mktemp("loaded"), sample_module, HOSTILE) as daemon,
        named_session(daemon, "\x1b]0;x\x07\r\n\x9b2J", "web"),
    ):
        yield daemon


def top(daemon, *flags, token):
    command = ["shunter", "--address", daemon.address, "top", *flags]
    env = os.environ | {"SHUNTER_TOKEN": token}
    return subprocess.run(command, capture_output=True, text=True, env=env)


class OnTerminal:
    def __init__(self, daemon, lines, columns, token=""):
        self.keys, self.screen = pty.openpty()
        termios.tcsetwinsize(self.screen, (lines, columns))
        self.modes, self.output = termios.tcgetattr(self.screen), ""
        self.process = subprocess.Popen(
            ["shunter", "--address", daemon.address, "top", "--interval", "0.25"],
            stdin=self.screen,
            stdout=self.screen,
            env=os.environ | {"SHUNTER_TOKEN": token},
        )

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.keys)
        os.close(self.screen)

    def frames(self):
        """The lines of each that is complete."""
        while select.select([self.keys], [], [], 0)[0]:
            self.output += os.read(self.keys, 1 << 16).decode("ascii")
        return [OWN_CODES.sub("", each).split("\r\n") for each in self.output.split(HOME)[1:-1]]

    def await_headline(self, start):
        seen = len(self.frames())
        eventually(lambda: any(each[0].startswith(start) for each in self.frames()[seen:]))


def test_a_pipe_gets_one_plain_screen(daemon):
    result = top(daemon, token=daemon.token("web"))
    assert result.returncode == 0
    assert re.fullmatch(r"[ -~\n]*", result.stdout)
    for row in [
        r"Shunter: ready, up ",
        r"cpu:0 +\[.{10}\] +\d+% +[1-9]",
        r"sample +[1-9][\d.]* +0 ",
        r"lookup +[1-9][\d.]* +[1-9]",
        r"<img src=x ",
        r"web +[1-9]",
        r"\S+, pid \d+ +batch +[1-9].* local$",
        r"\\x1b\]0;x\\x07\\x0d\\x0a\\xc2\\x9b2J +web .* gRPC$",
        r"\S+, pid \d+ +cpu:0 +7 +1 +waiting ",
    ]:
        assert re.search(f"^{row}", result.stdout, re.MULTILINE), (row, result.stdout)


def test_json_is_the_overview(daemon):
    shown = json.loads(top(daemon, "--json", token=daemon.token("web")).stdout)
    assert shown.keys() == overview(daemon, "web").keys() and shown["version"] == 1


def test_a_long_list_keeps_the_busiest_and_counts_the_rest(daemon):
    with connect(daemon, "web") as client:
        queues = [client.queue("cpu:0") for _ in range(200)]
        with connect(daemon, "web") as other:
            queues += [other.queue("cpu:0") for _ in range(200)]
            eventually(lambda: overview(daemon, "web")["left_out"] == {"queues": 402 - 256})
            assert overview(daemon, "web")["queues"][0]["depth"] == 1


@pytest.mark.parametrize("interval", ["0", "-1", "nan", "1e99"])
def test_a_bad_interval_is_refused(daemon, interval):
    result = top(daemon, f"--interval={interval}", token=daemon.token("web"))
    assert result.returncode == 1 and "--interval takes from 0.25" in result.stderr


def test_a_stranger_is_refused(daemon):
    result = top(daemon, token="a-token-that-nobody-has")
    assert result.returncode == 1 and "UNAUTHENTICATED" in result.stderr and not result.stdout


@pytest.mark.parametrize(("lines", "columns", "key"), [(24, 80, "q"), (14, 40, ""), (2, 3, "q")])
def test_it_fits_the_terminal_and_leaves_it_as_it_was(daemon, lines, columns, key):
    with contextlib.closing(OnTerminal(daemon, lines, columns, daemon.token("web"))) as run:
        eventually(lambda: len(run.frames()) >= 2)
        for frame in run.frames():
            assert len(frame) <= lines
            assert all(len(line) < columns and line.isprintable() for line in frame)
        if key:
            os.write(run.keys, key.encode())
        else:
            run.process.send_signal(signal.SIGINT)
        eventually(lambda: run.frames() and run.output.endswith("\x1b[?25h\x1b[?1049l"))
        assert run.process.wait(30) == 0
        assert termios.tcgetattr(run.screen) == run.modes


def test_it_outlasts_a_restart(own_daemon):
    with contextlib.closing(OnTerminal(own_daemon, 24, 80)) as run:
        run.await_headline("Shunter: ready")
        own_daemon.stop()
        run.await_headline("No answer")
        own_daemon.restart()
        run.await_headline("Shunter: ready")
