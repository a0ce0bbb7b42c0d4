"""A module whose programs call the host, use files and keep state, on any device."""

import functools
import tempfile
from pathlib import Path

import shunter

from tests.conformance import manifests as m
from tests.support import vulkan
from tests.support.modules import pack

PLUGINS = """
#include <shunter/abi.h>
#include <unistd.h>

SHUNTER_KERNEL(add) {
  if (call->argument_count != 2 || call->grid[0] != 1) return 1;
  const float* x = call->arguments[0].buffer.data;
  float* y = call->arguments[1].buffer.data;
  for (uint64_t i = 0; i < call->arguments[0].buffer.size / 4; ++i) y[i] += x[i];
  return 0;
}

SHUNTER_KERNEL(refuse) { return 42; }

SHUNTER_KERNEL(hang) {
  for (;;) pause();
}
"""


def _view(side, buffer, type_name="F32", shape='"n"'):
    return f'{side} {{ buffer: "{buffer}" type: {type_name} shape: [{shape}] }}'


def _host(kind, name, *views, milliseconds=300_000):
    limit = f"timeout_milliseconds: {milliseconds}"
    return f'{{ host_call {{ {kind}: "{name}" {" ".join(views)} {limit} }} }}'


def _copy(source, target):
    return f'{{ copy {{ from {{ buffer: "{source}" }} to {{ buffer: "{target}" }} }} }}'


def _file(command, file, buffer, position=""):
    where = f'file: "{file}" position: "{position}"'
    return f'{{ {command} {{ {where} range {{ buffer: "{buffer}" }} }} }}'


def _program(*commands, scratch=""):
    return m.program(scratch, *(f"commands {each}" for each in commands))


def _entry(name, *commands, scratch=""):
    """From x to y, both f32[n]."""
    tensors = m.dimensions("n"), m.takes("x"), m.gives("y")
    return m.entry(name, *tensors, _program(*commands, scratch=scratch))


def _between(name, kind, callee, **limit):
    """The callee reads x, and changes a copy of x that then becomes y."""
    call = _host(kind, callee, _view("read", "x"), _view("write", "t"), **limit)
    return _entry(name, _copy("x", "t"), call, _copy("t", "y"), scratch=m.scratch("t"))


_GOING = _view("write", "going", "I32", "")
_LOOP = f"""{{ while {{ condition {{ buffer: "going" type: I32 }} cap: "100000"
  body {_host("callback", "f", _view("write", "y"), _GOING)} }} }}"""
_KEPT = 'outputs { name: "kept" type: F32 shape: "4" state: true }'
_FOUR = m.takes("x", shape=[4]), m.gives("y", shape=[4])

MANIFEST = "\n".join(
    [
        'name: "host"',
        *(
            f'kernels {{ name: "{name}" code {{ data {{ file: "plugins.c" }} }} }}'
            for name in ("add", "refuse", "hang")
        ),
        _between("forward", "callback", "f"),
        _between("hurried", "callback", "f", milliseconds=100),
        _between("add", "plugin", "add"),
        _between("refuse", "plugin", "refuse"),
        _between("hang", "plugin", "hang", milliseconds=100),
        _entry(
            "fresh",
            _host("callback", "f", _view("write", "t")),
            _copy("t", "y"),
            scratch=m.scratch("t"),
        ),
        _entry("identity", _copy("x", "y")),
        _entry("bare", _host("callback", "f"), _copy("x", "y")),
        _entry(
            "loop",
            _copy("x", "y"),
            '{ fill { to { buffer: "going" } byte: 1 } }',
            _LOOP,
            scratch='scratch { name: "going" size: "4" }',
        ),
        _entry(
            "exchange", _file("read_file", "source", "y", "4 * n"), _file("write_file", "sink", "x")
        ),
        m.entry(
            "named",
            m.takes("attach", shape=[4]),
            m.gives("y", shape=[4]),
            _program(
                _copy("attach", "y"), _host("callback", "f", _view("write", "y", shape='"4"'))
            ),
        ),
        # Each of these gives what the state held.
        m.entry("swap", _KEPT, *_FOUR, _program(_copy("kept", "y"), _copy("x", "kept"))),
        m.entry("peek", _FOUR[1], _KEPT, _program(_copy("kept", "y"))),
        m.entry(
            "update",
            *_FOUR,
            _KEPT,
            _program(
                _copy("kept", "y"),
                _host(
                    "callback",
                    "f",
                    _view("read", "x", shape='"4"'),
                    _view("write", "kept", shape='"4"'),
                ),
            ),
        ),
        m.entry(
            "first",
            m.dimensions("n"),
            m.takes("x", shape=["n", 2]),
            m.takes("wanted", "I32", []),
            'outputs { name: "y" type: F32 shape: ["n", "2"] length: "count" }',
            _KEPT,
            m.gives("count", "I32", []),
            _program(_copy("x", "y"), _copy("wanted", "count")),
        ),
    ]
)


def pack_module(directory: Path) -> Path:
    return pack(directory, MANIFEST, {"plugins.c": PLUGINS})


def start_daemon(directory: Path):
    return vulkan.start(directory, others="cpu,cuda")


@functools.cache
def devices() -> list[str]:
    with (
        tempfile.TemporaryDirectory() as directory,
        start_daemon(Path(directory)) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        return [device.name for device in client.devices()]
