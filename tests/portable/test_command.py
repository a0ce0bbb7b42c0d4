"""`shunter compile` on files, and the cache that it keeps."""

import subprocess

import numpy as np
import onnx
import pytest
from shunter.compile.__main__ import main
from shunter.compile.portable import cache, toolchain

from tests.portable.test_onnx import RESHAPE

DOUBLE = """
func.func @double(%x: tensor<?x3xf32>) -> tensor<?x3xf32> {
  %y = stablehlo.add %x, %x : tensor<?x3xf32>
  return %y : tensor<?x3xf32>
}"""
SCRIPT = """
import jax
NEGATE = jax.export.export(jax.jit(lambda x: -x))(jax.ShapeDtypeStruct((2, 3), "float32"))
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(RESHAPE, "reshape.onnx")
    np.save("shape.npy", [3, 4])
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "reshape.onnx").read_bytes()[:30])
    (tmp_path / "double.mlir").write_text(DOUBLE)
    (tmp_path / "cut.mlir").write_text(DOUBLE[:-20])
    (tmp_path / "negate.py").write_text(SCRIPT)


def test_the_program_compiles_stablehlo_for_every_target(client, everywhere, path):
    flags = ["--dimension", "rows=1:5", "--input-names", "x", "--axes", "x=rows"]
    subprocess.run(["shunter", "compile", "double.mlir", "-o", path, *flags], check=True)
    assert sorted(client.load(path).info.targets) == ["cpu", "cuda", "vulkan"]
    everywhere(path).check([X], X * 2)


def test_it_compiles_onnx_with_a_fixed_input(everywhere, path):
    assert main(["reshape.onnx", "-o", str(path), "--constant", "shape=shape.npy"]) == 0
    x = np.tile(X, 2)
    everywhere(path).check([x], x.reshape(3, 4))


def test_it_compiles_an_exported_jax_function(everywhere, path):
    assert main(["negate.py", "-o", str(path)]) == 0
    everywhere(path).check([X], -X)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cut.onnx", "cannot read the ONNX model"),
        ("cut.mlir", "cannot read the StableHLO"),
        ("reshape.onnx --constant shape=double.mlir", "cannot read the array 'double.mlir'"),
        ("reshape.onnx --specialize n=1", "--specialize does not apply to an ONNX model"),
        ("reshape.onnx -o reshape.onnx", "would overwrite"),
        ("double.mlir --axes input=,n", "the axes that vary are [0]"),
        ("double.mlir --dimension a=1:2 --dimension b=1:2", "left for the dimension 'b'"),
        ("negate.py:OTHER", "are ['NEGATE']"),
    ],
)
def test_it_reports_a_mistake(words, message, capsys, tmp_path):
    assert main(["-o", "out.shunt", *words.split()]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.shunt").exists()


def test_a_missing_c_compiler_is_named(monkeypatch, capsys):
    monkeypatch.setenv("CC", "absent-cc")
    assert main(["double.mlir", "-o", "out.shunt"]) == 1
    assert "needs 'absent-cc'; put it on PATH or set CC" in capsys.readouterr().err


class Compiler:
    """Compiles a file, and tells whether IREE had to generate its kernels."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._flags, run = folder, [], toolchain.run
        monkeypatch.setenv("SHUNTER_COMPILE_CACHE", str(folder / "cache"))
        monkeypatch.setattr(
            toolchain, "run", lambda c, f, *r: self._flags.extend(f) or run(c, f, *r)
        )

    def generates(self, *words):
        self._flags.clear()
        assert main([*words, "-o", "out.shunt", "--target", "cpu"]) == 0
        return "--compile-to=hal" in self._flags

    def entries(self):
        return list((self.folder / "cache").iterdir())


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    return Compiler(tmp_path, monkeypatch)


def test_the_cache_goes_by_content(compiler, tmp_path):
    assert compiler.generates("double.mlir")
    first = (tmp_path / "out.shunt").read_bytes()
    (tmp_path / "copy.mlir").write_text(DOUBLE)
    assert not compiler.generates("copy.mlir")
    assert (tmp_path / "out.shunt").read_bytes() == first
    (tmp_path / "double.mlir").write_text(DOUBLE.replace("add", "multiply"))
    assert compiler.generates("double.mlir")


@pytest.mark.parametrize("place", [0.0, 0.3, 0.99])
def test_a_damaged_entry_is_made_again(compiler, place):
    compiler.generates("double.mlir")
    (entry,) = compiler.entries()
    content = bytearray(entry.read_bytes())
    content[int(len(content) * place)] ^= 1
    entry.write_bytes(content)
    assert compiler.generates("double.mlir")
    assert not compiler.generates("double.mlir")


def test_a_cache_that_cannot_be_written_only_costs_time(compiler, tmp_path):
    (tmp_path / "cache").write_text("in the way")
    assert compiler.generates("double.mlir") and compiler.generates("double.mlir")


def test_the_cache_keeps_to_its_size_and_to_its_own_files(compiler, tmp_path, monkeypatch):
    compiler.generates("double.mlir")
    (older,) = compiler.entries()
    (tmp_path / "cache/notes.zip").write_bytes(bytes(1 << 20))
    monkeypatch.setattr(cache, "MAX_BYTES", older.stat().st_size * 3 // 2)
    compiler.generates("double.mlir", "--dimension", "n=2:2", "--cpu", "x86-64")
    assert older not in compiler.entries() and len(compiler.entries()) == 2
