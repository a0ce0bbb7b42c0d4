"""Small modules with one GLSL kernel, which tests vary."""

import hashlib
import os
import subprocess
from pathlib import Path

from tests.support.modules import pack

SOURCE = """\
#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) buffer Y { float y[]; };
layout(push_constant) uniform Numbers { uint n; float factor; };
void main() {
  const uint i = gl_GlobalInvocationID.x;
  if (i < n) y[i] = factor * x[i];
}
"""

MANIFEST = """\
name: "scale"
kernels { name: "scale" code { data { file: "scale.comp" } } }
entry_points {
  name: "forward"
  dimensions { name: "n" min: 1 max: 100000000 }
  inputs { name: "x" type: F32 shape: "n" }
  outputs { name: "y" type: F32 shape: "n" }
  programs {
    targets: "vulkan"
    commands { label: "scaling" dispatch {
      kernel: "scale"
      grid: "cdiv(n, 64)"
      arguments { read { buffer: "x" } }
      arguments { write { buffer: "y" } }
      arguments { i32: "n" }
      arguments { f32: 2 }
    } }
  }
}
"""


def edited(edits: dict[str, str]) -> tuple[str, str]:
    """The manifest and the source, after replacing pieces that each occur once between them."""
    text = MANIFEST + "\0" + SOURCE
    for before, after in edits.items():
        assert text.count(before) == 1, before
        text = text.replace(before, after)
    manifest, source = text.split("\0")
    return manifest, source


def scale(directory: Path, edits: dict[str, str] | None = None, **files: bytes) -> Path:
    """Packs y = 2 * x. A keyword names a .spv file."""
    manifest, source = edited(edits or {})
    binaries = {f"{name}.spv": code for name, code in files.items()}
    return pack(directory, manifest, {"scale.comp": source, **binaries})


def compile_glsl(source: str, *flags: str) -> bytes:
    command = [os.environ.get("GLSLC", "glslc"), "-fshader-stage=compute", *flags, "-o", "-", "-"]
    return subprocess.run(command, input=source.encode(), capture_output=True, check=True).stdout


def tamper(module: Path, before: bytes, after: bytes) -> None:
    """Changes a packed module and gives it a right checksum, as another writer might have."""
    data = module.read_bytes()
    assert data.count(before) == 1 and len(before) == len(after)
    data = data.replace(before, after)
    module.write_bytes(data[:32] + hashlib.sha256(data[:32] + data[64:]).digest() + data[64:])
