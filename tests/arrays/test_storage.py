"""Zarr's layouts, damaged stores, and what a dying daemon leaves."""

import os
import signal

import cubed
import numpy as np
import pytest
import shunter
import zarr
from shunter.cubed import ComputeError
from shunter.cubed.storage import Stored
from zarr.codecs import BloscCodec, BytesCodec, ZstdCodec

from tests.arrays.conftest import Arrays

DATA = np.arange(40.0 * 30).reshape(40, 30)

LAYOUTS = {
    "raw": {"compressors": None},
    "zstd with checksums": {"compressors": ZstdCodec(level=1, checksum=True)},
    "blosc": {"compressors": BloscCodec()},
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "sharded": {"shards": (32, 20)},
    "dotted keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "version 2 by columns": {"zarr_format": 2, "order": "F"},
}


@pytest.mark.filterwarnings("ignore:There is a mismatch between the shard")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_read_and_written(arrays, layout):
    options = {"shape": DATA.shape, "dtype": float, "chunks": (16, 10), **LAYOUTS[layout]}
    target = zarr.create_array(arrays.folder / "out", **options)
    executor = arrays.executor()
    cubed.store(-arrays.store(DATA, (16, 10), **LAYOUTS[layout]), target, executor=executor)
    np.testing.assert_array_equal(target[:], -DATA)
    assert arrays.device in {route.where for route in executor.summary.tasks}


def test_a_store_in_memory_keeps_its_own_bytes(on_cpu):
    target = zarr.create_array({}, shape=DATA.shape, dtype=float, chunks=(8, 10), compressors=None)
    cubed.store(-on_cpu.store(DATA, (8, 10)), target, executor=on_cpu.executor())
    np.testing.assert_array_equal(target[:], -DATA)


def test_an_absent_chunk_is_the_fill_value(on_cpu):
    stored, expected = on_cpu.store(DATA, (8, 10), fill_value=7), DATA.copy()
    (on_cpu.folder / "input-1/c/1/2").unlink()
    expected[8:16, 20:] = 7
    on_cpu.check(-stored, -expected)


@pytest.mark.parametrize("compressors", [None, "auto"])
@pytest.mark.parametrize("damage", ["cut", "empty", "noise", "smaller"])
def test_a_corrupt_chunk_is_named(on_cpu, compressors, damage):
    stored = on_cpu.store(DATA, (8, 10), compressors=compressors)
    on_cpu.store(DATA, (8, 5), compressors=compressors)
    chunk, smaller = (on_cpu.folder / f"input-{n}/c/1/2" for n in (1, 2))
    content = chunk.read_bytes()
    spoilt = {
        "cut": content[:-9],
        "empty": b"",
        "noise": b"x" * 99,
        "smaller": smaller.read_bytes(),
    }
    chunk.write_bytes(spoilt[damage])
    with pytest.raises(ComputeError, match=r"cannot read chunk \(1, 2\) of array-\d+ at .*input-1"):
        on_cpu.compute(cubed.sum(stored * stored, axis=0), cubed.max(stored))


@pytest.mark.filterwarnings("ignore:There is a mismatch between the shard")
@pytest.mark.parametrize("existing", ["array", "path", "unsharded"])
def test_writes_that_do_not_match_the_shards_are_exact(on_cpu, existing):
    path, pieces = on_cpu.folder / "out", {"chunks": (5, 5), "shards": (20, 15)}
    pieces = {"chunks": (20, 15)} if existing == "unsharded" else pieces
    target = zarr.create_array(path, shape=DATA.shape, dtype=float, **pieces)
    result = -on_cpu.store(DATA, (8, 10))
    executor = on_cpu.executor(max_workers=8)
    cubed.to_zarr(result, path if existing == "path" else target, executor=executor)
    np.testing.assert_array_equal(target[:], -DATA)


@pytest.mark.filterwarnings("ignore:There is a mismatch between the shard")
def test_a_region_that_does_not_match_the_shards_is_refused(on_cpu):
    target = zarr.create_array({}, shape=(80, 30), dtype=float, chunks=(5, 5), shards=(20, 15))
    region = slice(40, 80), slice(0, 30)
    with pytest.raises(ComputeError, match="has no chunk"):
        cubed.to_zarr(
            -on_cpu.store(DATA, (8, 10)), target, region=region, executor=on_cpu.executor()
        )
    assert not target[:].any()


@pytest.mark.parametrize("victim", ["worker", "daemon"])
def test_a_death_leaves_whole_chunks_and_the_plan_can_resume(tmp_path, own_daemon, victim):
    arrays = Arrays(tmp_path, own_daemon.address, "cpu:0")
    with shunter.connect(own_daemon.address) as client:
        worker = client.devices()[0].worker_pid

    class Killer(cubed.Callback):
        tasks = 0

        def on_task_end(self, event):
            self.tasks += 1
            if self.tasks == 6:
                own_daemon.kill() if victim == "daemon" else os.kill(worker, signal.SIGKILL)

    result = cubed.to_zarr(arrays.store(DATA, (2, 10)) + 1, tmp_path / "out", compute=False)
    with pytest.raises(ComputeError, match=r"chunk \(\d+, \d+\)"):
        result.compute(executor=arrays.executor(), callbacks=[Killer()])
    written = zarr.open_array(tmp_path / "out")[:]
    right, absent = (
        each.reshape(20, 2, 3, 10).all((1, 3)) for each in (written == DATA + 1, written == 0)
    )
    assert (right | absent).all() and right.any() and absent.any()
    own_daemon.restart()
    np.testing.assert_array_equal(result.compute(executor=arrays.executor(), resume=True), DATA + 1)


def test_a_chunk_that_several_operations_need_is_read_once(arrays, monkeypatch):
    reads, read = [], Stored._read
    monkeypatch.setattr(Stored, "_read", lambda *given: reads.append(read(*given)))
    u, v = arrays.store(DATA, (10, 30)), arrays.store(-DATA, (10, 30))
    results = arrays.compute(*(cubed.sum(each, axis=0) for each in (u * u, v * v, u * v)))
    np.testing.assert_array_equal(results, np.outer([1, 1, -1], (DATA * DATA).sum(0)))
    assert len(reads) == 8


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("dtype", ["M8[s]", "c16", "f2", "U3", "?"])
def test_types_that_kernels_lack_are_still_copied(on_cpu, dtype):
    data = np.arange(10).astype(dtype)
    stored = on_cpu.store(data, (4,))
    np.testing.assert_array_equal(on_cpu.compute(stored[1:].rechunk((3,))), data[1:], strict=True)
    np.testing.assert_array_equal(on_cpu.compute(cubed.flip(stored)), data[::-1], strict=True)


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
def test_a_function_gets_a_store_of_records_as_they_are(on_cpu):
    data = np.array([(1, 2.5), (3, 4.5), (5, 6.5)], [("a", "i4"), ("b", "f8")])
    sums = cubed.map_blocks(
        lambda x: x["a"] + x["b"] + len(x), on_cpu.store(data, (3,)), dtype=float
    )
    np.testing.assert_array_equal(on_cpu.compute(sums), data["a"] + data["b"] + 3)
