"""Programs that read values, branch and loop."""

from pathlib import Path

import numpy as np
import shunter

from tests.conformance import flow_manifests
from tests.conformance.calls import PATIENCE, expect, ramp
from tests.support.daemon import eventually
from tests.support.errors import fails
from tests.support.modules import DTYPES
from tests.support.tracing import tracing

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


def test_an_indirect_dispatch_clamps_its_counts(call, flow):
    for counts in [
        (5, 3, 2),
        (2, 1, 2),
        (0, 3, 2),
        (-9, 1, 1),
        (2**31 - 2, 7, 1),
        (1, 2, -(2**31)),
    ]:
        grid = np.clip(counts, 0, [5, 3, 2])
        expected = np.full((30, 3), 2**32 - 1, np.uint32)
        expected[: grid.prod()] = np.indices(grid[::-1]).reshape(3, -1)[::-1].T
        value = np.int32(counts) + np.int32([1, 0, 0])
        expect(call, flow.using(entry="counted"), {"value": value}, {"y": expected})


def test_programs_that_recur_stay_right_once_the_device_makes_their_tests(
    shared_daemon, module_files, device
):
    random, x = np.random.default_rng(1), ramp(flow_manifests.ELEMENTS)
    with shunter.connect(shared_daemon.address) as client:
        flow, queue = client.load(module_files["flow"]), client.queue(device)
        given, y = client.upload(device, x), client.upload(device, x)
        counts, passes = client.zeros(device, [6], np.int32), client.zeros(device, [], np.int32)
        for seed in flow_manifests.SEEDS:
            program, model = flow_manifests.RandomProgram(seed), flow.using(entry=f"random_{seed}")
            for chosen in random.integers(4, size=(rounds_for(device), 6), dtype=np.int32):
                counts.write(chosen)
                queue.call(model, [given, counts], [y]).wait(PATIENCE)
                np.testing.assert_array_equal(y.numpy(), program(x, chosen))
        for _ in range(rounds_for(device)):
            passes.write(np.int32(16))
            queue.call(flow.using(entry="repeat"), [given, passes], [y]).wait(PATIENCE)
            np.testing.assert_array_equal(y.numpy(), x + 16)
            passes.write(np.int32(17))
            with fails("ABORTED", "countdown", "cap of 16 passes"):
                queue.call(flow.using(entry="repeat"), [given, passes], [y]).wait(PATIENCE)


def rounds_for(device):
    """Only CUDA changes its ways."""
    return 60 if device.startswith("cuda") else 2


def test_cuda_comes_to_keep_a_loop_on_the_device(shared_daemon, module_files, device, tmp_path):
    with shunter.connect(shared_daemon.address) as client:
        model = client.load(module_files["flow"]).using(entry="endless")
        loop = start_endless(client, device, model)

        def on_device():
            with tracing(shared_daemon, tmp_path, 0.1) as names:
                pass
            assert "flow/endless" in names
            return "flow/endless: tests on the device" in names

        eventually(lambda: on_device() == device.startswith("cuda"))
        loop.cancel()
        with fails("CANCELLED"):
            loop.wait(PATIENCE)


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
