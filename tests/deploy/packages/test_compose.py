"""Compose reads its files, and they agree with those that they mount. Nothing is started."""

import json
from pathlib import Path

import pytest
import yaml

from tests.deploy.commands import ROOT, run

FOLDER = ROOT / "deploy/container"


@pytest.mark.parametrize(("more", "target"), [([], "cpu"), (["-f", "compose.cuda.yaml"], "cuda")])
def test_the_files_fit_together(more, target):
    text = run("docker-compose", "-f", "compose.yaml", *more, "config", "--format=json", cwd=FOLDER)
    services = json.loads(text)["services"]
    build = services["shunter"]["build"]
    assert build["target"] == target
    assert f" AS {target}\n" in Path(build["context"], build["dockerfile"]).read_text()
    assert {port["host_ip"] for s in services.values() for port in s["ports"]} == {"127.0.0.1"}

    mounts = [mount for service in services.values() for mount in service["volumes"]]
    files = {m["target"]: Path(m["source"]).read_text() for m in mounts if m["type"] == "bind"}
    prometheus = yaml.safe_load(files["/etc/prometheus/prometheus.yml"])
    assert prometheus["scrape_configs"][0]["static_configs"][0]["targets"] == ["shunter:8000"]
    assert "groups:" in files["/etc/prometheus/" + prometheus["rule_files"][0]]
    provider = yaml.safe_load(files["/etc/grafana/provisioning/dashboards/shunter.yml"])
    assert json.loads(files[provider["providers"][0]["options"]["path"] + "/shunter.json"])[
        "panels"
    ]
