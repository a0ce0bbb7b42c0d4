"""A GPU's figures, from stand-ins for CUDA and NVML."""

import ctypes.util
import subprocess
from pathlib import Path

import pytest

from tests.monitoring.scrapes import Scrape, lint, overview
from tests.support.card import Card, needs_stand_in
from tests.support.daemon import Daemon, eventually

pytestmark = needs_stand_in

UUID = "GPU-00000000-0000-0000-0000-000000000000"


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    env, folder = Card().env, tmp_path_factory.mktemp("nvml")
    source, library = Path(__file__).with_name("nvml.c"), folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return env | {"SHUNTER_CUDA_LIBRARY_PATH": f"{folder}:{env['SHUNTER_CUDA_LIBRARY_PATH']}"}


def readers(daemon):
    tasks = Path(f"/proc/{daemon.pid}/task").glob("*/children")
    children = [Path("/proc", pid) for task in tasks for pid in task.read_text().split()]
    return [child for child in children if "--gauges" in (child / "cmdline").read_text()]


def test_the_figures_come_under_both_names_and_the_front_loads_no_driver(tmp_path, env):
    with Daemon(tmp_path, env=env) as daemon:
        assert not readers(daemon)
        eventually(lambda: Scrape(daemon).values("nv_gpu_utilization"))
        scrape = Scrape(daemon)
        for ours, tritons, value in [
            ("utilization_ratio", "gpu_utilization", 0.75),
            ("memory_used_bytes", "gpu_memory_used_bytes", 3 << 30),
            ("memory_limit_bytes", "gpu_memory_total_bytes", 8 << 30),
            ("power_watts", "gpu_power_usage", 250.5),
            ("power_limit_watts", "gpu_power_limit", 700),
            ("energy_joules_total", "energy_consumption", 5e9),
        ]:
            for name in (f"shunter_gpu_{ours}", f"nv_{tritons}"):
                assert scrape.values(name, gpu_uuid=UUID) == [value]
        assert not scrape.values("shunter_gpu_temperature_celsius")
        assert scrape.values("shunter_device_info", device="cuda:0", gpu_uuid=UUID) == [1]
        assert not lint(scrape.text)
        gpu, cpu = overview(daemon)["devices"][:2]
        assert (gpu["gpu_watts"], gpu["gpu_celsius"]) == (250.5, None) and "gpu_watts" not in cpu
        assert "libnvidia-ml" not in Path(f"/proc/{daemon.pid}/maps").read_text()
        (reader,) = readers(daemon)
    assert not reader.exists()


@pytest.mark.parametrize("fault", ["hang", "crash"])
def test_a_faulty_library_costs_only_its_own_figures(tmp_path, env, fault):
    with Daemon(tmp_path, env=env | {"STAND_IN_NVML": fault}) as daemon:
        for _ in range(3):
            scrape = Scrape(daemon)
            assert scrape.total("shunter_device_ready", device="cuda:0") == 1
            assert not scrape.values("nv_gpu_utilization")
        assert daemon.log.count("NVML has failed") == (fault == "crash")
        stuck = readers(daemon)
        assert len(stuck) == (fault == "hang")
        daemon.kill()
    eventually(lambda: not any((reader / "exe").exists() for reader in stuck))


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has NVML")
def test_a_missing_library_is_mentioned_once(tmp_path):
    with Daemon(tmp_path, env=Card().env) as daemon:
        for _ in range(3):
            assert not Scrape(daemon).values("nv_gpu_utilization")
        assert daemon.log.count("for lack of libnvidia-ml.so.1") == 1
