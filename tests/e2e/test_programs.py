"""Programs made of other modules: `imports` in a manifest, and the Python builder."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import shunter
from shunter.compile import Builder, CompileError

from tests.e2e import host_programs
from tests.support import onnx_models
from tests.support.errors import fails
from tests.support.modules import pack

SOURCE = """#include <shunter/abi.h>
SHUNTER_KERNEL(add) {
  const uint32_t i = call->workgroup[0];
  const float* x = call->arguments[0].buffer.data;
  if (x[i] < 0) return 7;
  ((float*)call->arguments[2].buffer.data)[i] = x[i] + *(float*)call->arguments[1].buffer.data;
  return 0;
}"""


def _add(weight, source, target):
    return f"""commands {{ label: "add {weight}" dispatch {{ kernel: "add" grid: "n"
      arguments {{ read {{ buffer: "{source}" }} tile: "4" }}
      arguments {{ read {{ buffer: "{weight}" }} }}
      arguments {{ write {{ buffer: "{target}" }} tile: "4" }} }} }}"""


def _entry(name, body, alignment=16):
    return f"""entry_points {{ name: "{name}" dimensions {{ name: "n" min: 1 max: 1000 }}
      inputs {{ name: "x" type: F32 shape: "n" alignment: {alignment} }}
      outputs {{ name: "y" type: F32 shape: "n" alignment: {alignment} }}
      programs {{ targets: "cpu" scratch {{ name: "s" size: "4 * n" }} {body} }} }}"""


HOOK = 'commands { hook { name: "middle" write { buffer: "s" type: F32 shape: "n" } } }'
BRANCH = 'commands { if { condition { buffer: "x" type: I32 } } }'
PARTS = "\n".join(
    [
        'name: "parts" kernels { name: "add" code { data { file: "add.c" } } }',
        *(
            f'weights {{ name: "{name}" data {{ file: "{name}.npy" }} }}'
            for name in ("one", "less")
        ),
        _entry("forward", _add("one", "x", "s") + HOOK + _add("one", "s", "y")),
        _entry("lower", _add("less", "x", "y"), alignment=64),
        _entry("branches", BRANCH + _add("one", "x", "y")),
    ]
)
CALL = """commands { call { function: "parts.forward"
  inputs { buffer: "x" type: F32 shape: "n" } outputs { buffer: "y" type: F32 shape: "n" } } }"""
IMPORTER = 'name: "whole"\nimports { name: "parts" file: "parts.shunt" }\n' + _entry(
    "forward", CALL
)
X = np.arange(10, 20, dtype=np.float32)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    files = {"add.c": SOURCE, "one.npy": np.float32([1]), "less.npy": np.float32([-5])}
    return pack(tmp_path_factory.mktemp("parts"), PARTS, files)


@pytest.fixture
def client(shared_daemon):
    with shunter.connect(shared_daemon.address) as client:
        yield client


@pytest.fixture
def b():
    return Builder({"n": (1, 1000)})


@pytest.fixture
def x(b):
    return b.input("x", "f32", ["n"])


@pytest.fixture
def finish(b, client, tmp_path):
    def load(**outputs):
        for name, value in outputs.items():
            b.output(name, value)
        return client.load(b.save(tmp_path / "built.shunt"))

    return load


def inspect(path, *flags):
    return subprocess.check_output(["shunter-module", "inspect", path, *flags], text=True)


def test_an_import_brings_only_what_is_called_and_keeps_it_from_clients(parts, client, tmp_path):
    whole = pack(tmp_path, IMPORTER, {"parts.shunt": parts.read_bytes()})
    (tmp_path / "parts.shunt").unlink()
    described = json.loads(inspect(whole, "--json"))
    assert [weight["name"] for weight in described["weights"]] == ["parts.one"]
    assert "middle: write f32[?]" in inspect(whole)
    model = client.load(whole)
    np.testing.assert_array_equal(model(X), X + 2)
    with fails("NOT_FOUND", "parts.forward"):
        model.using(entry="parts.forward")(X)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("parts.shunt", "absent.shunt", ':2: import "parts": .*absent.shunt'),
        ("parts.shunt", "manifest.txtpb", ':2: import "parts": "manifest.txtpb": '),
        ('file: "parts.shunt"', "", "file is missing"),
        ('name: "parts"', 'name: "a.b"', 'may not hold "."'),
        ("imports {", 'imports { name: "parts" file: "parts.shunt" } imports {', "used twice"),
        ("parts.forward", "parts.backward", "no entry point .backward.; it has forward, lower"),
        ("parts.forward", "other.forward", ":6: .* no earlier function is named"),
        (
            "parts.forward",
            "parts.branches",
            "txtpb: function .parts.branches.: it has a read, an if",
        ),
        ('"cpu"', '["cpu", "vulkan"]', ":6: .*has no program for vulkan"),
        ('inputs { buffer: "x"', 'inputs { buffer: "parts.one"', ":2: .*only its entry points"),
        ("imports {", 'weights { name: "parts.one" } imports {', ":2: .*already that of a weight"),
    ],
)
def test_a_bad_import_is_refused_with_its_place(parts, tmp_path, before, after, message):
    text, files = IMPORTER.replace(before, after), {"parts.shunt": parts.read_bytes()}
    with pytest.raises(RuntimeError, match=message):
        pack(tmp_path, text, files)
    assert not (tmp_path / "module.shunt").exists()


@pytest.mark.filterwarnings("ignore:some calls will fail")
def test_a_built_module_can_be_called_and_hooked_in_its_turn(parts, b, x, client, tmp_path):
    inner = b.call(parts, x)
    b.hook("after", write=[inner[1:]])
    b.output("y", inner)
    first, outer = b.save(tmp_path / "first.shunt"), Builder()

    def lower(value):
        outer.call(parts, value, entry="lower", out=value)

    hooks = {"middle": lower, "after": lower}
    outer.output("y", outer.call(first, outer.input("x", "f32", [10]), hooks=hooks))
    result = client.load(outer.save(tmp_path / "second.shunt"))(X)
    np.testing.assert_array_equal(result, X - 3 - 5 * (X > 10))


@pytest.mark.filterwarnings("ignore:some calls will fail")
def test_outputs_hold_their_last_values_and_whole_ones_are_not_copied(
    parts, b, x, finish, tmp_path
):
    first = b.call(parts, x, entry="lower")
    b.output("first", first)
    b.output("tail", first[2:])
    b.call(parts, x, out=first)
    table = b.constant(np.arange(6, dtype=">i2").reshape(2, 3))
    outputs = finish(again=first, same=x, rows=x.reshape([2, "n / 2"])[1], table=table[1])(X)
    expected = X + 2, X[2:] + 2, X + 2, X, X[5:], [3, 4, 5]
    for got, wanted in zip(outputs.values(), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
    (program,) = json.loads(inspect(tmp_path / "built.shunt", "--json"))["entry_points"][0][
        "programs"
    ]
    assert program["commands"]["copy"] == 5


def test_sizes_that_only_a_call_can_tell_are_checked_then(b, x, finish):
    pairs, first = x.reshape(["n / 2", 2]), b.empty("f32", [4])
    b.copy(x[:"min(n, 4)"], first)
    with pytest.warns(match="some calls will fail"):
        model = finish(pairs=pairs, first=first, sixth=x[5])
    assert model(X)["sixth"] == 15
    for count, message in (
        (9, "f32[n] cannot be f32[n / 2,2]"),
        (2, "cannot copy"),
        (4, "lie outside"),
    ):
        with fails("INVALID_ARGUMENT", message):
            model(X[:count])


def test_a_kernel_that_fails_within_a_chain_is_named(parts, b, x, finish):
    hooks = {"middle": lambda value: b.call(parts, value, entry="lower", out=value)}
    model = finish(y=b.call(parts, b.call(parts, x, entry="lower"), hooks=hooks))
    with fails("ABORTED", "module.forward: add one", "error 7 in workgroup [3,0,0]"):
        model(np.float32([20, 20, 20, 4]))
    np.testing.assert_array_equal(model(X), X - 8)


def test_an_importers_weight_may_have_the_name_of_a_callees_buffer(parts, client, tmp_path):
    text = IMPORTER.replace('scratch { name: "s" size: "4 * n" }', "")
    text = text.replace('inputs { name: "x"', 'inputs { name: "unused"')
    text += "".join(f'weights {{ name: "{name}" data {{ file: "w.npy" }} }}' for name in "xs")
    files = {"parts.shunt": parts.read_bytes(), "w.npy": np.resize(X, 1000)}
    np.testing.assert_array_equal(client.load(pack(tmp_path, text, files))(0 * X), X + 2)


def test_an_import_keeps_its_lengths_and_plugins_to_itself(tmp_path):
    files = {"host.shunt": host_programs.pack_module(tmp_path / "host").read_bytes(), "w": b"1234"}

    def importer(function, inputs, outputs):
        tensors = " ".join(
            f'{side} {{ buffer: "s" offset: "{256 * place}" {tensor} }}'
            for place, (side, tensor) in enumerate(
                [*(("inputs", each) for each in inputs), *(("outputs", each) for each in outputs)]
            )
        )
        return f"""name: "m" imports {{ name: "host" file: "host.shunt" }}
          weights {{ name: "count" data {{ file: "w" }} }}
          entry_points {{ name: "forward" outputs {{ name: "y" type: I32 }}
            programs {{ targets: "cpu" scratch {{ name: "s" size: "2048" }}
              commands {{ call {{ function: "host.{function}" {tensors} }} }}
              commands {{ copy {{ from {{ buffer: "count" }} to {{ buffer: "y" }} }} }} }} }}"""

    four, rows, number = 'type: F32 shape: "4"', 'type: F32 shape: ["4", "2"]', "type: I32"
    packed = pack(tmp_path, importer("first", [rows, number], [rows, four, number]), files)
    assert 'length: "host.count"' in inspect(packed, "--manifest")
    with pytest.raises(RuntimeError, match="it has a host call"):
        pack(tmp_path, importer("add", [four], [four]), files)


def test_a_splice_runs_though_its_callees_outputs_are_empty(b, x, finish, tmp_path):
    tail = Builder({"n": (1, 1000)})
    given = tail.input("x", "f32", ["n"])
    tail.hook("tap", read=[given])
    tail.output("y", given[1:])
    inner, wrapper = tail.save(tmp_path / "tail.shunt"), Builder({"n": (1, 1000)})
    wrapper.output("y", wrapper.call(inner, wrapper.input("x", "f32", ["n"])))
    seen = b.zeros("f32", ["n"])
    b.call(wrapper.save(tmp_path / "wrapper.shunt"), x, hooks={"tap": lambda v: b.copy(v, seen)})
    assert finish(seen=seen)(X[:1]) == X[:1]


def test_a_hook_may_have_other_extents_and_any_offset_at_each_place(parts, b, finish, tmp_path):
    layers = Builder()
    first = layers.call(parts, layers.input("x", "f32", [10])).reshape([10, 1])
    layers.hook("layer", write=[first])
    layers.hook("layer", write=[first[1:5]])
    layers.output("y", first)
    path = layers.save(tmp_path / "layers.shunt")
    hook, _ = json.loads(inspect(path, "--json"))["entry_points"][0]["hooks"]
    assert hook["write"] == [{"type": "f32", "shape": [None, "1"]}]

    def add_two(value):
        row = value.reshape(value.shape[:1])
        b.call(parts, row, out=row)

    with pytest.warns(match=r"is f32\[1\], expected f32\[10\]"):
        model = finish(y=b.call(path, b.input("x", "f32", ["n"]), hooks={"layer": add_two}))
    np.testing.assert_array_equal(model(X)[:, 0], X + 4 + 2 * ((X > 10) & (X < 15)))


def test_a_hooks_value_may_be_one_of_the_callers(parts, b, x, finish, tmp_path):
    body = _add("one", "x", "y") + HOOK.replace('"s"', '"y"')
    files = {"add.c": SOURCE, "one.npy": np.float32([1]), "less.npy": np.float32([-5])}
    ends_in_hook, y = pack(tmp_path, PARTS + _entry("last", body), files), b.empty("f32", ["n"])
    b.call(
        ends_in_hook, x, entry="last", out=y, hooks={"middle": lambda v: b.call(parts, y, out=v)}
    )
    np.testing.assert_array_equal(finish(y=y)(X), X + 3)


def test_a_branch_sizes_its_tensors_by_its_own_variables(parts, b, x, finish):
    counts, y = b.input("counts", "i32", [2]), b.zeros("f32", ["n"])
    with b.if_(counts[0]):
        count = b.read(counts[0])
        b.copy(b.call(parts, x[:count]), y[:count])
    with b.else_():
        count = b.read(counts[1])
        b.copy(b.call(parts, x[:count], entry="lower"), y[:count])
    model = finish(y=y)
    np.testing.assert_array_equal(model(X, np.int32([3, 9])), (X + 2) * (X < 13))
    np.testing.assert_array_equal(model(X, np.int32([0, 9])), (X - 5) * (X < 19))


def test_a_call_in_a_branch_may_leave_only_the_sizes_between_the_ends(parts, client, tmp_path):
    b = Builder({"n": (1, 2000)})
    x, y = b.input("x", "f32", ["n"]), b.zeros("f32", ["n - 1"])
    tail = b.empty("f32", ["n - 1"])
    b.copy(x[1:], tail)
    with b.if_(b.constant(True)):
        b.call(parts, tail, out=y)
    b.output("y", y)
    with pytest.warns(match="some calls will fail"):
        model = client.load(b.save(tmp_path / "built.shunt"))
    np.testing.assert_array_equal(model(X), X[1:] + 2)


def test_modules_with_long_names_nest_as_deep_as_calls_may(parts, client, tmp_path):
    path = parts
    for level in range(32):
        b = Builder({"n": (1, 1000)})
        b.output("y", b.call(path, b.input("x", "f32", ["n"])))
        path = b.save(tmp_path / f"{'stage' * 20}{level}.shunt")
    np.testing.assert_array_equal(client.load(path)(X), X + 2)


def test_a_file_that_changes_before_the_save_is_refused(parts, b, x, tmp_path):
    path = tmp_path / "layer.shunt"
    path.write_bytes(parts.read_bytes())
    b.output("y", b.call(path, x))
    pack(tmp_path, IMPORTER, {"parts.shunt": parts.read_bytes()}).replace(path)
    with pytest.raises(CompileError, match="has changed since"):
        b.call(path, x)
    with pytest.raises(CompileError, match="has changed since"):
        b.save(tmp_path / "built.shunt")


def _escape(b, x, _):
    with b.if_(b.zeros("bool", [])):
        inner = b.zeros("f32", ["n"])
    b.output("y", inner)


def _within(action):
    def record(b, x, _):
        with b.while_(b.zeros("bool", []), cap=1):
            action(b, x)

    return record


MISTAKES = {
    "has no entry point 'back'": lambda b, x, parts: b.call(parts, x, entry="back"),
    "cannot read a module": lambda b, x, parts: b.call(parts.with_name("add.c"), x),
    "expected a file's path": lambda b, x, parts: b.call(x, x),
    "takes ['x']": lambda b, x, parts: b.call(parts, [x, x]),
    "['z'] by name": lambda b, x, parts: b.call(parts, {"z": x}),
    "is f32[], expected f32[n]": lambda b, x, parts: b.call(parts, x[0]),
    "with n from 1 to 1000": lambda b, x, parts: b.call(parts, b.zeros("f32", [1001])),
    "not a ndarray": lambda b, x, parts: b.call(parts, X),
    "another builder": lambda b, x, parts: b.call(parts, Builder().input("x", "f32", [1])),
    "cannot write the input": lambda b, x, parts: b.call(parts, x, out=x),
    "`out` does not match": lambda b, x, parts: b.call(parts, x, out={"z": x}),
    "`out` is f32[4], but output 'y' is f32[3]": lambda b, x, parts: b.call(
        parts, b.zeros("f32", [3]), out=b.empty("f32", [4])
    ),
    "has no hook 'end'": lambda b, x, parts: b.call(parts, x, hooks={"end": print}),
    "returned a new value": lambda b, x, parts: b.call(
        parts, x, hooks={"middle": lambda v: b.call(parts, v)}
    ),
    "must take its 1": lambda b, x, parts: b.call(parts, x, hooks={"middle": lambda: None}),
    "cannot copy": lambda b, x, _: b.copy(x, b.empty("f16", ["n"])),
    "lie outside f32[3]": lambda b, x, _: b.empty("f32", [3])[2:4],
    "-1 is neither": lambda b, x, _: x[-1],
    "only rows that lie together": lambda b, x, _: x[::2],
    "cannot be f32[2,2]": lambda b, x, _: b.empty("f32", [3]).reshape([2, 2]),
    "the type is 'float'": lambda b, x, _: b.empty("float", []),
    "type complex128": lambda b, x, _: b.constant(np.complex128(1)),
    "two tensors are named 'x'": lambda b, x, _: b.output("x", x),
    "is not one element": lambda b, x, _: b.read(b.zeros("i32", [2])),
    "straight after": lambda b, x, _: b.else_().__enter__(),
    "a block that has ended": _escape,
    "input cannot be used within while_": _within(lambda b, x: b.input("z", "f32", [])),
    "there is no output": lambda *_: None,
    "it has a read, an if or a while": lambda b, x, parts: b.output(
        "y", b.call(parts, x, entry="branches")
    ),
    '"m"': lambda b, x, _: b.output("y", b.zeros("f32", ["m"])),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message, parts, b, x, tmp_path):
    with pytest.raises(CompileError, match=re.escape(message)):
        MISTAKES[message](b, x, parts)
        b.save(tmp_path / "built.shunt")
    assert not list(tmp_path.iterdir())


def test_an_onnx_model_cannot_be_called(b, x, tmp_path):
    source, module = tmp_path / "adds.onnx", tmp_path / "adds.shunt"
    source.write_bytes(onnx_models.adds(1).SerializeToString())
    subprocess.run(["shunter-module", "pack", source, "-o", module], check=True)
    with pytest.raises(CompileError, match="runs in ONNX Runtime"):
        b.call(module, x)
    with pytest.raises(RuntimeError, match="an ONNX model cannot be called"):
        pack(tmp_path, IMPORTER.replace("parts.shunt", "adds.shunt"))


def test_the_manuals_first_program_runs(parts, client, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/programs.md").read_text()
    monkeypatch.chdir(tmp_path)
    for name in ("prepare", "model", "filter"):
        Path(f"{name}.shunt").symlink_to(parts)
    exec(re.search("```python\n(.*?)```", manual, re.DOTALL)[1], {})
    np.testing.assert_array_equal(client.load("whole.shunt")(X), X + 6)
