"""The .deb, unpacked. tests/deploy/test_debian.py installs it."""

import numpy as np
import pytest
import shunter

from tests.deploy.commands import ROOT, outside, package, run
from tests.support.daemon import Daemon


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deb")
    run("dpkg-deb", "--extract", package(".deb"), folder)
    return folder


def test_find_package_works_from_it(tree, shared_daemon, sample_module, tmp_path):
    source, prefix = ROOT / "tests/e2e/consumer", f"-DCMAKE_PREFIX_PATH={tree}/usr"
    run("cmake", "-S", source, "-B", tmp_path, "-G", "Ninja", prefix, env=outside())
    assert f"Shunter_DIR:PATH={tree}/" in (tmp_path / "CMakeCache.txt").read_text()
    run("cmake", "--build", tmp_path, "--target", "consumer", env=outside())
    assert run(tmp_path / "consumer", shared_daemon.address, sample_module) == "OK 8 16 24\n"


def test_its_daemon_finds_onnx_runtime(tree, models, tmp_path, monkeypatch, record_property):
    record_property(".deb, MB", round(package(".deb").stat().st_size / 1e6))
    monkeypatch.setattr("os.environ", outside(tree / "usr/bin"))
    # Workers may read /usr, but not this stand-in for it.
    flags = ["--model-repository", str(models), "--sandbox-read", str(tree / "usr")]
    with (
        Daemon(tmp_path, flags, devices="cpu") as daemon,
        shunter.connect(daemon.address) as client,
    ):
        assert client.model("adds")(np.ones(1, np.float32)) == 4
