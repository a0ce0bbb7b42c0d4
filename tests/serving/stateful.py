"""CPU modules with state, with outputs whose size depends on the data, and with a callback."""

from pathlib import Path

from tests.support.modules import pack

# As `x`: the call spoils the state and fails, or waits while the file `closed` exists.
FAILS, WAITS = -1, 9
COUNT_TYPES = ("I8", "I32", "I64", "U8", "U64")

_KERNELS = r"""
#include <fcntl.h>
#include <shunter/abi.h>
#include <unistd.h>

SHUNTER_KERNEL(append) {
  const int64_t x = *(const int64_t*)call->arguments[0].buffer.data;
  uint64_t* digits = call->arguments[1].buffer.data;
  *digits = *digits * 10 + x;
  /* A kernel that has always been quick is run on the scheduler's thread, which must stay free. */
  usleep(200);
  if (x == WAITS) close(open(FOLDER "/entered", O_CREAT | O_WRONLY, 0600));
  while (x == WAITS && access(FOLDER "/closed", F_OK) == 0) usleep(1000);
  return x == FAILS ? 77 : 0;
}
"""

_STATE = """
kernels { name: "append" code { data { file: "kernels.c" } } }
entry_points {
  name: "forward"
  inputs { name: "x" type: I64 shape: "1" }
  outputs { name: "digits" type: I64 shape: "1" state: true }
  outputs { name: "y" type: I64 shape: "1" }
  programs { targets: "cpu"
    commands { dispatch { kernel: "append" grid: "1"
      arguments { read { buffer: "x" } } arguments { write { buffer: "digits" } } } }
    commands { copy { from { buffer: "digits" } to { buffer: "y" } } } }
}
entry_points {
  name: "swap"
  inputs { name: "x" type: I64 shape: "1" }
  inputs { name: "ballast" type: U8 shape: "2000000" }
  outputs { name: "y" type: I64 shape: "1" }
  outputs { name: "kept" type: I64 shape: "1" state: true }
  outputs { name: "digits" type: I64 shape: "1" state: true }
  programs { targets: "cpu"
    commands { copy { from { buffer: "kept" } to { buffer: "y" } } }
    commands { copy { from { buffer: "digits" } to { buffer: "kept" } } }
    commands { copy { from { buffer: "x" } to { buffer: "digits" } } } }
}
"""

_LENGTH = """
entry_points {
  name: "first_TYPE"
  dimensions { name: "n" max: 1000 }
  inputs { name: "x" type: F32 shape: ["n", "2"] }
  inputs { name: "rows" type: TYPE }
  outputs { name: "y" type: F32 shape: ["n", "2"] length: "count" }
  outputs { name: "count" type: TYPE }
  outputs { name: "fixed" type: U8 shape: "200" length: "count" }
  programs { targets: "cpu"
    commands { copy { from { buffer: "x" } to { buffer: "y" } } }
    commands { fill { to { buffer: "fixed" } byte: 7 } }
    commands { copy { from { buffer: "rows" } to { buffer: "count" } } } }
}
"""

_PAUSE = """
name: "pause"
entry_points {
  name: "forward"
  outputs { name: "y" type: U8 shape: "1" }
  programs { targets: "cpu" commands { host_call { callback: "pause" timeout_milliseconds: 60000
    write { buffer: "y" type: U8 shape: "1" } } } }
}
"""


def pack_digits(folder: Path, name: str = "digits") -> Path:
    """`forward` appends the digit `x` to its state, and gives the number so far.

    `swap` puts `x` in its place, and gives the number that its previous call displaced.
    """
    defines = {"FOLDER": f'"{folder}"', "FAILS": FAILS, "WAITS": WAITS}
    source = "".join(f"#define {word} {value}\n" for word, value in defines.items()) + _KERNELS
    return pack(folder, f'name: "{name}"' + _STATE, {"kernels.c": source})


def pack_pause(folder: Path) -> Path:
    """`forward` has the callback "pause" write `y`."""
    return pack(folder, _PAUSE)


def pack_rows(folder: Path) -> Path:
    """`first_I32` and its like give that many `rows` of `x`, and as many sevens."""
    return pack(folder, 'name: "rows"' + "".join(_LENGTH.replace("TYPE", t) for t in COUNT_TYPES))
