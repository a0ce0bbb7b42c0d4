"""A CPU device's shared scratch needs no room for both its old size and its new one."""

import shunter

from tests.conformance.calls import PATIENCE
from tests.support.daemon import Daemon
from tests.support.errors import fails
from tests.support.modules import pack

MIB = 1 << 20
MANIFEST = """name: "scratch"
entry_points { name: "forward" outputs { name: "y" type: U8 shape: "4" }
  programs { targets: "cpu" scratch { name: "t" size: "%d" }
    commands { fill { to { buffer: "t" } byte: 1 } }
    commands { copy { from { buffer: "t" size: "4" } to { buffer: "y" } } } } }"""


def test_scratch_grows_and_shrinks_beside_a_call_that_waits(tmp_path):
    flags = ["--devices", "cpu", "--memory-budget", "64MiB"]
    with Daemon(tmp_path / "daemon", flags) as daemon, shunter.connect(daemon.address) as client:
        small, large, too_large = (
            client.load(pack(tmp_path / str(size), MANIFEST % (size * MIB)))
            for size in (30, 40, 65)
        )
        y, go = client.zeros("cpu:0", [4], "uint8"), client.timeline()
        small()
        waiting = client.queue("cpu:0").call(small, [], [y], wait=[(go, 1)])
        assert large().tolist() == [1] * 4
        client.buffer("cpu:0", 30 * MIB).release()
        with fails("RESOURCE_EXHAUSTED", "scratch"):
            too_large()
        go.signal(1)
        waiting.wait(PATIENCE)
        assert y.numpy().tolist() == [1] * 4
