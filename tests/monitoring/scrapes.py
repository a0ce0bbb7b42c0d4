"""Reads a daemon's metrics and overview."""

import json
import re
import shutil
import subprocess

import pytest

_SAMPLE = re.compile(r"(\w+)(?:\{(.*)\})? (\S+)")
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')

# It must stay text in a page, a label and a terminal. It is also a legal file name.
HOSTILE = '<img src=x onerror="document.title=1">\\"}{模型'


def tool(name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not on PATH; ./dev test monitoring installs it")
    return name


class Scrape:
    def __init__(self, daemon):
        status, self.text = daemon.get("/metrics")
        assert status == 200
        self.samples = []
        for line in self.text.splitlines():
            if not line.startswith("#"):
                name, labels, value = _SAMPLE.fullmatch(line).groups()
                pairs = _LABEL.findall(labels or "")
                labels = {key: json.loads(f'"{text}"') for key, text in pairs}
                self.samples.append((name, labels, float(value)))

    def values(self, name, **labels):
        return [
            value
            for each, has, value in self.samples
            if each == name and labels.items() <= has.items()
        ]

    def total(self, name, **labels):
        values = self.values(name, **labels)
        assert values, f"there is no {name} with {labels}"
        return sum(values)


def lint(text):
    """What promtool has against a scrape, less the names that Triton chose."""
    result = subprocess.run(
        [tool("promtool"), "check", "metrics"], input=text, capture_output=True, text=True
    )
    lines = (result.stdout + result.stderr).splitlines()
    assert result.returncode in (0, 3), lines
    return [line for line in lines if not line.startswith("nv_")]


def overview(daemon, tenant=None):
    status, body = daemon.request("GET", "/status.json", tenant and daemon.token(tenant))
    assert status == 200, body
    return json.loads(body)
