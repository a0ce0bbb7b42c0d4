"""The installed C++ client serves a project of its own."""

import shutil
import subprocess
from pathlib import Path

import pytest


def test_a_consumer_builds_against_the_package_and_runs(shared_daemon, sample_module, tmp_path):
    tree = Path(shutil.which("shunter")).resolve().parents[1]
    if not (tree / "cmake_install.cmake").exists() or not shutil.which("cmake"):
        pytest.skip("it needs CMake, and the build tree that the programs came from")
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    source = Path(__file__).with_name("consumer")
    for arguments in (
        ["--install", tree, "--component", "client", "--prefix", prefix],
        ["-S", source, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", build],
    ):
        subprocess.run(["cmake", *arguments], check=True)

    command = [build / "consumer", shared_daemon.address, sample_module]
    assert subprocess.check_output(command, text=True) == "OK 8 16 24\n"
    for header in (prefix / "include/shunter").iterdir():
        assert "grpc" not in header.read_text() and "protobuf" not in header.read_text()
