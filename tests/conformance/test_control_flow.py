"""Programs that read values, branch and loop."""

from pathlib import Path

import numpy as np
import shunter

from tests.conformance import flow_manifests
from tests.conformance.calls import PATIENCE, expect, ramp
from tests.support.daemon import eventually
from tests.support.errors import fails
from tests.support.modules import DTYPES

X = ramp(100)


def test_random_programs_agree_with_numpy(call, flow):
    random, x = np.random.default_rng(0), ramp(flow_manifests.ELEMENTS)
    for seed in flow_manifests.SEEDS:
        program, model = flow_manifests.RandomProgram(seed), flow.using(entry=f"random_{seed}")
        for counts in random.integers(4, size=(3, flow_manifests.COUNTS), dtype=np.int32):
            assert (
                call(model, {"x": x, "counts": counts}, {"y": x})["y"] == program(x, counts)
            ).all()


def test_a_variable_has_the_whole_value_of_each_type(flow, device):
    for name in flow_manifests.INTEGERS:
        ends = (
            (0, 1) if name == "BOOL" else (np.iinfo(DTYPES[name]).min, np.iinfo(DTYPES[name]).max)
        )
        for value in ends:
            y = flow.using(entry=f"show_{name}", device=device)(X, np.array(value, DTYPES[name]))
            count = (value % 251 + value // 65536 % 7) % 251
            assert y.tobytes() == X.tobytes()[:count].ljust(X.nbytes, b"\0"), (name, value)


def test_a_loop_may_reach_its_cap_but_not_pass_it(call, flow):
    model, x = flow.using(entry="repeat"), X[:3]
    with fails("ABORTED", "flow/repeat", "countdown", "cap of 6 passes"):
        call(model, {"x": x, "value": np.int32(7)}, {"y": x})
    for passes in (0, 1, 6):
        expect(call, model, {"x": x, "value": np.int32(passes)}, {"y": x + passes})
    expect(call, model, {"x": X[:0], "value": np.int32(0)}, {"y": X[:0]})
    with fails("ABORTED", "cap of 0 passes"):
        call(model, {"x": X[:0], "value": np.int32(1)}, {"y": X[:0]})


def test_values_are_checked_before_they_are_used(call, flow):
    model = flow.using(entry="indirect")
    for value, mentions in [
        ([3, 0, 0], ["with at=3", "out of range"]),
        ([1, -1, 0], ["count=-1", "the count is negative"]),
        ([2, 0, 101], ["count=101", "404 bytes"]),
    ]:
        with fails("INVALID_ARGUMENT", "flow/indirect", *mentions):
            call(model, {"x": X, "value": np.int32(value)}, {"y": X})
    for count in (0, 7, 100):
        expected = np.where(np.arange(100) < count, X, 1).astype(np.float32)
        expect(call, model, {"x": X, "value": np.int32([2, 0, count])}, {"y": expected})


def test_a_loop_sees_earlier_work_and_holds_up_later_work(client, queue, flow, increment):
    device, model = queue.device, flow.using(entry="repeat")
    x, y = client.upload(device, X), client.zeros(device, X.shape, X.dtype)
    passes, gate, done = client.upload(device, np.int32(0)), client.timeline(), client.timeline()
    queue.fill(passes.buffer, 20, size=1, wait=[(gate, 1)])
    for value in (1, 2):
        queue.call(model, [x, passes], [y], signal=[(done, value)])
        queue.call(increment, [y], [x])
    z = client.zeros(device, X.shape, X.dtype)
    other = client.queue(device).copy(y.buffer, z.buffer, wait=[(done, 2)])
    gate.signal(1)
    other.wait(PATIENCE)
    np.testing.assert_array_equal(z.numpy(), X + 41)


def test_a_failed_loop_stops_its_dependants(client, queue, flow):
    x, y = client.upload(queue.device, X[:1]), client.upload(queue.device, X[:1])
    passes, done = client.upload(queue.device, np.int32(3)), client.timeline()
    untouched = client.buffer(queue.device, 1)
    queue.call(flow.using(entry="repeat"), [x, passes], [y], signal=[(done, 1)])
    with fails("ABORTED", "cap of 2 passes"):
        client.queue(queue.device).fill(untouched, 1, wait=[(done, 1)]).wait(PATIENCE)
    assert untouched.read() == 0


def start_endless(client, device, model):
    """Returns once the loop is under way."""
    x, y = client.upload(device, X), client.zeros(device, X.shape, X.dtype)
    started = client.queue(device).call(model, [x, client.upload(device, np.int32(-1))], [y])
    eventually(lambda: y.numpy().any(), PATIENCE)
    return started


def test_long_loops_leave_room_for_others_and_can_be_cancelled(client, device, flow, increment):
    loops = [start_endless(client, device, flow.using(entry="endless")) for _ in range(5)]
    np.testing.assert_array_equal(increment(X), X + 1)
    for loop in loops:
        loop.cancel()
        with fails("CANCELLED", "cancelled"):
            loop.wait(PATIENCE)


def test_a_loop_ends_with_its_client(own_daemon, module_files):
    with shunter.connect(own_daemon.address) as client:
        model = client.load(module_files["flow"]).using(entry="endless")
        start_endless(client, "cpu:0", model)
        mappings = Path(f"/proc/{client.devices()[0].worker_pid}/maps")
        assert "shunter-buffer" in mappings.read_text()
    eventually(lambda: "shunter-buffer" not in mappings.read_text())
