"""Loads the first CUDA device, and saves a scrape for the tests of the dashboard's GPU panels.

./dev exec python tests/monitoring/record_gpu.py tests/monitoring/h200.prom

Replace the card's UUID by a made-up one before committing the file.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import shunter

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.monitoring.scrapes import Scrape
from tests.support.daemon import Daemon
from tests.support.modules import pack

SECONDS = 3
STEPS = 20
_STEP = """commands { dispatch { kernel: "step" grid: "1000"
  arguments { write { buffer: "count" } } } }"""
_MANIFEST = f"""
name: "steps"
kernels {{ name: "step" code {{ architecture: "sm_75" data {{ file: "step.ptx" }} block: 256 }} }}
entry_points {{
  name: "forward"
  outputs {{ name: "count" type: U32 shape: "1" }}
  programs {{ targets: "cuda" {_STEP * STEPS} }}
}}"""
_KERNEL = """
.version 7.0
.target sm_75
.address_size 64
.visible .entry step(.param .u64 count) {
  .reg .b64 %address;
  ld.param.u64 %address, [count];
  cvta.to.global.u64 %address, %address;
  red.global.add.u32 [%address], 1;
  ret;
}
"""


def record(directory, output):
    module = pack(directory, _MANIFEST, {"step.ptx": _KERNEL})
    with Daemon(directory, ["--devices", "cuda"]) as daemon:
        with shunter.connect(daemon.address) as client:
            model, queue = client.load(module, name="steps"), client.queue("cuda:0")
            count = client.zeros("cuda:0", [1], np.uint32)
            # The first scrape starts NVML, and a scrape's figures are kept for a moment.
            for _ in range(SECONDS):
                end = time.monotonic() + 1
                while time.monotonic() < end:
                    [queue.call(model, [], [count]) for _ in range(8)][-1].wait()
                scrape = Scrape(daemon)
                output.write_text(scrape.text)
            subprocess.run(["shunter", "--address", daemon.address, "top"], check=True)
        print(daemon.log)
    for name, labels, value in scrape.samples:
        if name.startswith(("shunter_gpu_", "shunter_graph_", "shunter_work_total")):
            print(name, labels, value)
    if not scrape.values("shunter_gpu_utilization_ratio"):
        sys.exit("NVML gave nothing")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch), Path(sys.argv[1]))
