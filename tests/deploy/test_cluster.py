"""The chart and the KServe runtime, on a real API server and kubelet."""

import base64
import contextlib
import json
import sys

import pytest
import yaml

from tests.deploy.cluster import PATIENCE, PAUSE, Cluster
from tests.deploy.commands import CHART, ROOT, attempt, run
from tests.support.daemon import eventually

GPU = "nvidia.com/gpu"
REQUEST = json.dumps({"inputs": [{"name": "x", "shape": [1], "datatype": "FP32", "data": [1]}]})

PAUSE_SOURCE = """
#include <signal.h>
#include <unistd.h>
int main(void) { signal(SIGTERM, _exit); for (;;) pause(); }
"""


@pytest.fixture(scope="module")
def cluster(engine, cpu_image, tmp_path_factory):
    """Its node claims two GPUs, which is enough for the scheduler."""
    folder = tmp_path_factory.mktemp("pause")
    run("gcc", "-static", "-xc", "-", "-o", folder / "pause", input=PAUSE_SOURCE)
    (folder / "Dockerfile").write_text('FROM scratch\nCOPY pause /\nENTRYPOINT ["/pause"]\n')
    archives = {engine.build(PAUSE, folder): folder / "pause.tar", cpu_image: folder / "cpu.tar"}
    for image, archive in archives.items():
        run(*engine.podman, "save", "--output", archive, image)
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        cluster.await_node(*archives.values())
        capacity = json.dumps({"status": {"capacity": {GPU: "2"}, "allocatable": {GPU: "2"}}})
        cluster.run("kubectl", "patch", "node/node", "--subresource=status", "--patch", capacity)
        yield cluster


@pytest.fixture
def install(cluster, cpu_image, models):
    """Installs or upgrades the release `shunter`, and waits until its pods are Ready."""
    repository, tag = cpu_image.split(":")
    common = {
        "image": {"repository": repository, "tag": tag, "pullPolicy": "Never"},
        "modelVolume": {"hostPath": {"path": str(models)}},
        "resources": {"requests": {"cpu": "100m"}},
        "draining": {"delaySeconds": 1},
    }

    def install(**values):
        command = ["helm", "upgrade", "--install", "shunter", CHART, "-f", "-", "--wait"]
        cluster.run(*command, f"--timeout={PATIENCE}s", input=json.dumps(common | values))

    yield install
    print(cluster.describe())
    cluster.run("helm", "uninstall", "shunter")
    eventually(lambda: not cluster.get("pods,replicasets")["items"], PATIENCE)


def secret(cluster, name, key):
    return base64.b64decode(cluster.get("secret", f"shunter-{name}")["data"][key]).decode()


def await_pods(cluster, count):
    eventually(lambda: len(cluster.ready_pods("shunter-pods")) == count, PATIENCE)
    return cluster.ready_pods("shunter-pods")


def delete_under_load(cluster, folder, count):
    """Deletes one of `count` pods, and waits for its replacement."""
    pods = await_pods(cluster, count)
    (folder / "ca.crt").write_text(secret(cluster, "tls", "ca.crt"))
    variables = [f"SHUNTER_CA={folder}/ca.crt", "SERVER_NAME=shunter-pods.default.svc"]
    variables.append(f"SHUNTER_TOKEN={secret(cluster, 'tokens', 'admin')}")
    program = [sys.executable, "-m", "tests.deploy.deletion", next(iter(pods)), *pods.values()]
    report = json.loads(cluster.run("env", *variables, *program, timeout=PATIENCE))
    assert next(iter(pods)) not in await_pods(cluster, count)
    return report


def check_none_lost(report):
    assert report["held"] == {"right": 32} and report["unanswered at SIGTERM"] == 32
    assert set(report["streamed"]) <= {"right", "refused"}


def test_a_deployment_balances_and_loses_nothing(cluster, install, tmp_path, record_property):
    install(autoscaling={"enabled": True})
    report = delete_under_load(cluster, tmp_path, 2)
    record_property("A Deployment's pod deleted", report)
    check_none_lost(report)
    assert report["afterwards"] == "right"
    cluster.wait("jsonpath={.status.disruptionsAllowed}=1", "poddisruptionbudget/shunter")

    made = [secret(cluster, "tls", "tls.key"), secret(cluster, "tokens", "client")]
    install(replicas=1)
    assert made == [secret(cluster, "tls", "tls.key"), secret(cluster, "tokens", "client")]


def test_a_daemon_set_offers_its_socket_and_loses_nothing(
    cluster, install, cpu_image, tmp_path, record_property
):
    install(shape="DaemonSet", gpu={"count": 2})
    report = delete_under_load(cluster, tmp_path, 1)
    record_property("A DaemonSet's pod deleted", report)
    check_none_lost(report)

    token = {"secretKeyRef": {"name": "shunter-tokens", "key": "client"}}
    script = "shunter list | grep adds && test -w /run/shunter/socket.local"
    container = {
        "name": "client",
        "image": cpu_image,
        "command": ["sh", "-c", f"{script} && ! SHUNTER_TOKEN= shunter list"],
        "env": [{"name": "SHUNTER_TOKEN", "valueFrom": token}],
        "securityContext": {"runAsUser": 1000, "runAsGroup": 1000},
        "volumeMounts": [{"name": "shunter", "mountPath": "/run/shunter"}],
    }
    volumes = [{"name": "shunter", "hostPath": {"path": "/run/shunter", "type": "Directory"}}]
    with pod(cluster, {"containers": [container], "volumes": volumes}):
        cluster.wait("jsonpath={.status.phase}=Succeeded", "pod/one")


def test_with_no_time_to_drain_the_same_calls_are_lost(cluster, install, tmp_path):
    install(replicas=1, draining={"delaySeconds": 0, "seconds": 0})
    assert "right" not in delete_under_load(cluster, tmp_path, 1)["held"]


def test_a_bad_value_installs_nothing(cluster):
    done = attempt(*cluster.inside, "helm", "install", "bad", CHART, "--set", "gpu.cuont=1")
    assert done.returncode != 0 and "cuont" in done.stderr
    assert not cluster.get("all,secrets", "-l", "app.kubernetes.io/instance=bad")["items"]


def test_the_kserve_runtime_serves_as_a_pod(cluster, cpu_image, models):
    """KServe is not installed. This adds the volume that its storage initializer would fill."""
    spec = yaml.safe_load((ROOT / "deploy/kserve/serving-runtime.yaml").read_text())["spec"]
    (container,) = spec["containers"]
    container["image"] = cpu_image
    container["volumeMounts"].append({"name": "models", "mountPath": "/mnt/models"})
    volumes = [*spec["volumes"], {"name": "models", "hostPath": {"path": str(models)}}]
    with pod(cluster, {"containers": [container], "volumes": volumes}):
        cluster.wait("condition=Ready", "pod/one")
        url = f"{cluster.get('pod/one')['status']['podIP']}:8080/v2/models/adds/infer"
        answer = cluster.run("curl", "--noproxy", "*", "-fsd", REQUEST, url)
        assert json.loads(answer)["outputs"][0]["data"] == [4]


@contextlib.contextmanager
def pod(cluster, spec):
    whole = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "one"}}
    whole["spec"] = {"restartPolicy": "Never", "automountServiceAccountToken": False, **spec}
    cluster.run("kubectl", "create", "-f", "-", input=json.dumps(whole))
    try:
        yield
    finally:
        print(cluster.describe())
        cluster.run("kubectl", "delete", "pod/one")
