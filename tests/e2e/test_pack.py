"""`shunter pack` and `shunter inspect`, as someone who writes a manifest meets them."""

import hashlib
import io
import json
import os
import platform
import shutil
import struct
import subprocess

import numpy as np
import pytest

MANIFEST = """\
name: "scale"
weights { name: "factor" data { file: "factor.npy" } }
kernels {
  name: "scale"
  code { data { file: "scale.c" } }
  code { data { file: "scale.cu" } block: 256 }
}
entry_points {
  name: "forward"
  dimensions { name: "n" min: 0 max: 4096 }
  inputs { name: "x" type: F32 shape: ["n"] }
  outputs { name: "y" type: F32 shape: ["n"] }
  programs {
    targets: ["cpu", "cuda"]
    commands {
      dispatch {
        kernel: "scale"
        grid: ["cdiv(n, 256)"]
        arguments { read { buffer: "x" } }
        arguments { read { buffer: "factor" } }
        arguments { write { buffer: "y" } }
        arguments { i64: "n" }
      }
    }
  }
}
"""

C_SOURCE = """\
#include <shunter/abi.h>
#include "sizes.h"
SHUNTER_KERNEL(scale) {
  const float* x = call->arguments[0].buffer.data;
  const float* factor = call->arguments[1].buffer.data;
  float* y = call->arguments[2].buffer.data;
  const int64_t begin = call->workgroup[0] * BLOCK, n = call->arguments[3].i64;
  for (int64_t i = begin; i < begin + BLOCK && i < n; ++i) y[i] = x[i] * *factor;
  return 0;
}
"""

CUDA_SOURCE = """\
#include "sizes.h"
extern "C" __global__ void scale(const float* x, const float* factor, float* y, long long n) {
  const long long i = blockIdx.x * BLOCK + threadIdx.x;
  if (i < n) y[i] = x[i] * *factor;
}
"""

LEVELS = ["aarch64"] if platform.machine() == "aarch64" else ["x86-64", "x86-64-v3", "x86-64-v4"]

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="nvcc is not on PATH")


