"""Modules that are mostly weights, run on every device, and show in each answer which they are."""

from pathlib import Path

import numpy as np
import onnx

from tests.support import onnx_models
from tests.support.modules import pack

MIB = 1 << 20
# The length of the input. The output is the input, and then as many of the last weights.
WIDTH = 64


def _table(number, size):
    return (np.arange(size // 4) % 1009 + 1009 * number).astype(np.float32)


def answer(number, size, x):
    last = np.arange(size // 4 - WIDTH, size // 4) % 1009 + 1009 * number
    return np.concatenate([x, last.astype(np.float32)])


def _copy(source, start, target, offset):
    ends = (
        f'{role} {{ buffer: "{name}" offset: "{at}" size: "{4 * WIDTH}" }}'
        for role, name, at in (("from", source, start), ("to", target, offset))
    )
    return f"commands {{ copy {{ {' '.join(ends)} }} }}"


def pack_weighty(directory: Path, number: int, size: int, scratch: int = 4 * WIDTH) -> Path:
    """`size` bytes of weights. The input passes through the end of `scratch` bytes."""
    row = 4 * WIDTH
    manifest = f"""
      name: "weighty{number}"
      weights {{ name: "table" data {{ file: "table.npy" }} }}
      entry_points {{
        name: "forward"
        inputs {{ name: "x" type: F32 shape: "{WIDTH}" }}
        outputs {{ name: "y" type: F32 shape: "{2 * WIDTH}" }}
        programs {{
          targets: ["cpu", "cuda", "vulkan"]
          scratch {{ name: "s" size: "{scratch}" }}
          {_copy("x", 0, "s", scratch - row)}
          {_copy("s", scratch - row, "y", 0)}
          {_copy("table", size - row, "y", row)}
        }}
      }}"""
    return pack(directory / f"weighty{number}", manifest, {"table.npy": _table(number, size)})


def save_weighty_onnx(directory: Path, number: int, size: int) -> Path:
    """The same, for ONNX Runtime."""
    model = onnx_models.parse(f"""
        (float[{WIDTH}] x) => (float[{2 * WIDTH}] y)
        <int64[1] start = {{-{WIDTH}}}, int64[1] end = {{{size}}}>
        {{ last = Slice(table, start, end)  y = Concat <axis = 0> (x, last) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(_table(number, size), "table"))
    path = directory / f"weighty{number}.onnx"
    onnx.save(model, path)
    return path
