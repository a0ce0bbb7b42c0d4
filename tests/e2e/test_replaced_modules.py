"""What a client remembers of a module gives no wrong result once another has replaced that."""

import contextlib

import numpy as np
import pytest
import shunter

from tests.support import kserve
from tests.support.daemon import Daemon
from tests.support.errors import fails
from tests.support.modules import pack
from tests.support.wire import Wire, refused

X = np.float32([1, 2, 3, 4])
ENTRY = """name: "%s" entry_points { name: "forward" inputs { name: "x" type: F32 shape: "4" } %s
  programs { targets: "cpu" %s } }"""
Y = 'outputs { name: "y" type: F32 shape: "4" %s }'
COUNT = 'inputs { name: "k" type: I32 } outputs { name: "count" type: I32 }'
KEPT = Y % "" + 'outputs { name: "kept" type: F32 shape: "4" state: true }'
TALLY = """#include <shunter/abi.h>
static int calls;
SHUNTER_KERNEL(tally) { *(int32_t*)call->arguments[0].buffer.data = ++calls; return 0; }"""
COUNTED = """name: "counted" kernels { name: "tally" code { data { file: "tally.c" } } }
entry_points { name: "forward" inputs { name: "k" type: I32 } outputs { name: "calls" type: I32 }
  programs { targets: "cpu"
    commands { host_call { plugin: "tally" write { buffer: "calls" type: I32 } } }
    commands { read { name: "allowed" from { buffer: "k" type: I32 } } }
    commands { require { holds: "allowed > 0" message: "not allowed" } } } }"""


def copies(*pairs):
    command = 'commands { copy { from { buffer: "%s" } to { buffer: "%s" } } }'
    return " ".join(command % tuple(pair.split()) for pair in pairs)


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    """Those that have state return the input of the call before."""
    parts = {
        "whole": (Y % "" + COUNT, copies("x y", "k count")),
        "cut": (Y % 'length: "count"' + COUNT, copies("x y", "k count")),
        "stateless": (Y % "", copies("x y")),
        "stateful": (KEPT, copies("kept y", "x kept")),
        "other": (KEPT, copies("kept y", "x kept")),
    }
    return {
        name: pack(tmp_path_factory.mktemp(name), ENTRY % (name, *rest))
        for name, rest in parts.items()
    }


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon"), ["--devices", "cpu"]) as daemon:
        yield daemon


@pytest.fixture(params=["local", "remote"])
def client(request, daemon, monkeypatch):
    if request.param == "remote":
        monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")
    with shunter.connect(daemon.address) as client:
        assert client.local == (request.param == "local")
        yield client


@pytest.fixture
def publish(daemon, modules):
    """Another client loads a module under a name."""
    with shunter.connect(daemon.address) as other:
        yield lambda module, name="m": other.load(modules[module], name=name)


@pytest.fixture
def wire(daemon):
    wire = Wire(daemon.address)
    with contextlib.closing(wire.channel):
        yield wire


def test_outputs_are_cut_by_the_module_that_ran(client, publish):
    publish("whole")
    model = client.model("m")
    for module, rows in (("whole", 4), ("cut", 2), ("whole", 4)):
        publish(module)
        assert [len(model(X, np.int32(2))["y"]) for _ in range(2)] == [rows] * 2


def test_a_new_sequence_is_one_of_the_new_module(client, publish):
    publish("stateless")
    model = client.model("m")
    for module in ("stateless", "stateful", "other", "stateless"):
        publish(module)
        expected = [1, 2, 3] if module == "stateless" else [0, 1, 2]
        with model.sequence() as sequence:
            assert [sequence(X * step)[0] for step in (1, 2, 3)] == expected


@pytest.mark.parametrize("successor", ["other", "stateless"])
def test_a_sequence_does_not_pass_to_another_module(client, publish, successor):
    publish("stateful")
    sequence = client.model("m").sequence()
    sequence(X)
    publish("stateful")
    assert sequence(2 * X)[0] == 1
    publish(successor)
    for _ in range(2):
        with fails("NOT_FOUND", "replaced", "start another"):
            sequence(X)


def test_a_pinned_name_finds_only_its_module(wire, publish):
    first = publish("whole").info.id
    # FNV-1a of nothing.
    no_lengths = f"m@lengths-{0xCBF29CE484222325}"
    assert wire.call("GetModule", module=f"m@{first}").id == first
    second = publish("stateless").info.id
    assert wire.call("GetModule", module=no_lengths).id == second
    publish("cut")
    for reference in (f"m@{first}", no_lengths):
        with refused("NOT_FOUND", "has been replaced"):
            wire.call("GetModule", module=reference)
    with refused("NOT_FOUND"):
        wire.call("GetModule", module="m" + "@lengths-" * 100_000)


def test_names_for_one_file_do_not_share_sequences(daemon, wire, publish):
    def by_kserve(name, x, start):
        options = {"sequence_id": 1, "sequence_start": start}
        return kserve.infer(triton, name, {"x": x}, **options).as_numpy("y")[0]

    def by_invoke(name, x, start):
        inputs = [{"name": "x", "type": "F32", "shape": [4], "data": x.tobytes()}]
        response = wire.call(
            "Invoke", module=name, inputs=inputs, sequence={"id": "1", "start": start}
        )
        return np.frombuffer(response.outputs[0].data, np.float32)[0]

    publish("stateful", "a"), publish("stateful", "b")
    with kserve.grpc_client(daemon) as triton:
        for call in (by_kserve, by_invoke):
            call("a", X, True), call("b", 100 * X, True)
            assert [call("a", 2 * X, False), call("b", X, False)] == [1, 100]
        assert by_kserve("a:forward", X, False) == 2


def test_a_call_that_fails_after_its_plugin_is_not_made_again(client, tmp_path):
    model = client.load(pack(tmp_path, COUNTED, {"tally.c": TALLY}))
    before = model(np.int32(1))
    with pytest.raises(shunter.Error, match="not allowed"):
        model(np.int32(0))
    assert model(np.int32(1)) == before + 2
