"""The dashboard and the alerts, against a real Prometheus."""

import http.server
import json
import math
import re
import subprocess
import threading
from pathlib import Path

import pytest

from tests.monitoring.prometheus import ALERTS, Prometheus
from tests.monitoring.scrapes import HOSTILE, Scrape, lint, tool
from tests.monitoring.traffic import loaded_daemon
from tests.support.daemon import eventually

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
GPU_SCRAPE = HERE / "h200.prom"
DASHBOARD = json.loads((ROOT / "deploy/grafana/shunter.json").read_text())
ALERT_NAMES = re.findall(r"- alert: (\w+)", ALERTS.read_text())


def list_queries():
    """Each with its row and panel, and its variables filled in as Grafana would."""
    row = None
    for panel in DASHBOARD["panels"]:
        row = panel["title"] if panel["type"] == "row" else row
        assert panel["type"] == "row" or panel["targets"]
        for target in panel.get("targets", []):
            query = target["expr"].replace("$instance", ".+").replace("$__rate_interval", "1m")
            yield row, panel["title"], query


def assert_panels_have_data(prometheus, for_gpus):
    eventually(lambda: sum(prometheus.query("sum_over_time(up[1m])")) >= 4)
    queries = [each for each in list_queries() if (each[0] == "GPUs") == for_gpus]
    answers = {each: prometheus.query(each[2]) for each in queries}
    assert answers
    assert not {
        each: values
        for each, values in answers.items()
        if not values or not all(map(math.isfinite, values))
    }


@pytest.fixture(scope="module")
def watched(tmp_path_factory, sample_module):
    directory = tmp_path_factory.mktemp("watched")
    with (
        loaded_daemon(directory, sample_module, HOSTILE) as daemon,
        Prometheus(directory, daemon.http_address, daemon.token("web")) as prometheus,
    ):
        yield daemon, prometheus


def test_every_panel_has_data(watched):
    _, prometheus = watched
    assert_panels_have_data(prometheus, for_gpus=False)
    assert HOSTILE in prometheus.get("label/model/values")
    variable = DASHBOARD["templating"]["list"][1]["query"]
    assert prometheus.query(re.fullmatch(r"label_values\((\w+), instance\)", variable)[1]) == [1]


def test_promtool_passes_the_metrics(watched):
    assert not lint(Scrape(watched[0]).text)


def test_the_alerts_use_metrics_that_exist(watched):
    used = set(re.findall(r"\bshunter_(?!gpu_)\w+", ALERTS.read_text()))
    assert used and used <= {name for name, _, _ in Scrape(watched[0]).samples}


def test_the_alerts_pass_their_unit_tests():
    tests = HERE / "alerts_test.yml"
    subprocess.run([tool("promtool"), "check", "rules", ALERTS], check=True)
    subprocess.run([tool("promtool"), "test", "rules", tests], check=True)
    assert re.findall(r"- alertname: (\w+)", tests.read_text()) == ALERT_NAMES


def test_each_alert_has_a_section_in_the_runbook():
    runbook = (ROOT / "docs/runbook.md").read_text()
    assert re.findall(r"^## (\w+)$", runbook, re.MULTILINE) == ALERT_NAMES
    links = re.findall(r"runbook: docs/runbook.md#(\w+)", ALERTS.read_text())
    assert links == [name.lower() for name in ALERT_NAMES]


def test_every_gpu_panel_has_data_from_a_real_cards_scrape(tmp_path):
    class Replay(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(GPU_SCRAPE.read_bytes())

    assert not lint(GPU_SCRAPE.read_text())
    with http.server.HTTPServer(("127.0.0.1", 0), Replay) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            with Prometheus(tmp_path, f"127.0.0.1:{server.server_port}") as prometheus:
                assert_panels_have_data(prometheus, for_gpus=True)
                for name in re.findall(r"\bshunter_gpu_\w+", ALERTS.read_text()):
                    assert prometheus.query(name)
        finally:
            server.shutdown()


def test_a_stalled_wait_reaches_its_alert(watched):
    _, prometheus = watched
    eventually(lambda: prometheus.query('ALERTS{alertname="ShunterWaitStalled"}'), 60)
    assert prometheus.query("shunter_stalled_waits") == [1]
