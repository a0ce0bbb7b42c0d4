"""What the chart renders and refuses. tests/deploy/test_cluster.py installs it."""

import base64
import json
import re

import numpy as np
import pytest
import shunter
import yaml

from tests.deploy.commands import CHART, ROOT, attempt, run

OPERATOR = ["--api-versions=monitoring.coreos.com/v1/ServiceMonitor"]
OPERATOR += ["--api-versions=monitoring.coreos.com/v1/PrometheusRule"]


def render(values, *flags):
    text = run("helm", "template", "a", CHART, "-f", "-", *flags, input=json.dumps(values))
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("shape=StatefulSet", "shape"),
        ("replica=3", "replica"),
        ("replicas=-1", "replicas"),
        ("gpu.count=many", "gpu/count"),
        ("image.repository=a b", "image/repository"),
        ("socketFolder=/etc", "socketFolder"),
        ("settings.memory_budget=1GiB", "memory_budget"),
        ("settings.memory-budget=lots", "settings/memory-budget"),
        ("settings.listen=0.0.0.0:1", "listen"),
        ("settings.devices=tpu", "settings/devices"),
        ("tenants.a]b.weight=1", "a]b"),
        ("tenants.web.weight=0", "tenants/web/weight"),
        ("tenants.web.domain=none", "tenants.web.domain"),
        ("tokens.credentials.client.roles={root}", "tokens/credentials/client/roles"),
        ("tokens.credentials.client.tenant=none", "tokens.credentials.client.tenant"),
        ("tokens.credentials.metrics=null", "tokens.credentials.metrics"),
        ("tokens.enabled=false", "tokens.enabled"),
        ("tls.enabled=false", "tls.enabled"),
        ("modelVolume.claimName=models", "modelVolume/claimName"),
        ("stateVolume.persistentVolumeClaim.claimName=a", "stateVolume"),
        ("stateVolume.hostPath.path=/state", "stateVolume"),
        ("shape=DaemonSet,stateVolume.iscsi.lun=0", "stateVolume"),
        ("gpu.groups={render}", "gpu/groups"),
        ("draining.seconds=1m", "draining/seconds"),
        ("shape=DaemonSet,autoscaling.enabled=true", "autoscaling.enabled"),
        ("autoscaling.minReplicas=9", "autoscaling.minReplicas"),
    ],
)
def test_a_bad_value_is_refused_by_its_key(setting, named):
    done = attempt("helm", "template", "a", CHART, *OPERATOR, "--set", setting)
    assert done.returncode != 0 and named in done.stderr


def test_the_daemon_accepts_the_configuration_and_secrets(tmp_path):
    objects = render(
        {
            "settings": {"memory-budget": 60 << 30, "devices": ["cpu", "cuda"], "lease": 9},
            "domains": {"research": {"memory-budget": "16GiB"}},
            "tenants": {"lab": {"domain": "research", "weight": 4, "max-unfinished": 1000000}},
            "tokens": {"credentials": {"lab": {"tenant": "lab", "roles": ["invoke"]}}},
        }
    )
    for name in ("tls", "tokens"):
        (tmp_path / f"shunter-{name}").mkdir()
        for key, data in objects["Secret", f"a-shunter-{name}"]["data"].items():
            (tmp_path / f"shunter-{name}" / key).write_bytes(base64.b64decode(data))
    text = objects["ConfigMap", "a-shunter"]["data"]["shunter.toml"]
    text = re.sub('"/(etc|run/shunter|var/lib/shunter)/', f'"{tmp_path}/', text)
    (tmp_path / "shunter.toml").write_text(text)
    assert "valid" in run("shunterd", "--config", tmp_path / "shunter.toml", "--check-config")


def test_the_schema_offers_each_flag_that_the_chart_does_not_set():
    schema = json.loads((CHART / "values.schema.json").read_text())
    flags = set(re.findall(r"^ +--([a-z-]+)", run("shunterd", "--help"), re.MULTILINE))
    own = set(re.findall(r"^([a-z-]+) =", (CHART / "templates/_config.tpl").read_text(), re.M))
    others = {"config", "check-config", "tls-client-ca", "no-worker-metrics"}
    assert set(schema["properties"]["settings"]["properties"]) == flags - own - others


