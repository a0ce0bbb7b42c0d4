"""A real Prometheus, on loopback."""

import contextlib
import http.client
import json
import re
import subprocess
import urllib.parse
from pathlib import Path

from tests.monitoring.scrapes import tool
from tests.support.daemon import eventually

ALERTS = Path(__file__).parents[2] / "deploy/prometheus/alerts.yml"


class Prometheus:
    """Scrapes `target` twice a second as the job "shunter", and evaluates the alerts."""

    def __init__(self, directory, target, token=None):
        job = {"job_name": "shunter", "static_configs": [{"targets": [target]}]}
        if token:
            job["authorization"] = {"credentials": token}
        times = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config, self._log = directory / "prometheus.yml", directory / "prometheus.log"
        config.write_text(
            json.dumps({"global": times, "rule_files": [str(ALERTS)], "scrape_configs": [job]})
        )
        command = [tool("prometheus"), f"--config.file={config}"]
        command += [f"--storage.tsdb.path={directory}/data", "--web.listen-address=127.0.0.1:0"]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, stderr=log)

    def __enter__(self):
        try:
            eventually(lambda: "ready to receive web requests" in self._log.read_text())
            self._address = re.search(r'"Listening on" address=(\S+)', self._log.read_text())[1]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()

    def get(self, what, **parameters):
        with contextlib.closing(http.client.HTTPConnection(self._address)) as connection:
            connection.request("GET", f"/api/v1/{what}?{urllib.parse.urlencode(parameters)}")
            answer = json.load(connection.getresponse())
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def query(self, expression):
        """The values that it has now."""
        return [float(row["value"][1]) for row in self.get("query", query=expression)["result"]]
