"""SPIR-V in a module: what pack takes, and what never reaches a driver."""

import json
import struct
import subprocess

import numpy as np
import pytest

from tests.support.errors import fails
from tests.vulkan.shaders import SOURCE, compile_glsl, scale, tamper

X = np.arange(100, dtype=np.float32)
AS_BINARY = {'"scale.comp"': '"scale.spv"'}
# OpReturn and OpFunctionEnd, which end the code; and the same with OpNop for the first.
ENDING = struct.pack("<2I", 0x100FD, 0x10038)
NO_RETURN = struct.pack("<2I", 0x10000, 0x10038)


def inspect(module, *flags):
    command = ["shunter-module", "inspect", module, *flags]
    return subprocess.run(command, capture_output=True, text=True)


def test_inspect_shows_the_form(tmp_path):
    module = scale(tmp_path)
    assert "1 (spirv vulkan1.2)" in inspect(module).stdout
    described = json.loads(inspect(module, "--json").stdout)
    (code,) = described["kernels"][0]["code"]
    assert (described["targets"], code["format"], code["symbol"]) == (["vulkan"], "spirv", "main")


def test_the_bytes_do_not_depend_on_the_folder(tmp_path):
    assert scale(tmp_path / "a").read_bytes() == scale(tmp_path / 'b "c"').read_bytes()


def test_without_glslc_the_target_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("GLSLC", "no-such-glslc")
    with pytest.raises(RuntimeError, match=r"left out vulkan: .*set GLSLC"):
        scale(tmp_path)


def test_an_old_binary_with_its_own_symbol_runs(client, tmp_path):
    code = compile_glsl(SOURCE, "--target-env=vulkan1.0").replace(b"main", b"work")
    module = scale(tmp_path, {'"scale.comp" }': '"scale.spv" } symbol: "work"'}, scale=code)
    np.testing.assert_array_equal(client.load(module)(X), 2 * X)


def test_push_constants_may_be_an_array_of_integers(client, tmp_path):
    """As IREE's are."""
    edits = {
        "uint n; float factor;": "int words[2];",
        "i < n": "i < words[0]",
        "= factor": "= words[1]",
        "f32: 2": 'i32: "-3"',
    }
    np.testing.assert_array_equal(client.load(scale(tmp_path, edits))(X), -3 * X)


def test_a_source_may_include_a_file_beside_it(client, tmp_path):
    (tmp_path / "sum.glsl").write_text("float Sum(uint i) { return factor + x[i]; }\n")
    edits = {"void main": '#include "sum.glsl"\nvoid main', "factor * x[i]": "Sum(i)"}
    np.testing.assert_array_equal(client.load(scale(tmp_path, edits))(X), 2 + X)


Y = "layout(binding = 1) buffer Y { float y[]; };"
MISTAKES = {
    "syntax": ({"const uint i": "const uint"}, "scale.comp:7: error"),
    "architecture": ({'comp" }': 'comp" } architecture: "sm_90"'}, "vulkan1.2 or vulkan1.3"),
    "block": ({'comp" }': 'comp" } block: 64'}, "for CUDA code only"),
    "symbol": ({'comp" }': 'comp" } symbol: "other"'}, 'no compute entry point "other"'),
    "few_buffers": ({"binding = 1": "binding = 2"}, "uses binding 2, but .* count is 2"),
    "many_buffers": ({"f32: 2 }": "f32: 2 } arguments { null: true }"}, "has no binding 2"),
    "high_binding": ({"binding = 1": "binding = 256"}, "binding 256; the limit is 255"),
    "set": ({"binding = 1": "set = 1, binding = 1"}, "binding 1 is in set 1"),
    "uniform": (
        {"readonly buffer X { float x[]": "uniform X { float x[4]"},
        "binding 0 is not a single storage buffer",
    ),
    "buffer_array": (
        {Y: Y[:-1] + " ys[2];", "y[i] =": "ys[1].y[i] ="},
        "binding 1 is not a single storage buffer",
    ),
    "writes_input": (
        {
            "readonly ": "",
            "void main() {": "void Spoil() { x[0] = 1; } void main() { Spoil();",
        },
        'scaling: kernel "scale": the code writes binding 0, but the dispatch only reads "x"',
    ),
    "number_type": (
        {"f32: 2": 'i32: "2"'},
        "push constants are i32 at 0, f32 at 4, but the dispatch gives i32 at 0, i32 at 4",
    ),
    "number_size": ({'i32: "n"': 'i64: "n"'}, "gives i64 at 0, f32 at 8"),
    "few_numbers": ({"arguments { f32: 2 }": ""}, "gives i32 at 0\n"),
    "many_numbers": ({"f32: 2 }": "f32: 2 } arguments { f32: 3 }"}, "f32 at 4, f32 at 8"),
    "no_block": (
        {"layout(push_constant) uniform Numbers { uint n; float factor; };": "uint n, factor;"},
        "push constants are none",
    ),
    "padding": ({"float factor;": "layout(offset = 16) float factor;"}, "f32 at 16"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_a_kernel_that_does_not_fit_its_manifest_is_not_packed(tmp_path, case):
    edits, cause = MISTAKES[case]
    with pytest.raises(RuntimeError, match=cause):
        scale(tmp_path, edits)
    assert not (tmp_path / "module.shunt").exists()


DAMAGE = {
    "text": (lambda code: SOURCE.encode(), "not little-endian SPIR-V"),
    "part_of_a_word": (lambda code: code[:-1], "not a whole number of words"),
    "magic_alone": (lambda code: code[:4], "not valid SPIR-V"),
    "cut": (lambda code: code[:-4], "not valid SPIR-V"),
    "no_return": (lambda code: code.replace(ENDING, NO_RETURN), "not valid SPIR-V for vulkan1.2"),
    "too_new": (lambda code: code[:5] + b"\6" + code[6:], "version 1.6"),
    "too_large": (lambda code: code + bytes(16 << 20), "the limit is 16777216"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_invalid_spirv_is_not_packed(tmp_path, case):
    spoil, cause = DAMAGE[case]
    with pytest.raises(RuntimeError, match=cause):
        scale(tmp_path, AS_BINARY, scale=spoil(compile_glsl(SOURCE)))


def test_extensions_are_limited_but_their_repeats_are_not(tmp_path):
    def naming(names):
        code = compile_glsl(SOURCE)
        declarations = b"".join(struct.pack("<I4s", 2 << 16 | 10, name) for name in names)
        # After the header and the one capability.
        return code[:28] + declarations + code[28:]

    assert inspect(scale(tmp_path, AS_BINARY, scale=naming([b"e"] * 1000))).returncode == 0
    with pytest.raises(RuntimeError, match="65 extensions; the limit is 64"):
        scale(tmp_path, AS_BINARY, scale=naming(b"e%d" % number for number in range(65)))


def test_invalid_spirv_from_another_writer_is_refused_at_load(client, tmp_path):
    module = scale(tmp_path)
    tamper(module, ENDING, NO_RETURN)
    with fails("INVALID_ARGUMENT", 'kernel "scale"', "not valid SPIR-V"):
        client.load(module)
    assert "not valid SPIR-V" in inspect(module).stderr


def test_a_mismatch_from_another_writer_is_refused_at_load(client, tmp_path):
    module = scale(tmp_path)
    # The decoration Binding, and its value.
    tamper(module, struct.pack("<2I", 33, 1), struct.pack("<2I", 33, 5))
    with fails("INVALID_ARGUMENT", "scale/forward", "uses binding 5"):
        client.load(module)
