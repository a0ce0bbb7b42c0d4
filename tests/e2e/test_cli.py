"""The `shunter` program."""

import io
import json
import os
import subprocess

import numpy as np
import pytest

from tests.support.modules import DTYPES


@pytest.fixture
def cli(shared_daemon, tmp_path):
    """Runs the program in tmp_path, checks its exit status, and returns all that it printed."""

    def run(*arguments, status=0, env=None):
        environment = os.environ | {"SHUNTER_ADDRESS": shared_daemon.address} | (env or {})
        result = subprocess.run(
            ["shunter", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture
def run_on(cli, sample_module, tmp_path):
    """Runs an entry point on the bytes of one .npy file."""

    def run(entry, contents, status=0):
        (tmp_path / "in=1.npy").write_bytes(contents)
        options = ["--entry", entry, "--device", "cpu:0", "--output-dir", "new/out"]
        printed = cli("run", sample_module, "--input", "x=in=1.npy", *options, status=status)
        return printed if status else np.load(tmp_path / "new/out/y.npy")

    return run


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def test_devices_are_listed_and_missing_ones_explained(cli):
    report = json.loads(cli("devices", "--json"))
    assert {each["target"] for each in report["devices"] + report["missing"]} >= {"cpu", "cuda"}
    table = cli("devices")
    for device in report["devices"]:
        assert device["name"] in table and device["description"] in table
    for missing in report["missing"]:
        assert f"no {missing['target']} device: {missing['reason']}" in table


def test_the_address_flag_beats_the_environment(cli, shared_daemon, tmp_path):
    absent = {"SHUNTER_ADDRESS": "unix:absent"}
    assert 'UNAVAILABLE: no daemon answers at "unix:absent"' in cli("list", status=1, env=absent)
    (tmp_path / "a %41?#").symlink_to(shared_daemon.socket_path)
    assert "cpu:0" in cli("--address", "unix:a %41?#", "devices", env=absent)


@pytest.mark.parametrize("address", ["8001", "127.0.0.1:0", "127.0.0.1:65536", "unix:" + "x" * 108])
def test_a_bad_address_is_named(cli, address):
    printed = cli("--address", address, "devices", status=1)
    assert "INVALID_ARGUMENT" in printed and address.removeprefix("unix:") in printed


@pytest.mark.parametrize("arguments", [[], ["launch"], ["run", "model.shunt"], ["--address"]])
def test_bad_usage_exits_with_2(cli, arguments):
    assert "--help" in cli(*arguments, status=2)


def test_run_writes_each_output(cli, sample_module, tmp_path):
    np.save(tmp_path / "1.npy", np.int64(1))
    np.save(tmp_path / "2.npy", np.int64(2))
    inputs = ["--input", "self=2.npy", "--input", "a=1.npy"]
    cli("run", sample_module, "--entry", "swap", *inputs, "--output-dir", ".")
    outputs = [np.load(tmp_path / f"{name}.npy") for name in ("first", "second")]
    assert [(output.shape, output.item()) for output in outputs] == [((), 2), ((), 1)]


@pytest.mark.parametrize("type_name", DTYPES)
def test_every_type_survives_npy_files(run_on, type_name):
    dtype = np.dtype("V2") if type_name == "BF16" else DTYPES[type_name]
    bits = np.random.default_rng(0).integers(2, size=(2, 3, 4 * dtype.itemsize), dtype=np.uint8)
    x = bits.view(dtype)
    y = run_on(f"identity_{type_name}", npy(x))
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())


VOLUME = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("x", "version"),
    [
        (np.asfortranarray(VOLUME), None),
        (VOLUME.astype(">f4"), None),
        (np.asfortranarray(VOLUME.astype(">f4")), (2, 0)),
        (VOLUME, (3, 0)),
        (VOLUME[:, :0], None),
    ],
)
def test_every_layout_of_npy_file_is_read(run_on, x, version):
    np.testing.assert_array_equal(run_on("identity_F32", npy(x, version)), x)


@pytest.mark.parametrize("size", [0, 1, 300_000])
def test_a_vector_is_written_as_one(run_on, size):
    x = np.arange(size, dtype=np.float32)
    np.testing.assert_array_equal(run_on("forward", npy(x)), 2 * x, strict=True)


