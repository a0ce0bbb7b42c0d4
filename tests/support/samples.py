"""A small CPU module for the tests of the clients."""

from pathlib import Path

from tests.support.modules import DTYPES, pack

_KERNELS = """
#include <shunter/abi.h>
#include <unistd.h>

SHUNTER_KERNEL(twice) {
  const float* x = call->arguments[0].buffer.data;
  float* y = call->arguments[1].buffer.data;
  for (uint64_t i = 0; i < call->arguments[0].buffer.size / sizeof *x; ++i) y[i] = 2 * x[i];
  return 0;
}

SHUNTER_KERNEL(stall) {
  for (;;) pause();
}

SHUNTER_KERNEL(crash) {
  *(volatile int*)0 = 1;
  return 0;
}
"""

_ENTRY_POINTS = """
name: "sample"
kernels { name: "twice" code { data { file: "kernels.c" } } }
kernels { name: "stall" code { data { file: "kernels.c" } } }
kernels { name: "crash" code { data { file: "kernels.c" } } }
entry_points {
  name: "forward"
  dimensions { name: "n" max: 1000000000 }
  inputs { name: "x" type: F32 shape: "n" }
  outputs { name: "y" type: F32 shape: "n" }
  programs { targets: "cpu" commands { dispatch { kernel: "twice" grid: "1"
    arguments { read { buffer: "x" } } arguments { write { buffer: "y" } } } } }
}
entry_points {
  name: "swap"
  inputs { name: "a" type: I64 }
  inputs { name: "self" type: I64 }
  outputs { name: "first" type: I64 }
  outputs { name: "second" type: I64 }
  programs { targets: "cpu"
    commands { copy { from { buffer: "self" } to { buffer: "first" } } }
    commands { copy { from { buffer: "a" } to { buffer: "second" } } } }
}
"""

_FAULTY = """
entry_points {
  name: "KERNEL"
  outputs { name: "y" type: U8 }
  programs { targets: "cpu" commands { dispatch { kernel: "KERNEL" grid: "1"
    arguments { write { buffer: "y" } } } } }
}
"""

_IDENTITY = """
entry_points {
  name: "identity_TYPE"
  dimensions { name: "a" max: 9 } dimensions { name: "b" max: 9 } dimensions { name: "c" max: 9 }
  inputs { name: "x" type: TYPE shape: ["a", "b", "c"] }
  outputs { name: "y" type: TYPE shape: ["a", "b", "c"] }
  programs { targets: "cpu" commands { copy { from { buffer: "x" } to { buffer: "y" } } } }
}
"""


def pack_sample(directory: Path) -> Path:
    """`forward` doubles, `identity_F32` and its like copy; `swap`, `stall` and `crash` do so."""
    identities = "".join(_IDENTITY.replace("TYPE", name) for name in DTYPES)
    faulty = "".join(_FAULTY.replace("KERNEL", name) for name in ("stall", "crash"))
    return pack(directory, _ENTRY_POINTS + faulty + identities, {"kernels.c": _KERNELS})
