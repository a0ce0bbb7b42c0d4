"""The modules that the tests run: packed on the host, and read in the guest."""

import subprocess
from pathlib import Path

import numpy as np

from tests.support.modules import pack

# Of each buffer, weight and scratch: a few huge pages, and a small one.
SIZE = (6 << 20) + 4096
ONNX_WEIGHT_BYTES = 16 << 20

_KERNEL = """
#include <shunter/abi.h>

SHUNTER_KERNEL(locate) {
  uint64_t* addresses = call->arguments[0].buffer.data;
  for (uint32_t i = 1; i < call->argument_count; ++i) {
    const shunter_buffer buffer = call->arguments[i].buffer;
    /* Linux gives a page's node only once this process has mapped it. */
    for (uint64_t at = 0; at < buffer.size; at += 4096) (void)((volatile char*)buffer.data)[at];
    addresses[i - 1] = (uint64_t)buffer.data;
  }
  return 0;
}
"""

_PROBE = f"""
name: "probe"
kernels {{ name: "locate" code {{ data {{ file: "locate.c" }} architecture: "x86-64" }} }}
weights {{ name: "table" data {{ file: "table.bin" }} }}
entry_points {{
  name: "forward"
  dimensions {{ name: "n" max: 1000000000 }}
  inputs {{ name: "x" type: U8 shape: "n" }}
  outputs {{ name: "addresses" type: U64 shape: "3" }}
  programs {{
    targets: "cpu"
    scratch {{ name: "work" size: "{SIZE}" }}
    commands {{ fill {{ to {{ buffer: "work" }} byte: 1 }} }}
    commands {{ dispatch {{ kernel: "locate" grid: "1"
      arguments {{ write {{ buffer: "addresses" }} }}
      arguments {{ read {{ buffer: "x" }} }}
      arguments {{ read {{ buffer: "table" }} }}
      arguments {{ read {{ buffer: "work" }} }} }} }}
  }}
}}
"""


def pack_all(directory: Path) -> None:
    """Writes two modules.

    probe.shunt returns the worker's addresses of its input, its weight and its scratch.
    lookup.shunt is an ONNX model that returns its indices, from a table of ONNX_WEIGHT_BYTES.
    """
    files = {"locate.c": _KERNEL, "table.bin": b"\1" * SIZE}
    pack(directory / "probe", _PROBE, files).rename(directory / "probe.shunt")
    _pack_lookup(directory)


def _pack_lookup(directory: Path) -> None:
    # The guest also imports this file, and would take seconds over these.
    import onnx

    from tests.support.onnx_models import parse

    model = parse("(int64[n] x) => (int64[n] y) { y = Gather(table, x) }")
    table = np.arange(ONNX_WEIGHT_BYTES // 8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, directory / "lookup.onnx")
    command = ["shunter-module", "pack", "lookup.onnx", "-o", "lookup.shunt"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"packing lookup.onnx failed:\n{result.stdout}{result.stderr}")