GOOD = npy(VOLUME)
BAD_FILES = {
    "magic": b"",
    "ends within its header": GOOD[:50],
    "version is 9": GOOD[:6] + b"\x09" + GOOD[7:],
    "takes 96 bytes, but it has 95": GOOD[:-1],
    "takes 96 bytes, but it has 97": GOOD + b"\0",
    '"<c8"': npy(np.zeros(2, np.complex64)),
    '"|O"': npy(np.array([None])),
    "records": npy(np.zeros(2, [("shape", "f4")])),
    "9 axes": npy(np.zeros([1] * 9, np.float32)),
    'extent "-2"': GOOD.replace(b"(2, 3", b"(-2,3"),
    "over 2^64": GOOD.replace(b"(2, 3, 4), }".ljust(25), b"(4294967296, 4294967296)}"),
    "no shape": GOOD.replace(b"shape", b"shope"),
    "no descr": GOOD.replace(b"descr", b"discr"),
    "no fortran_order": GOOD.replace(b"False", b"Maybe"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_npy_file_is_named_with_its_fault(run_on, tmp_path, cause):
    printed = run_on("identity_F32", BAD_FILES[cause], status=1)
    assert '"in=1.npy"' in printed and cause in printed
    assert not (tmp_path / "new").exists()


def test_run_explains_bad_arguments(cli, run_on, sample_module, tmp_path):
    assert "is f32[2,3,4], expected f32[n]" in run_on("forward", GOOD, status=1)
    np.save(tmp_path / "x.npy", np.ones(1, np.float32))
    for file, argument, directory, cause in (
        (sample_module, "x.npy", "out", "NAME=FILE.npy"),
        (sample_module, "x=absent.npy", "out", "absent.npy"),
        (sample_module, b"\xff=x.npy", "out", "not UTF-8"),
        (sample_module, "x=x.npy", "x.npy/out", "x.npy/out"),
        ("absent.shunt", "x=x.npy", "out", "absent.shunt"),
        (".", "x=x.npy", "out", "directory"),
    ):
        assert cause in cli("run", file, "--input", argument, "--output-dir", directory, status=1)


def test_load_list_and_unload(cli, sample_module, tmp_path):
    def names():
        modules = json.loads(cli("list", "--json"))["modules"]
        return {name for module in modules for name in module["names"] if name.startswith("cli-")}

    (tmp_path / "cli-stem.shunt").symlink_to(sample_module)
    cli("load", "cli-stem.shunt")
    cli("load", "cli-stem.shunt", "--name", "cli-named", "--device", "cpu:0")
    assert names() == {"cli-stem", "cli-named"}
    assert "cli-named" in cli("list")
    cli("unload", "cli-stem")
    cli("unload", "cli-named")
    assert names() == set()
    assert "NOT_FOUND" in cli("unload", "cli-named", status=1)


def test_pack_and_inspect_need_no_daemon(cli, sample_module):
    absent = {"SHUNTER_ADDRESS": "unix:absent"}
    cli("pack", sample_module.with_name("manifest.txtpb"), "-o", "packed.shunt", env=absent)
    assert "identity_F32" in cli("--address", "unix:absent", "inspect", "packed.shunt")


def test_compile_hands_its_arguments_to_python(cli, tmp_path):
    python = tmp_path / "python3"
    python.write_text('#!/bin/sh\nprintf "[%s]" "$@"\nexit 3\n')
    python.chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    printed = cli("compile", "my model.pt2", "--help", status=3, env=path)
    assert printed == "[-m][shunter.compile][my model.pt2][--help]"


def test_run_hides_state_and_cuts_outputs_to_their_lengths(cli, host_module, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((3, 2), np.float32))
    np.save(tmp_path / "wanted.npy", np.int32(2))
    inputs = ["--input", "x=x.npy", "--input", "wanted=wanted.npy"]
    cli("run", host_module, "--entry", "first", *inputs, "--output-dir", "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["count.npy", "y.npy"]
    assert np.load(tmp_path / "out/y.npy").tolist() == [[1, 1]] * 2


def test_trace_replaces_its_file_with_json(cli, tmp_path):
    (tmp_path / "trace.json").write_text("?" * 100_000)
    assert "recording for 0.01 s" in cli("trace", "--seconds", "0.01", "-o", "trace.json")
    assert "traceEvents" in json.loads((tmp_path / "trace.json").read_text())


def test_trace_writes_through_a_link_to_a_new_file(cli, tmp_path):
    (tmp_path / "link").symlink_to("new")
    cli("trace", "--seconds", "0", "-o", "link", status=1)
    assert os.listdir(tmp_path) == ["link"]
    cli("trace", "--seconds", "0.01", "-o", "link")
    assert "traceEvents" in json.loads((tmp_path / "new").read_text())


def test_trace_checks_its_path_first_and_spoils_no_file(cli, tmp_path):
    for path in ("absent/trace.json", "."):
        printed = cli("trace", "-o", path, status=1)
        assert f'cannot open "{path}"' in printed and "recording" not in printed
    (tmp_path / "old").write_text("kept")
    for seconds in ("0", "nan", "999999"):
        for path in ("old", "new"):
            cli("trace", "--seconds", seconds, "-o", path, status=1)
    assert os.listdir(tmp_path) == ["old"] and (tmp_path / "old").read_text() == "kept"
