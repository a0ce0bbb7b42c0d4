"""The Dockerfile's images, run with a read-only root, no capabilities and no network."""

import json

import pytest

from tests.deploy.commands import attempt, run
from tests.deploy.engine import LOCKED_DOWN
from tests.support.certificates import Authority
from tests.support.daemon import eventually

SOCKET = "--volume=socket:/run/shunter"

# It writes the input and reads the output through mappings, with no call to the daemon.
SHARER = """
import mmap, numpy as np, shunter
with shunter.connect("unix:/run/shunter/socket") as daemon:
    buffer = daemon.buffer("cpu:0", 4096)
    mapped = np.frombuffer(mmap.mmap(buffer.export().fd, 4096), np.float64)
    mapped[0] = 41
    x, y = buffer.view(np.float64, [1]), buffer.view(np.float64, [1], 2048)
    daemon.queue("cpu:0").call(daemon.model("late"), [x], [y]).wait()
    print(mapped[256])
"""


def await_health(engine, container):
    eventually(lambda: attempt(*engine.podman, "healthcheck", "run", container).returncode == 0)


@pytest.fixture(scope="module")
def server(engine, cpu_image, models):
    mounts = [SOCKET, f"--volume={models}:/models:ro"]
    with engine.started(*LOCKED_DOWN, *mounts, cpu_image, "--insecure") as container:
        await_health(engine, container)
        yield container


def test_the_cpu_image_is_under_300_megabytes(engine, cpu_image, record_property):
    record_property("CPU image, MB", round(engine.megabytes(cpu_image)))
    assert engine.megabytes(cpu_image) < 300


def test_it_runs_an_onnx_model(engine, server):
    request = {"inputs": [{"name": "x", "shape": [2], "datatype": "FP32", "data": [1, 2]}]}
    post = ["curl", "-fsd", json.dumps(request), "127.0.0.1:8000/v2/models/adds/infer"]
    assert json.loads(run(*engine.podman, "exec", server, *post))["outputs"][0]["data"] == [4, 5]


def test_it_is_not_root_and_its_workers_have_their_sandbox(engine, server):
    status = run(*engine.podman, "exec", server, "cat", "/proc/1/status")
    assert "Uid:\t65532\t" in status and "CapEff:\t0000000000000000" in status
    assert "warning" not in attempt(*engine.podman, "logs", server).stderr


def test_a_client_in_another_container_shares_a_buffer(engine, server, debian_machine):
    client = ["--rm", *LOCKED_DOWN, SOCKET, "--user=1000:65532", debian_machine]
    assert run(*engine.run_command(*client, "python3", "-c", SHARER)) == "42.0\n"


def test_it_will_not_serve_strangers_unless_told_to(engine, cpu_image):
    done = attempt(*engine.run_command("--rm", cpu_image))
    assert done.returncode == 1 and "--insecure" in done.stderr


def test_the_health_check_follows_tls_and_a_stop_is_clean(engine, cpu_image, tmp_path):
    pair = Authority(tmp_path / "tls").issue_for_loopback()
    pair.key.chmod(0o644)
    flags = ["--insecure", "--tls-certificate=/tls/daemon.crt", "--tls-key=/tls/daemon.key"]
    mount = f"--volume={pair.key.parent}:/tls:ro"
    with engine.started(*LOCKED_DOWN, mount, cpu_image, *flags) as container:
        await_health(engine, container)
        run(*engine.podman, "stop", container)
        assert run(*engine.podman, "wait", container) == "0\n"


def test_the_health_check_fails_with_no_daemon(engine, cpu_image):
    with engine.started("--entrypoint=sleep", cpu_image, "600") as container:
        assert attempt(*engine.podman, "healthcheck", "run", container).returncode == 1


def test_the_vulkan_image_has_a_vulkan_device(engine, cpu_image, record_property):
    image = engine.build_target("vulkan")
    record_property("Image with Vulkan drivers, MB", round(engine.megabytes(image)))
    with engine.started(*LOCKED_DOWN, image, "--insecure", "--devices=vulkan") as container:
        await_health(engine, container)
        assert "vulkan:0" in run(*engine.podman, "exec", container, "shunter", "devices")
