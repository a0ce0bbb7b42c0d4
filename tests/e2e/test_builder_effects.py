"""What a built program keeps, and does on the host: states, lengths, callbacks and files."""

import json
import re
import subprocess
import threading

import numpy as np
import pytest
import shunter
from shunter.compile import Builder, CompileError

from tests.support.errors import fails
from tests.support.modules import pack

SOURCE = """#include <shunter/abi.h>
SHUNTER_KERNEL(tally) {
  const uint32_t i = call->workgroup[0];
  float* total = call->arguments[2].buffer.data;
  ((float*)call->arguments[1].buffer.data)[i] = total[i];
  total[i] += ((const float*)call->arguments[0].buffer.data)[3 - i];
  return 0;
}"""
TALLY = """name: "tally" kernels { name: "tally" code { data { file: "tally.c" } } }
  entry_points { name: "forward"
    inputs { name: "x" type: F32 shape: "4" }
    outputs { name: "before" type: F32 shape: "4" }
    outputs { name: "total" type: F32 shape: "4" state: true }
    programs { targets: "cpu" commands { dispatch { kernel: "tally" grid: "4"
      arguments { read { buffer: "x" } }
      arguments { write { buffer: "before" } }
      arguments { write { buffer: "total" } } } } } }"""
X = np.float32([1, 2, 4, 8])


@pytest.fixture(scope="module")
def tally(tmp_path_factory):
    """It adds its input, reversed, to its state, and gives what that held before."""
    return pack(tmp_path_factory.mktemp("tally"), TALLY, {"tally.c": SOURCE})


@pytest.fixture
def client(shared_daemon):
    with shunter.connect(shared_daemon.address) as client:
        yield client


@pytest.fixture
def b():
    return Builder()


@pytest.fixture
def x(b):
    return b.input("x", "f32", [4])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "built.shunt"


@pytest.fixture
def finish(b, client, path):
    def load(**outputs):
        for name, value in outputs.items():
            b.output(name, value)
        return client.load(b.save(path), device="cpu:0")

    return load


def entry_point(path):
    text = subprocess.check_output(["shunter-module", "inspect", "--json", path])
    return json.loads(text)["entry_points"][0]


def test_a_state_lasts_between_calls_and_a_callee_writes_it_in_place(
    tally, b, x, finish, client, path
):
    totals = b.state("totals", "f32", [2, 4])
    b.call(tally, x, out={"total": totals[1]})
    model = finish(before=b.call(tally, x, out={"total": totals[1]})["before"])
    assert "copy" not in entry_point(path)["programs"][0]["commands"]
    np.testing.assert_array_equal(model(X), X[::-1])

    kept, before = client.upload("cpu:0", np.float32([X, X])), client.zeros("cpu:0", [4], "float32")
    for _ in range(2):
        client.queue("cpu:0").call(model, [client.upload("cpu:0", X)], [kept, before]).wait()
    np.testing.assert_array_equal(kept.numpy(), [X, X + 4 * X[::-1]])
    np.testing.assert_array_equal(before.numpy(), X + 3 * X[::-1])


def test_a_callees_state_may_share_a_tensor_with_its_input_and_output(tally, b, x, finish):
    both = b.empty("f32", [2, 4])
    b.copy(x, both[0])
    b.call(tally, both[0], out={"total": both[0], "before": both[1]})
    np.testing.assert_array_equal(finish(y=both)(X), [X + X[::-1], X])


def test_an_output_is_cut_to_its_length(b, x, finish):
    b.output("y", x, length="count")
    model = finish(count=b.input("wanted", "i32", []))
    for count in (0, 3):
        np.testing.assert_array_equal(model(X, np.int32(count))["y"], X[:count])


def test_a_callback_reads_and_writes_in_each_pass_of_a_loop(tally, b, x, finish):
    total, going, seen = b.zeros("f32", [4]), b.empty("bool", []), []
    b.copy(b.constant(True), going)
    with b.while_(going, cap=10):
        b.call(tally, x, out={"total": total})
        b.callback("judge", read=[total[1], b.constant(np.float32(10))], write=[going])

    def judge(second, enough, going):
        seen.append(float(second))
        going[...] = second < enough

    result = finish(y=total)(X, attach={"judge": judge})
    assert seen == [4, 8, 12]
    np.testing.assert_array_equal(result, 3 * X[::-1])


