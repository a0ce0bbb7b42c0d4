"""Stages overlap: each test holds one back until another has run, so it would stall otherwise."""

import itertools
import threading

import cubed
import numpy as np
import pytest
import shunter
from shunter.cubed.storage import Stored

DATA = np.random.default_rng(0).normal(size=(12, 8))
# Only a test that is failing waits this long.
PATIENCE = 60


@pytest.fixture
def before_read(monkeypatch):
    """Takes a function to call before each read of a chunk, with the number of earlier reads."""

    def install(hook):
        count, read = itertools.count(), Stored._read

        def hooked(*args):
            hook(next(count))
            read(*args)

        monkeypatch.setattr(Stored, "_read", hooked)

    return install


def test_a_chunk_is_read_computed_and_downloaded_while_another_is_written(
    arrays, before_read, monkeypatch
):
    writing, write, first = threading.Barrier(2), Stored.write, threading.Event()

    def meet(*args):
        first.set()
        writing.wait(PATIENCE)
        write(*args)

    def after_the_first_write_starts(number):
        assert number == 0 or first.wait(PATIENCE)

    monkeypatch.setattr(Stored, "write", meet)
    before_read(after_the_first_write_starts)
    arrays.check(-arrays.store(DATA, (6, 8)), -DATA)


def test_one_worker_reads_a_chunk_while_its_last_kernel_is_pending(
    arrays, before_read, monkeypatch
):
    if arrays.device == "cpu:0":
        pytest.skip("a CPU's chunks are decoded into the memory that its kernels read")
    held, pending, call = [], [], shunter.Queue.call

    def hold_the_first(queue, *args, wait, **options):
        if held:
            return call(queue, *args, wait=wait, **options)
        gate = shunter.Daemon(queue._client).timeline()
        submission = call(queue, *args, wait=[*wait, (gate, 1)], timeout=PATIENCE, **options)
        held.append((gate, submission))
        return submission

    def let_it_go(number):
        if number == 1:
            ((gate, submission),) = held
            pending.append(not submission.done)
            gate.signal(1)

    monkeypatch.setattr(shunter.Queue, "call", hold_the_first)
    before_read(let_it_go)
    result = arrays.compute(cubed.max(arrays.store(DATA, (4, 8)), axis=0), max_workers=1)
    np.testing.assert_array_equal(result, DATA.max(0))
    assert pending == [True] and arrays.places() == {arrays.device}
