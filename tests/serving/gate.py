"""A module that a test can stop in mid-call, and that records each batch that it runs."""

import contextlib
import itertools
from pathlib import Path

import numpy as np

from tests.support.daemon import eventually
from tests.support.kserve import start
from tests.support.modules import pack

FAILS = -1
FAILURE_CODE = 77
_FIRST_TICKET = 1_000_000

_KERNEL = r"""
#include <fcntl.h>
#include <shunter/abi.h>
#include <stdio.h>
#include <unistd.h>

SHUNTER_KERNEL(gate) {
  const int32_t* x = call->arguments[0].buffer.data;
  int32_t* y = call->arguments[1].buffer.data;
  const int rows = call->arguments[0].buffer.size / sizeof *x;

  char text[4096];
  int length = 0;
  for (int i = 0; i < rows; ++i) length += sprintf(text + length, "%d ", x[i]);
  text[length++] = '\n';
  const int record = open(FOLDER "/batches", O_WRONLY | O_APPEND);
  if (write(record, text, length) != length) return 1;
  close(record);

  /* A kernel that has always been quick is run on the scheduler's thread, which must stay free. */
  usleep(200);
  for (int i = 0; i < rows; ++i) {
    if (x[i] == FAILS) return FAILURE_CODE;
    snprintf(text, sizeof text, "%s/closed-%d", FOLDER, x[i]);
    while (access(text, F_OK) == 0) usleep(1000);
    y[i] = x[i] + 1;
  }
  return 0;
}
"""

_MANIFEST = """
name: "gate"
kernels { name: "gate" code { data { file: "gate.c" } } }
entry_points {
  name: "forward"
  dimensions { name: "n" min: 1 max: 64 }
  inputs { name: "x" type: I32 shape: ["n", "1"] }
  outputs { name: "y" type: I32 shape: ["n", "1"] }
  programs { targets: "cpu" commands { dispatch { kernel: "gate" grid: "1"
    arguments { read { buffer: "x" } } arguments { write { buffer: "y" } } } } }
}
"""


def rows(*values):
    return np.array(values, np.int32).reshape(-1, 1)


class Gate:
    """`module` adds 1 to each row. It fails on FAILS, and waits on a ticket that is closed."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._record = folder / "batches"
        self._tickets = itertools.count(_FIRST_TICKET, 10)
        defines = {"FOLDER": f'"{folder}"', "FAILS": FAILS, "FAILURE_CODE": FAILURE_CODE}
        source = "".join(f"#define {name} {value}\n" for name, value in defines.items()) + _KERNEL
        self.module = pack(folder, _MANIFEST, {"gate.c": source})
        self.forget()

    def forget(self):
        self._record.write_text("")

    def batches(self):
        """The rows, with any padding, of each execution that has begun since `forget`."""
        *lines, _unfinished = self._record.read_text().split("\n")
        return [[int(word) for word in line.split()] for line in lines]

    def ticket(self):
        return next(self._tickets)

    def await_entry(self, ticket):
        eventually(lambda: any(ticket in batch for batch in self.batches()))

    @contextlib.contextmanager
    def closed(self, ticket=None):
        ticket = ticket or self.ticket()
        marker = self._folder / f"closed-{ticket}"
        marker.touch()
        try:
            yield ticket
        finally:
            marker.unlink()

    @contextlib.contextmanager
    def occupying(self, client, model):
        """Keeps one call inside the model, which `batches` leaves out. Gives its future."""
        with self.closed() as ticket:
            future = start(client, model, {"x": rows(ticket)})
            self.await_entry(ticket)
            self.forget()
            yield future
        assert future.result().as_numpy("y").tolist() == [[ticket + 1]]
