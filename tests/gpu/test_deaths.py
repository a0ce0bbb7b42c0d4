"""A GPU's worker faults or is killed, and the daemon carries on."""

import os
import signal

import numpy as np
import pytest
import shunter

from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails
from tests.support.gpu import needs_gpu
from tests.support.modules import pack

pytestmark = needs_gpu

KERNEL = """
extern "C" __global__ void obey(const int* order, int* y) {
  if (*order == -1) __trap();
  while (*static_cast<const volatile int*>(order) == -2) {}
  *y = *order + 1;
}"""
FAULT, HANG = np.int32(-1), np.int32(-2)

MANIFEST = """
name: "obey"
kernels { name: "obey" code { data { file: "obey.cu" } } }
entry_points {
  name: "forward"
  inputs { name: "order" type: I32 }
  outputs { name: "y" type: I32 }
  programs { targets: "cuda" commands { dispatch { kernel: "obey" grid: "1"
    arguments { read { buffer: "order" } } arguments { write { buffer: "y" } } } } }
}"""


@pytest.mark.parametrize("cause", ["fault", "kill"])
def test_work_fails_and_the_module_runs_again(cause, tmp_path):
    with (
        Daemon(tmp_path / "daemon", ["--devices", "cuda"]) as daemon,
        shunter.connect(daemon.address) as client,
    ):
        model = client.load(pack(tmp_path, MANIFEST, {"obey.cu": KERNEL}), device="cuda:0")
        assert model(np.int32(4)) == 5
        queue, timeline = client.queue("cuda:0"), client.timeline()
        order = client.upload("cuda:0", FAULT if cause == "fault" else HANG)
        y = client.zeros("cuda:0", [], np.int32)
        submission = queue.call(model, [order], [y], signal=[(timeline, 1)])
        if cause == "kill":
            eventually(lambda: daemon.metrics()['shunter_pending_requests{device="cuda:0"}'])
            os.kill(client.devices()[0].worker_pid, signal.SIGKILL)

        expected = (
            ("INTERNAL", "kernel failed") if cause == "fault" else ("UNAVAILABLE", "signal 9")
        )
        with fails(*expected):
            submission.wait(120)
        with fails(*expected):
            timeline.wait(1, 120)
        eventually(lambda: daemon.metrics()['shunter_worker_restarts_total{device="cuda:0"}'], 120)
        eventually(lambda: daemon.get("/readyz")[0] == 200, 120)
        assert model(np.int32(6)) == 7
        with fails("UNAVAILABLE"):
            y.numpy()
