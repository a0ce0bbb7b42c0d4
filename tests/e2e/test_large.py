"""Sizes that do not fit in 32 bits."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import shunter

from tests.support.daemon import Daemon
from tests.support.modules import pack

GIB = 1 << 30


def require_memory(gibibytes):
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    available = int(fields["MemAvailable"].split()[0]) << 10
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and limit.read_text().strip().isdigit():
        available = min(available, int(limit.read_text()))
    if available < gibibytes * GIB:
        pytest.skip(f"it needs {gibibytes} GiB of free memory")


def test_a_buffer_past_4_gib_goes_up_and_down_in_one_call_each(shared_daemon):
    require_memory(10)
    size = 4 * GIB + (3 << 20) + 5
    # A mark in each MiB, at a different place in each. Untouched pages cost nothing to send.
    places = np.append(np.arange(0, size, (1 << 20) + 1), size - 1)
    marks = (np.arange(len(places)) % 251 + 1).astype(np.uint8)
    with shunter.connect(shared_daemon.unix_address) as client:
        for device in {each.target: each.name for each in client.devices()}.values():
            data = np.zeros(size, np.uint8)
            data[places] = marks
            buffer = client.buffer(device, size)
            buffer.write(data)
            del data
            data = buffer.read()
            np.testing.assert_array_equal(data[places], marks)
            assert np.count_nonzero(data) == len(marks)
            del data

            queue = client.queue(device)
            queue.fill(buffer, 7, offset=size - 3, size=2)
            queue.copy(buffer, buffer, source_offset=size - 4, destination_offset=4 * GIB).wait()
            assert list(buffer.read(4 * GIB, 4)) == [0, 7, 7, marks[-1]]
            buffer.release()


def test_a_module_with_weights_past_2_gib(tmp_path, request):
    require_memory(3)
    if shutil.disk_usage(tmp_path).free < 6 * GIB:
        pytest.skip("it needs 6 GiB of free disk")
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    tail = 2 * GIB + 4096
    with (tmp_path / "large.bin").open("wb") as weights:
        weights.write(b"head")
        weights.seek(tail)
        weights.write(b"tail")

    def copy(weight, offset, to):
        return f"""commands {{ copy {{
          from {{ buffer: "{weight}" offset: "{offset}" size: "4" }}
          to {{ buffer: "y" offset: "{to}" size: "4" }} }} }}"""

    manifest = f"""
      name: "large"
      weights {{ name: "large" data {{ file: "large.bin" }} }}
      weights {{ name: "small" data {{ file: "small.bin" }} }}
      entry_points {{
        name: "forward"
        outputs {{ name: "y" type: U8 shape: "12" }}
        programs {{
          targets: ["cpu", "cuda"]
          {copy("large", 0, 0)} {copy("large", tail, 4)} {copy("small", 0, 8)}
        }}
      }}"""
    module = pack(tmp_path, manifest, {"small.bin": b"next"})
    with Daemon(tmp_path / "daemon") as daemon, shunter.connect(daemon.address) as client:
        model = client.load(module)
        assert model.info.size_bytes > tail
        for device in client.devices():
            assert model.using(device=device.name)().tobytes() == b"headtailnext"
