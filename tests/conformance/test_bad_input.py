"""Bad input gets a status that names its cause, and the daemon carries on."""

import numpy as np
import pytest
import shunter

from tests.conformance.calls import PATIENCE, ramp
from tests.conformance.manifests import MAX_N
from tests.support.errors import fails

F32 = np.float32
LAST = 2**64 - 1


@pytest.fixture(autouse=True)
def still_serving(client, queue, increment):
    """Afterwards the same workers serve the same connection and queue."""
    workers = [device.worker_pid for device in client.devices()]
    yield
    x, y = client.upload(queue.device, ramp(4)), client.zeros(queue.device, [4], F32)
    queue.call(increment, [x], [y]).wait(PATIENCE)
    assert list(y.numpy()) == list(increment(ramp(4))) == [1, 2, 3, 4]
    assert [device.worker_pid for device in client.devices()] == workers


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "empty": (lambda data: b"", "empty"),
    "another_format": (lambda data: b"\x89PNG" + data[4:], "not a module"),
    "cut_in_header": (lambda data: data[:20], "truncated"),
    "cut_at_end": (lambda data: data[:-1], "truncated"),
    "extended": (lambda data: data + b"\0", "corrupt"),
    "later_version": (lambda data: flipped(data, 9), "version"),
    "bit_in_manifest": (lambda data: flipped(data, 300), "checksum"),
    "bit_in_data": (lambda data: flipped(data, len(data) - 1), "checksum"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_module(client, device, module_files, tmp_path, damage):
    spoil, cause = DAMAGE[damage]
    file = tmp_path / "module.shunt"
    file.write_bytes(spoil(module_files["general"].read_bytes()))
    with pytest.raises(shunter.Error) as raised:
        client.load(file, name="damaged", device=device)
    assert raised.value.code == shunter.StatusCode.INVALID_ARGUMENT
    assert cause in raised.value.message.removeprefix(f'"{file}"')
    with fails("NOT_FOUND", "damaged"):
        client.model("damaged")


WRONG_INPUTS = {
    "type": ({"x": np.zeros(4, np.int32)}, ['"x"', "i32[4]", "f32[n]"]),
    "rank": ({"x": np.zeros((2, 2), F32)}, ['"x"', "f32[2,2]", "f32[n]"]),
    "range": ({"x": np.zeros(MAX_N + 1, F32)}, [str(MAX_N + 1), str(MAX_N)]),
    "missing": ({}, ['"x"', "missing"]),
    "unknown": ({"x": ramp(4), "z\n": ramp(4)}, ['"z\\n"']),
}


@pytest.mark.parametrize("case", WRONG_INPUTS)
def test_a_wrong_input(call, increment, case):
    inputs, mentions = WRONG_INPUTS[case]
    with fails("INVALID_ARGUMENT", "general/increment", *mentions):
        call(increment, inputs, {"y": ramp(4)})


def test_inputs_that_disagree_on_a_dimension(call, general):
    model = general.using(entry="sum_and_difference")
    with fails("INVALID_ARGUMENT", '"b"', "f32[5]", "4"):
        call(model, {"a": ramp(4), "b": ramp(5)}, {"s": ramp(4), "d": ramp(4)})


def test_a_shape_at_which_a_command_leaves_its_buffer(call, general):
    model, like = general.using(entry="overreach"), {"y": np.array([9], np.uint8)}
    with fails("INVALID_ARGUMENT", "peek", "n=5", "out of range"):
        call(model, {"x": np.full(5, 9, np.uint8)}, like)
    assert call(model, {"x": np.full(4, 9, np.uint8)}, like)["y"] == 9


def test_an_unknown_entry_point(call, general):
    with fails("NOT_FOUND", "backward", "general"):
        call(general.using(entry="backward"), {}, {})


def test_an_unknown_device(client, increment):
    for attempt in (
        lambda: client.buffer("tpu:7", 1),
        lambda: client.queue("tpu:7"),
        lambda: increment.using(device="tpu:7")(ramp(1)),
    ):
        with fails("NOT_FOUND", "tpu:7"):
            attempt()


# The shape and offset of the input and then of the output, in one buffer of 256 bytes.
WRONG_BINDINGS = {
    "input_too_long": ([65], 0, [65], 0, "OUT_OF_RANGE", ['"x"', "260", "256"]),
    "output_past_the_end": ([8], 0, [8], 240, "OUT_OF_RANGE", ['"y"', "240", "256"]),
    "offset_that_wraps": ([8], LAST - 15, [8], 64, "OUT_OF_RANGE", ['"x"', str(LAST - 15)]),
    "empty_past_the_end": ([0], 272, [0], 0, "OUT_OF_RANGE", ['"x"', "272"]),
    "misaligned": ([8], 4, [8], 64, "INVALID_ARGUMENT", ['"x"', "alignment"]),
    "overlapping": ([8], 0, [8], 16, "INVALID_ARGUMENT", ['"y"', "overlaps", '"x"']),
    "output_shape": ([8], 0, [7], 64, "INVALID_ARGUMENT", ['"y"', "f32[7]", "f32[8]"]),
    "negative": ([-1], 0, [8], 64, "INVALID_ARGUMENT", ['"x"', "negative"]),
}


@pytest.mark.parametrize("case", WRONG_BINDINGS)
def test_a_wrong_binding(client, queue, increment, case):
    x_shape, x_offset, y_shape, y_offset, code, mentions = WRONG_BINDINGS[case]
    buffer = client.buffer(queue.device, 256)
    x, y = buffer.view(F32, x_shape, x_offset), buffer.view(F32, y_shape, y_offset)
    with fails(code, *mentions):
        queue.call(increment, [x], [y]).wait(PATIENCE)
    assert not buffer.read().any()


def test_a_missing_output(client, queue, increment):
    with fails("INVALID_ARGUMENT", '"y"', "missing"):
        queue.call(increment, [client.upload(queue.device, ramp(4))], []).wait(PATIENCE)


def test_a_size_that_overflows(client, queue, general):
    # The product is 2^64, which wraps to an empty tensor.
    x, y = (client.buffer(queue.device, 16).view(F32, [2**32, 2**30, 1]) for _ in range(2))
    with fails("INVALID_ARGUMENT", '"x"', "overflows"):
        queue.call(general.using(entry="reverse_volume"), [x], [y]).wait(PATIENCE)


@pytest.mark.parametrize(("offset", "size"), [(0, 17), (17, 0), (LAST, 2), (8, LAST)])
def test_a_copy_or_fill_outside_its_buffer(client, queue, offset, size):
    small, large = client.buffer(queue.device, 16), client.buffer(queue.device, 64)
    for submission in (
        queue.fill(small, 1, offset=offset, size=size),
        queue.copy(small, large, source_offset=offset, size=size),
        queue.copy(large, small, destination_offset=offset, size=size),
    ):
        with fails("OUT_OF_RANGE", str(size)):
            submission.wait(PATIENCE)
    assert not small.read().any()


def test_a_copy_onto_itself(client, queue):
    buffer = client.buffer(queue.device, 16)
    with fails("INVALID_ARGUMENT", "overlaps"):
        queue.copy(buffer, buffer, destination_offset=4, size=8).wait(PATIENCE)


@pytest.mark.parametrize("offset", [9, LAST])
def test_a_transfer_outside_its_buffer(client, device, offset):
    buffer = client.buffer(device, 16)
    with fails("OUT_OF_RANGE", str(offset), "16"):
        buffer.write(b"\1" * 8, offset)
    with fails("OUT_OF_RANGE", str(offset), "16"):
        buffer.read(offset, 8)
    assert not buffer.read().any()


@pytest.mark.parametrize("size", [2**46, 2**63, LAST])
def test_a_buffer_larger_than_the_device(client, device, size):
    with fails("RESOURCE_EXHAUSTED", device):
        client.buffer(device, size)


def test_a_priority_out_of_range(client, device):
    with fails("INVALID_ARGUMENT", "101", "100"):
        client.queue(device, priority=101)


def test_a_signal_that_does_not_rise(client, queue):
    timeline = client.timeline()
    timeline.signal(7)
    with fails("INVALID_ARGUMENT", "to 7", "not above"):
        queue.barrier(signal=[(timeline, 7)]).wait(PATIENCE)


def test_stale_handles(client, queue):
    device = queue.device
    buffer, timeline, old_queue = client.buffer(device, 4), client.timeline(), client.queue(device)
    for handle in (buffer, timeline, old_queue):
        handle.release()
    # These would answer to the old handles if values were used again.
    successors = client.buffer(device, 4), client.timeline(), client.queue(device)
    for attempt in (
        buffer.read,
        lambda: buffer.write(b"1234"),
        lambda: queue.fill(buffer, 1).wait(PATIENCE),
        lambda: timeline.signal(1),
        lambda: timeline.wait(1, PATIENCE),
        lambda: queue.barrier(wait=[(timeline, 1)]).wait(PATIENCE),
        lambda: queue.barrier(signal=[(timeline, 1)]).wait(PATIENCE),
        lambda: old_queue.barrier().wait(PATIENCE),
        buffer.release,
    ):
        with fails("NOT_FOUND", "was released"):
            attempt()
    assert not successors[0].read().any() and successors[1].value == 0


def test_another_clients_handles(queue, address):
    with shunter.connect(address) as owner:
        buffer, timeline = owner.buffer(queue.device, 4), owner.timeline()
        for submission in (
            queue.fill(buffer, 1),
            queue.barrier(wait=[(timeline, 1)]),
            queue.barrier(signal=[(timeline, 1)]),
        ):
            with fails("PERMISSION_DENIED", "another"):
                submission.wait(PATIENCE)
        assert not buffer.read().any()
        timeline.signal(1)
        assert timeline.wait(1) == 1
