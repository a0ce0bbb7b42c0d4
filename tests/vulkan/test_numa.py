"""A worker goes to its card's node."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.vulkan.test_cards import connect

# hwloc then binds for real, to CPUs 0 and 1.
NODES = {"HWLOC_SYNTHETIC": "pack:2 numa:1(indexes=0,1000) core:1 pu:1", "HWLOC_THISSYSTEM": "1"}
# The stand-in's.
ADDRESS = "0abc:de:1f.7"


@pytest.fixture
def _card_on_second_node(tmp_path, monkeypatch):
    """Daemons start in a mount namespace of their own, in which sysfs says so."""
    if not {0, 1} <= os.sched_getaffinity(0):
        pytest.skip("it binds to CPUs 0 and 1")
    (tmp_path / "pci" / ADDRESS).mkdir(parents=True)
    (tmp_path / "pci" / ADDRESS / "numa_node").write_text("1000\n")
    script = 'mount --bind "$0" /sys/bus/pci/devices && exec "$@"'
    wrapper = shlex.join(["unshare", "-rm", "sh", "-c", script, str(tmp_path / "pci")])
    if subprocess.run(f"{wrapper} true", shell=True, capture_output=True, check=False).returncode:
        pytest.skip("this system gives no private mount namespace")
    # Its thread would unbind itself, whenever it first ran.
    monkeypatch.setenv("MESA_SHADER_CACHE_DISABLE", "true")
    for name, value in (NODES | {"SHUNTER_TEST_WRAPPER": wrapper}).items():
        monkeypatch.setenv(name, value)


@pytest.mark.usefixtures("_card_on_second_node")
@pytest.mark.parametrize(("variant", "node"), [("plain", 1000), ("bare", -1)])
def test_threads_go_to_the_node_of_a_card_that_gives_its_address(tmp_path, variant, node):
    with connect(tmp_path, variant) as client:
        card = client.devices()[0]
        assert (card.name, card.numa_node) == ("vulkan:0", node)
        threads = Path(f"/proc/{card.worker_pid}/task").iterdir()
        bound = [os.sched_getaffinity(int(thread.name)) == {1} for thread in threads]
        assert all(bound) if node >= 0 else not all(bound)