@pytest.mark.parametrize("shape", ["Deployment", "DaemonSet"])
@pytest.mark.parametrize(
    ("gpu", "target", "limits"),
    [
        ({}, "cuda", {"nvidia.com/gpu": 1}),
        ({"resource": "amd.com/gpu", "count": 2}, "vulkan", {"amd.com/gpu": 2}),
        ({"count": 0}, "cpu", None),
    ],
)
def test_the_image_follows_the_gpu(shape, gpu, target, limits):
    workload = render({"shape": shape, "gpu": gpu})[shape, "a-shunter"]
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    assert container["image"].endswith(f"-{target}")
    assert container["resources"].get("limits") == limits


def render_pod(values):
    workload = render(values)[values.get("shape", "Deployment"), "a-shunter"]
    return workload["spec"]["template"]["spec"]


def test_the_pod_joins_the_gpus_groups():
    assert "supplementalGroups" not in render_pod({})["securityContext"]
    pod = render_pod({"gpu": {"groups": [44, 1000000]}})
    assert pod["securityContext"]["supplementalGroups"] == [44, 1000000]


@pytest.mark.parametrize(
    ("kind", "source", "added"),
    [
        ("persistentVolumeClaim", {"claimName": "models"}, {"readOnly": True}),
        ("csi", {"driver": "disks", "readOnly": False}, {"readOnly": True}),
        ("hostPath", {"path": "/models"}, {}),
    ],
)
def test_the_model_volume_is_read_only_at_its_source(kind, source, added):
    volumes = render_pod({"modelVolume": {kind: source}})["volumes"]
    assert {"name": "models", kind: source | added} in volumes


@pytest.mark.parametrize(
    ("shape", "volume"),
    [
        ("Deployment", {"emptyDir": {"sizeLimit": "1Gi"}}),
        (
            "Deployment",
            {"ephemeral": {"volumeClaimTemplate": {"spec": {"volumeMode": "Filesystem"}}}},
        ),
        ("DaemonSet", {"hostPath": {"path": "/state"}}),
    ],
)
def test_many_pods_may_each_have_their_own_state(shape, volume):
    volumes = render_pod({"shape": shape, "stateVolume": volume})["volumes"]
    assert {"name": "state"} | volume in volumes


@pytest.mark.parametrize(
    "volume", [{"hostPath": {"path": "/state"}}, {"persistentVolumeClaim": {"claimName": "a"}}]
)
def test_a_pod_ends_before_the_next_takes_its_state(volume):
    workload = render({"replicas": 1, "stateVolume": volume})["Deployment", "a-shunter"]
    assert workload["spec"]["strategy"] == {"type": "Recreate"}


def test_monitoring_comes_with_the_prometheus_operator():
    assert ("ServiceMonitor", "a-shunter") not in render({})
    objects = render({}, *OPERATOR)
    monitor = objects["ServiceMonitor", "a-shunter"]["spec"]
    services = [found for (kind, _), found in objects.items() if kind == "Service"]
    wanted = monitor["selector"]["matchLabels"].items()
    (service,) = (found for found in services if wanted <= found["metadata"]["labels"].items())
    (endpoint,) = monitor["endpoints"]
    assert endpoint["port"] in [port["name"] for port in service["spec"]["ports"]]
    for secret in (endpoint["authorization"]["credentials"], endpoint["tlsConfig"]["ca"]["secret"]):
        assert objects["Secret", secret["name"]]["data"][secret["key"]]
    alerts = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert objects["PrometheusRule", "a-shunter"]["spec"] == alerts
    dashboard = objects["ConfigMap", "a-shunter-dashboard"]["data"]["shunter.json"]
    assert dashboard == (ROOT / "deploy/grafana/shunter.json").read_text()


def test_the_autoscaler_follows_series_that_the_daemon_has(own_daemon, sample_module):
    scaler = render({"autoscaling": {"enabled": True}})["HorizontalPodAutoscaler", "a-shunter"]
    adapter = yaml.safe_load((CHART.parent / "prometheus-adapter.yaml").read_text())
    (rule,) = adapter["rules"]["custom"]
    assert scaler["spec"]["metrics"][0]["pods"]["metric"]["name"] == rule["name"]["as"]
    with shunter.connect(own_daemon.address) as client:
        client.load(sample_module)(np.ones(1, np.float32))
    series = set(re.findall(r"shunter_\w+", rule["metricsQuery"]))
    assert series and series <= {name.partition("{")[0] for name in own_daemon.metrics()}