class Project:
    """A folder holding a good manifest and its files."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.manifest = folder / "scale.txtpb"
        self.module = folder / "scale.shunt"
        self.manifest.write_text(MANIFEST)
        (folder / "scale.c").write_text(C_SOURCE)
        (folder / "scale.cu").write_text(CUDA_SOURCE)
        (folder / "sizes.h").write_text("#define BLOCK 256LL\n")
        np.save(folder / "factor.npy", np.float32([2.5]))

    def edit(self, before, after):
        text = self.manifest.read_text()
        assert before in text
        self.manifest.write_text(text.replace(before, after, 1))

    def run(self, *arguments, **environment):
        return subprocess.run(
            ["shunter-module", *arguments],
            capture_output=True,
            text=True,
            env={**os.environ, "NVCC": "no-such-nvcc", **environment},
            timeout=300,
        )

    def pack(self, *arguments, **environment):
        result = self.run("pack", self.manifest, "-o", self.module, *arguments, **environment)
        assert result.returncode == 0, result.stderr
        return result.stderr

    def refusal(self, *arguments, **environment):
        """The error from a pack that must fail and leave the folder as it was."""
        self.module.write_bytes(b"earlier")
        before = sorted(self.folder.iterdir())
        result = self.run("pack", self.manifest, "-o", self.module, *arguments, **environment)
        assert result.returncode == 1, result.stderr
        assert self.module.read_bytes() == b"earlier"
        assert sorted(self.folder.iterdir()) == before
        return result.stderr

    def describe(self):
        return json.loads(self.run("inspect", self.module, "--json").stdout)

    def forms(self):
        return [(c["format"], c["architecture"]) for c in self.describe()["kernels"][0]["code"]]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_the_file_has_the_documented_layout(project):
    project.pack()
    data = project.module.read_bytes()
    magic, version, zero, manifest_size, size, checksum = struct.unpack_from("<8sIIQQ32s", data)
    assert (magic, version, zero, size) == (b"\x89SHUNT\r\n", 1, 0, len(data))
    assert checksum == hashlib.sha256(data[:32] + data[64:]).digest()
    assert not any(data[64 + manifest_size : 4096])
    assert data.endswith(struct.pack("<f", 2.5)) and (size - 4) % 256 == 0
    assert project.describe()["id"] == checksum.hex()


def test_inspect_describes_the_module(project):
    project.pack()
    text = project.run("inspect", project.module).stdout
    assert "x: f32[n]" in text and "n: 0 to 4096" in text and "cpu: 1 dispatch" in text
    assert project.describe()["weights"] == [{"name": "factor", "size": 4}]
    assert 'grid: "cdiv(n, 256)"' in project.run("inspect", project.module, "--manifest").stdout


def test_inspect_names_what_is_wrong_with_a_file(project):
    project.pack()
    data = project.module.read_bytes()
    for contents, cause in [
        (data[:-1], "truncated"),
        (data[:-1] + b"?", "checksum"),
        (MANIFEST.encode(), "not a module"),
    ]:
        project.module.write_bytes(contents)
        result = project.run("inspect", project.module)
        assert (result.returncode, result.stdout) == (1, "")
        assert result.stderr.startswith("shunter inspect: ") and cause in result.stderr


def test_a_target_without_its_compiler_is_left_out_unless_it_is_named(project):
    assert "left out cuda" in project.pack()
    assert project.describe()["targets"] == ["cpu"]
    assert project.forms() == [("elf", level) for level in LEVELS]
    assert "cannot build the target cuda" in project.refusal("--target", "cpu,cuda")
    assert "no entry point is left" in project.refusal(CC="no-such-cc")


@needs_nvcc
def test_cuda_sources_give_cubin_and_ptx(project):
    project.pack("--target", "cuda", "--cuda-architecture", "sm_90", NVCC="nvcc")
    assert project.describe()["targets"] == ["cuda"]
    assert project.forms() == [("cubin", "sm_90"), ("ptx", "sm_90")]
    (project.folder / "scale.cu").write_text(CUDA_SOURCE.replace('extern "C" ', ""))
    assert 'needs extern "C"' in project.refusal("--cuda-architecture", "sm_90", NVCC="nvcc")


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=needs_nvcc)])
def test_the_result_does_not_depend_on_file_names(project, tmp_path, target):
    odd = Project(tmp_path / 'it\'s "odd" $HOME é')
    for source in ("scale.c", "scale.cu"):
        (odd.folder / source).rename(odd.folder / f"-a $b {source}")
        odd.edit(f'"{source}"', f'"-a $b {source}"')
    for each in (project, odd):
        each.pack("--target", target, "--cuda-architecture", "sm_90", NVCC="nvcc")
    assert odd.module.read_bytes() == project.module.read_bytes()


def test_a_source_is_compiled_and_stored_once(project):
    project.pack()
    alone = project.module.stat().st_size
    again = 'kernels { name: "again" code { data { file: "scale.c" } symbol: "scale" } }\n'
    project.edit("entry_points", again + "entry_points")
    counter = project.folder / "counting-cc"
    counter.write_text('#!/bin/sh\necho >> "$0.log"\nexec cc "$@"\n')
    counter.chmod(0o755)
    project.pack(CC=f"{counter} -g0")
    assert (project.folder / "counting-cc.log").read_text() == "\n" * len(LEVELS)
    assert project.module.stat().st_size == alone


def test_prebuilt_code_passes_through(project):
    ptx = b".version 7.0\n.target sm_80\n.visible .entry scale()\n{ ret; }\n"
    (project.folder / "scale.ptx").write_bytes(ptx + b"\0")
    project.edit('"scale.cu" }', '"scale.ptx" }')
    assert "expected a name such as sm_90" in project.refusal()
    project.edit("block: 256", 'block: 256 architecture: "sm_80"')
    project.pack(CC="no-such-cc")
    assert project.forms() == [("ptx", "sm_80")]
    assert ptx in project.module.read_bytes()


@pytest.mark.parametrize(
    "contents",
    [
        MANIFEST.encode("utf-8-sig"),
        MANIFEST.replace("\n", "\r\n").encode("utf-16"),
        ("# größe\n" + MANIFEST).replace("\n", "\r").encode(),
        MANIFEST.replace("  ", "\t").rstrip().encode(),
    ],
    ids=["bom", "utf-16-crlf", "cr", "tabs"],
)
def test_the_way_a_manifest_was_saved_does_not_matter(project, contents):
    project.pack()
    expected = project.module.read_bytes()
    project.manifest.write_bytes(contents)
    project.pack()
    assert project.module.read_bytes() == expected


@pytest.mark.parametrize(
    ("before", "after", "line", "cause"),
    [
        ("grid:", "grids:", 18, 'no field named "grids"'),
        ('shape: ["n"]', "shape: [4]", 11, "go in quotes"),
        ('name: "x"', 'name: "x/y"', 11, "may hold only"),
        ('buffer: "y"', 'buffer: "z"', 15, 'is named "z"'),
        ("cdiv(n, 256)", "cdiv(m, 256)", 15, '"m" is not a dimension'),
        ("factor.npy", "absent.npy", 2, "No such file"),
        ("factor.npy", ".", 2, "not a regular file"),
        ('file: "factor.npy"', "size: 4", 2, "is missing"),
        ("scale.c", "scale.rs", 5, "its format must be given"),
        ("scale.c", "absent.c", 3, "No such file"),
    ],
)
def test_mistakes_come_with_their_line(project, before, after, line, cause):
    project.edit(before, after)
    error = project.refusal("--target", "cpu")
    assert error.startswith(f"shunter pack: {project.manifest}:{line}:") and cause in error


def test_mistakes_within_a_loop_come_with_their_own_line(project):
    loop = 'commands { while { condition { buffer: "x" type: I8 } cap: "1"\nbody {'
    project.edit("commands {", loop + " } } } commands {")
    error = project.refusal("--target", "cpu")
    assert f"{project.manifest}:16:" in error and "no operation" in error
    project.edit("body {", "body {" + "if { then {" * 100_000)
    assert "too deep" in project.refusal("--target", "cpu")


def test_compiler_errors_and_missing_functions_are_shown(project):
    (project.folder / "scale.c").write_text(C_SOURCE.replace("return 0", "return zero"))
    assert "scale.c:9:" in project.refusal()
    (project.folder / "scale.c").write_text(C_SOURCE.replace("(scale)", "(scales)"))
    assert 'no function "scale"; it has "scales"' in project.refusal()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (npy(np.zeros((2, 3), order="F")), "Fortran order"),
        (npy(np.zeros(2, ">f4")), "big-endian"),
        (npy(np.array(["text"])), "not a plain number"),
        (npy(np.zeros(2, "f4,i4")), "plain numbers"),
        (npy(np.zeros(4, "f4"))[:-1], "15 bytes of elements, and its header says 16"),
        (npy(np.zeros(4))[:40], "truncated"),
        (b"1.0, 2.0, 3.0, 4.0\n", "not a .npy file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arrays_that_would_be_misread_are_refused(project, contents, cause):
    (project.folder / "factor.npy").write_bytes(contents)
    assert cause in project.refusal()


@pytest.mark.parametrize("array", [np.float64(1), np.zeros((0, 3)), np.ones((2, 3), bool)])
def test_arrays_are_stored_without_their_header(project, array):
    np.save(project.folder / "factor.npy", array)
    project.pack()
    assert project.describe()["weights"][0]["size"] == array.nbytes


def test_ranges_are_tried_at_the_ends_of_each_dimension(project):
    project.edit('buffer: "factor"', 'buffer: "factor" size: "n * 4"')
    assert "warning: some calls will fail on cpu: scale/forward at n=4096" in project.pack()
    project.edit("n * 4", "n * 8")
    assert '8 bytes at offset 0 are out of range: "factor" has 4' in project.refusal()


def test_an_input_is_never_overwritten(project):
    for path in (project.manifest, project.folder / "factor.npy"):
        contents = path.read_bytes()
        assert "would overwrite" in project.run("pack", project.manifest, "-o", path).stderr
        assert path.read_bytes() == contents


def test_a_weight_may_be_larger_than_four_gibibytes(project):
    size = (4 << 30) + 8
    with (project.folder / "large.bin").open("wb") as file:
        file.seek(size - 8)
        file.write(b"the tail")
    project.edit("factor.npy", "large.bin")
    project.pack()
    with project.module.open("rb") as file:
        assert struct.unpack("<24xQ", file.read(32))[0] == project.module.stat().st_size > size
        file.seek(-8, os.SEEK_END)
        assert file.read() == b"the tail"
    # The page cache holds them until they are gone.
    project.module.unlink()
    (project.folder / "large.bin").unlink()


def test_a_weight_of_another_type_than_its_view_is_refused(project):
    views = [
        f'{role} {{ buffer: "{name}" type: F32 shape: ["1", "1"] }}'
        for role, name in [("a", "x"), ("b", "factor"), ("out", "y")]
    ]
    project.edit("    commands {", f"commands {{ gemm {{ {' '.join(views)} }} }} commands {{")
    project.pack()
    np.save(project.manifest.with_name("factor.npy"), np.float64([2.5]))
    assert 'weight "factor" holds f64, but a command reads it as f32' in project.refusal()
