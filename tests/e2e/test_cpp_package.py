"""The installed C++ client serves a project of its own."""

import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Holds the package in `prefix`, and the programs of consumer/ in `build`."""
    tmp_path = tmp_path_factory.mktemp("package")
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
    return tmp_path


def test_a_consumer_builds_against_the_package_and_runs(shared_daemon, sample_module, built):
    command = [built / "build/consumer", shared_daemon.address, sample_module]
    assert subprocess.check_output(command, text=True) == "OK 8 16 24\n"
    for header in (built / "prefix/include/shunter").iterdir():
        assert "grpc" not in header.read_text() and "protobuf" not in header.read_text()


def test_callbacks_work_fail_and_throw_in_a_sequence(shared_daemon, host_module, built):
    command = [built / "build/host", shared_daemon.address, host_module]
    first, second, *failures, last = subprocess.check_output(command, text=True).splitlines()
    assert (first, second, last) == ("0", "4", "8")
    for line, text in zip(failures, ["returned", "thrown", "not a std::exception"], strict=True):
        assert line.startswith("ABORTED") and text in line