def test_a_callback_may_read_what_it_writes(b, x, finish):
    def spread(whole, head, tail):
        head[...], tail[...] = whole[2:], whole[:2]

    v = b.empty("f32", [4])
    b.copy(x, v)
    b.callback("f", read=[v], write=[v[:2], v[2:]], timeout=3600)
    np.testing.assert_array_equal(finish(y=v)(X, attach={"f": spread}), np.roll(X, 2))


def test_a_callback_has_its_timeout_in_seconds(b, x, finish):
    b.callback("stuck", read=[x], timeout=0.0201)
    model, release = finish(y=x), threading.Event()
    with fails("DEADLINE_EXCEEDED", "stuck", "21 ms"):
        model(X, attach={"stuck": lambda _: release.wait()})
    release.set()


def test_files_are_read_and_written_at_their_positions(b, finish, tmp_path):
    row, start = b.zeros("f32", [3]), b.read(b.input("start", "i32", []))
    b.read_file("source", row[1:], position=f"4 * {start}")
    b.write_file("sink", row, position=2)
    b.write_file("sink", b.constant(np.uint8([7, 9])))
    (tmp_path / "source").write_bytes(X.tobytes())
    with open(tmp_path / "source", "rb") as source, open(tmp_path / "sink", "wb") as sink:
        result = finish(y=row)(np.int32(2), attach={"source": source, "sink": sink})
    assert result.tolist() == [0, 4, 8]
    assert (tmp_path / "sink").read_bytes() == bytes([7, 9]) + result.tobytes()


def test_scratch_has_a_type_so_a_nan_is_found_there(tally, b, x, client, path):
    total = b.zeros("f32", [4])
    b.output("y", b.call(tally, x, out={"total": total})["before"])
    model, queue = client.load(b.save(path)), client.queue("cpu:0", debug="nans")
    output = client.zeros("cpu:0", [4], "float32")
    queue.call(model, [client.upload("cpu:0", X)], [output]).wait()
    with pytest.raises(shunter.Error, match="NaN"):
        queue.call(model, [client.upload("cpu:0", X * np.nan)], [output]).wait()


@pytest.mark.parametrize("step", ["callback", "read_file", "write_file"])
def test_a_program_with_a_host_step_cannot_be_called(step, b, x, path, tmp_path):
    inner = Builder()
    y = inner.zeros("f32", [4])
    getattr(inner, step)("host", *([] if step == "callback" else [y]))
    inner.output("y", y)
    b.output("y", b.call(inner.save(tmp_path / "inner.shunt")))
    with pytest.raises(CompileError, match=r"inner\.forward.*it has a (host call|file transfer)"):
        b.save(path)


MISTAKES = {
    "is a state, so `out` must": lambda b, x, tally: b.call(tally, x),
    "cannot write the input": lambda b, x, tally: b.call(tally, x, out={"total": x}),
    "`out` is f32[3], but": lambda b, x, tally: b.call(
        tally, x, out={"total": b.zeros("f32", [3])}
    ),
    "is used in place, but": lambda b, x, tally: b.call(
        tally, x, out={"total": b.zeros("f32", [5])[1:]}
    ),
    "its sizes must be numbers": lambda b, x, _: b.state("s", "f32", ["n"]),
    "two tensors are named 'x'": lambda b, x, _: b.state("x", "f32", []),
    "length name Value": lambda b, x, _: b.output("y", x, length=x),
    '"absent"': lambda b, x, _: b.output("y", x, length="absent"),
    "callback name 'a b'": lambda b, x, _: b.callback("a b"),
    "a callback's `read` and `write` are lists": lambda b, x, _: b.callback("f", read=x),
    "cannot write the constant": lambda b, x, _: b.callback("f", write=[b.constant(X)]),
    "the timeout is 0": lambda b, x, _: b.callback("f", timeout=0),
    "the timeout is nan": lambda b, x, _: b.callback("f", timeout=np.nan),
    "at most 3600 s": lambda b, x, _: b.callback("f", timeout=3601),
    "`write` values 0 and 1": lambda b, x, _: b.callback(
        "f", write=[v := b.zeros("f32", [4]), v[3:]]
    ),
    "cannot write the input f32[4]": lambda b, x, _: b.read_file("f", x),
    "file name 3": lambda b, x, _: b.write_file(3, x),
    "-1 is neither": lambda b, x, _: b.write_file("f", x, position=-1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message, tally, b, x, path):
    with pytest.raises(CompileError, match=re.escape(message)):
        MISTAKES[message](b, x, tally)
        b.save(path)
