"""Long runs of bad input leak nothing, and running out of a resource fails only the call."""

import contextlib
import random
import resource

import grpc
import numpy as np
import shunter

from tests.support.daemon import eventually
from tests.support.errors import fails
from tests.support.processes import held_by, resident_bytes
from tests.support.wire import Wire

X = np.arange(4, dtype=np.float32)


def misbehave(address, module, damaged):
    with shunter.connect(address) as client:
        model, x = client.load(module), client.upload("cpu:0", np.ones(1 << 18, np.float32))
        queue, never = client.queue("cpu:0"), client.timeline()
        for attempt in (
            lambda: client.load(damaged),
            lambda: model(X.astype(int)),
            lambda: queue.call(model, [x], [x]).wait(),
            lambda: queue.fill(x.buffer, 1, offset=2**63, size=2**63).wait(),
            lambda: queue.barrier(wait=[(never, 1)], timeout=1e-4).wait(),
        ):
            with contextlib.suppress(shunter.Error):
                attempt()
                raise AssertionError("bad input was accepted")
        np.testing.assert_array_equal(model(X), 2 * X)
        queue.fill(x.buffer, 1, wait=[(never, 1)])


def test_clients_that_misbehave_leak_nothing(own_daemon, sample_module, tmp_path):
    damaged = tmp_path / "damaged.shunt"
    damaged.write_bytes(sample_module.read_bytes()[:-1])
    with shunter.connect(own_daemon.address) as client:
        processes = own_daemon.pid, client.devices()[0].worker_pid

    def run(rounds):
        for _ in range(rounds):
            misbehave(own_daemon.address, sample_module, damaged)
        eventually(lambda: own_daemon.metrics()["shunter_modules"] == 0)

    run(50)
    before = {pid: (held_by(pid), resident_bytes(pid)) for pid in processes}
    run(300)
    for pid, (held, resident) in before.items():
        eventually(lambda: np.all(np.less_equal(held_by(pid), held)))  # noqa: B023
        # A buffer lost each round would be 300 MiB.
        assert resident_bytes(pid) - resident < 32 << 20


def test_mutated_requests_get_answers(own_daemon, sample_module):
    wire, choose = Wire(own_daemon.address), random.Random(1)
    with contextlib.closing(wire.channel), wire.session() as session:
        wire.call("LoadModule", name="m", data=sample_module.read_bytes())
        own = {"session": session}
        buffer = wire.call("CreateBuffer", **own, device="cpu:0", size=64).value
        line = wire.call("CreateQueue", **own, device="cpu:0").value
        x = {"name": "x", "type": "F32", "shape": [4]}
        call = {
            "module": "m",
            "inputs": [x | {"buffer": buffer}],
            "outputs": [{"name": "y", "buffer": buffer, "offset": 32}],
        }
        copy = {"source": buffer, "destination": buffer, "destination_offset": 9, "size": 9}
        works = enumerate([{"call": call}, {"copy": copy}, {"fill": {"buffer": buffer, "size": 3}}])
        valid = {
            "Invoke": {"module": "m", "inputs": [x | {"data": bytes(16)}]},
            "Submit": {"steps": [{"submit": {"id": n, "queue": line} | w} for n, w in works]},
            "Upload": {"buffer": buffer, "offset": 5, "data": b"abc"},
            "Download": {"buffer": buffer, "offset": 5, "size": 8},
        }
        codes = set()
        for method, fields in [*valid.items()] * 1000:
            request = bytearray(wire.encode(method, fields))
            for _ in range(choose.randint(1, 2)):
                request[choose.randrange(len(request))] = choose.choice([0, 1, 2, 5, 64, 127, 255])
            if method != "Invoke":
                request += wire.encode(method, own)
            responses = wire.stream(method, [bytes(request)], timeout=20)
            with contextlib.suppress(grpc.RpcError):
                list(responses)
            codes.add(responses.code().name)
    assert {"OK", "INVALID_ARGUMENT", "OUT_OF_RANGE", "NOT_FOUND"} <= codes
    assert not codes & {"DEADLINE_EXCEEDED", "UNAVAILABLE"}
    assert own_daemon.metrics()['shunter_worker_restarts_total{device="cpu:0"}'] == 0


def test_a_store_with_no_room_refuses_the_load_and_keeps_what_it_had(own_daemon, sample_module):
    with shunter.connect(own_daemon.address) as client:
        model = client.load(sample_module, name="model")
        usual = resource.prlimit(own_daemon.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(own_daemon.pid, resource.RLIMIT_FSIZE, (4096, usual[1]))
        with fails("RESOURCE_EXHAUSTED", "storing the module"):
            client.load(sample_module, name="model")
        resource.prlimit(own_daemon.pid, resource.RLIMIT_FSIZE, usual)
        assert not any((own_daemon.state_dir / "uploads").iterdir())
        np.testing.assert_array_equal(model(X), 2 * X)
