"""Queues that run one command at a time, and look for NaNs."""

import numpy as np
import pytest
import shunter

from tests.conformance import flow_manifests, program_manifests
from tests.conformance import manifests as m
from tests.conformance.calls import PATIENCE, ramp
from tests.support.daemon import Daemon
from tests.support.errors import fails
from tests.support.modules import pack

X = ramp(300)
SQUARE = 'type: F32 shape: ["2", "2"]'
NANS = "\n".join(
    [
        'name: "nans"',
        m.kernel("axpy", 256),
        # Infinity times 0 is a NaN, which the last command overwrites.
        m.entry(
            "hidden",
            m.dimensions("n"),
            m.takes("x"),
            m.gives("y"),
            m.program(
                'scratch { name: "p" size: "4 * n" type: F32 }',
                m.axpy(1, "x", None, "y"),
                m.axpy(0, "y", None, "p"),
                m.axpy(1, "x", None, "p"),
                m.axpy(1, "p", None, "y"),
            ),
        ),
        m.entry(
            "product",
            m.takes("x", shape=[2, 2]),
            m.gives("y", shape=[2, 2]),
            m.program(
                'scratch { name: "p" size: "16" }',
                f'commands {{ label: "square" gemm {{ a {{ buffer: "x" {SQUARE} }}',
                f'b {{ buffer: "x" {SQUARE} }} out {{ buffer: "p" {SQUARE} }} }} }}',
                'commands { copy { from { buffer: "p" } to { buffer: "y" } } }',
            ),
        ),
    ]
)


@pytest.fixture(scope="module")
def nans_file(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("nans"), NANS, m.FILES)


def run(client, queue, model, *inputs):
    y = client.upload(queue.device, np.full_like(inputs[0], np.nan))
    queue.call(model, [client.upload(queue.device, each) for each in inputs], [y]).wait(PATIENCE)
    return y.numpy()


@pytest.mark.parametrize("debug", ["synchronous", "nans"])
def test_answers_are_the_same(client, device, debug, general, flow, programs):
    queue, x = client.queue(device, debug=debug), ramp(program_manifests.ELEMENTS)
    counts = np.int32([3, 1, 2, 0, 2, 1])
    for model, *inputs in [
        (general.using(entry="diamond"), X),
        (programs.using(entry="random_0"), x),
        (flow.using(entry="random_1"), ramp(flow_manifests.ELEMENTS), counts),
    ]:
        expected = run(client, client.queue(device), model, *inputs)
        np.testing.assert_array_equal(run(client, queue, model, *inputs), expected)


def test_the_first_command_to_write_a_nan_is_named(client, device, nans_file):
    queue, model = client.queue(device, debug="nans"), client.load(nans_file)
    x = np.where(np.arange(300) == 299, np.inf, X).astype(np.float32)
    for _ in range(2):
        with fails("ABORTED", "nans/hidden: command 1 (axpy)", "NaN at [299] of f32[300]"):
            run(client, queue, model.using(entry="hidden"), x)
        np.testing.assert_array_equal(run(client, queue, model.using(entry="hidden"), X), X + 2)
    np.testing.assert_array_equal(
        run(client, client.queue(device), model.using(entry="hidden"), x), x + 2
    )
    with fails("ABORTED", "nans/product: square", "NaN at [0,0,1]"):
        run(client, queue, model.using(entry="product"), np.float32([[1, 0], [1, np.inf]]))


def test_a_daemon_in_debug_mode_names_the_command_that_crashes_its_worker(tmp_path):
    source = """#include <shunter/abi.h>
        SHUNTER_KERNEL(fine) { return 0; }
        SHUNTER_KERNEL(crash) { __builtin_trap(); }"""
    names = "fine", "crash"
    text = 'name: "bad"' + "".join(
        f'kernels {{ name: "{name}" code {{ data {{ file: "k.c" }} }} }}' for name in names
    )
    commands = [m.dispatch(name, [1], m.write("y")) for name in (*names, "fine")]
    text += m.entry("forward", m.gives("y", shape=[1]), m.program(*commands, targets=["cpu"]))
    with (
        Daemon(tmp_path / "daemon", ["--devices", "cpu", "--debug", "synchronous"]) as daemon,
        shunter.connect(daemon.address) as client,
        fails("UNAVAILABLE", "bad/forward: command 1 (crash)"),
    ):
        client.load(pack(tmp_path, text, {"k.c": source}))()
