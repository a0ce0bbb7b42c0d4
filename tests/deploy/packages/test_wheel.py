"""The wheel, in an environment of its own."""

import json
import re
import tomllib
import urllib.request
import zipfile

import pytest

from tests.deploy.commands import (
    AGREES,
    CHART,
    ROOT,
    attempt,
    install_with_pip,
    outside,
    package,
    run,
    run_example,
)
from tests.support.daemon import Daemon

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# What manylinux lets a wheel take from the machine.
SYSTEM_LIBRARIES = {"libc", "libm", "libgcc_s", "libstdc++", "libz"}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return install_with_pip(tmp_path_factory.mktemp("venv"), f"{package('.whl')}[example,onnx]")


def test_it_runs_the_example(programs, record_property):
    record_property("Wheel, MB", round(package(".whl").stat().st_size / 1e6))
    assert AGREES in run_example(programs)


def test_its_daemon_finds_onnx_runtime(programs, models, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", outside(programs))
    request = {"inputs": [{"name": "x", "shape": [2], "datatype": "FP32", "data": [1, 2]}]}
    with Daemon(tmp_path, ["--model-repository", str(models)], devices="cpu") as daemon:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://{daemon.http_address}/v2/models/adds/infer"
        with direct.open(url, json.dumps(request).encode()) as response:
            assert json.load(response)["outputs"][0]["data"] == [4, 5]


def test_it_brings_its_libraries(programs):
    (home,) = programs.parent.glob("lib/*/site-packages/shunter")
    for file in (*home.glob("bin/*"), home / "_native.abi3.so"):
        for name, path in re.findall(r"(\S+?)\.so\S* => (\S+)", run("ldd", file, env=outside())):
            assert name in SYSTEM_LIBRARIES or "/shunter.libs/" in path, file


def test_compile_names_the_missing_extra_with_no_environment_activated(programs, models):
    command = [programs / "shunter", "compile", models / "adds/1/model.onnx", "-o", "a.shunt"]
    done = attempt(*command, env=outside(), cwd=programs.parent)
    assert done.returncode != 0 and "shunter[iree]" in done.stderr, done.stderr


def test_it_holds_all_of_the_python_package():
    source = ROOT / "clients/python"
    files = [path for path in (source / "shunter").rglob("*") if path.is_file()]
    with zipfile.ZipFile(package(".whl")) as wheel:
        for path in (path for path in files if path.suffix != ".pyc"):
            assert wheel.read(str(path.relative_to(source))) == path.read_bytes()


def test_extras_and_versions_agree_with_the_rest_of_the_project():
    tested = {
        line for path in ROOT.glob("requirements/*") for line in path.read_text().splitlines()
    }
    extras = PROJECT["optional-dependencies"]
    pinned = {line for lines in extras.values() for line in lines if "==" in line}
    names = {line.partition("==")[0] for line in tested}
    assert pinned & tested == {line for line in pinned if line.partition("==")[0] in names} != set()
    version = run("shunterd", "--version").strip()
    assert PROJECT["version"] == version
    assert f"appVersion: {version}\n" in (CHART / "Chart.yaml").read_text()
    for path in (*ROOT.glob("deploy/container/*.yaml"), *ROOT.glob("deploy/kserve/*")):
        assert f"image: shunter:{version}-" in path.read_text()
