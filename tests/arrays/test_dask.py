"""A cluster of two Dask workers on loopback, each with a daemon and a token of its own."""

import contextlib
import os
import subprocess
import sys

import cubed
import distributed
import numpy as np
import pytest
import shunter
import zarr
from shunter.cubed import ComputeError, ShunterExecutor

from tests.arrays.conftest import Arrays
from tests.support.daemon import Daemon

DATA = np.random.default_rng(0).normal(size=(160, 50))
TENANTS = "first", "second"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The scheduler's address, and each node's worker and daemon."""
    with contextlib.ExitStack() as stack:
        options = {"host": "127.0.0.1", "n_workers": 0, "dashboard_address": None}
        options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        address = stack.enter_context(distributed.LocalCluster(**options)).scheduler_address
        nodes = []
        for tenant in TENANTS:
            folder = tmp_path_factory.mktemp("node")
            daemon = stack.enter_context(Daemon(folder, ["--devices", "cpu"], tenants={tenant: {}}))
            command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--no-nanny"]
            command += ["--nthreads=1", "--memory-limit=2GB", "--host=127.0.0.1", "--no-dashboard"]
            command += ["--dashboard-address=127.0.0.1:0", f"--local-directory={folder}"]
            environment = os.environ | {"SHUNTER_ADDRESS": daemon.unix_address}
            environment["SHUNTER_TOKEN"] = Daemon.token(tenant)
            worker = stack.enter_context(subprocess.Popen(command, env=environment))
            stack.callback(worker.kill)
            nodes.append((worker, daemon))
        with distributed.Client(address) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, nodes


def test_what_workers_could_not_do_is_refused(tmp_path, cluster):
    x, dask = Arrays(tmp_path, None, None).store(DATA, (80, 50)), {"address": cluster[0]}
    with pytest.raises(ComputeError, match=r"needs 64,000 bytes on a device .* limit is 1,000"):
        (-x).compute(executor=ShunterExecutor(dask=dask, device_mem=1000))
    target = zarr.create_array(
        tmp_path / "out", shape=DATA.shape, dtype=float, chunks=(10, 50), shards=(100, 50)
    )
    with pytest.raises(ComputeError, match="workers would overwrite each other"):
        cubed.to_zarr(-x, tmp_path / "out", executor=ShunterExecutor(dask=dask))
    assert not target[:].any()


def test_the_answer_is_right_though_a_worker_is_lost_midway(tmp_path, cluster):
    address, nodes = cluster

    def has_kernels(node):
        with shunter.connect(nodes[node][1].address, token=Daemon.token(TENANTS[node])) as client:
            return bool(client.modules())

    class Killer(cubed.Callback):
        tasks, killed_at = 0, None

        def on_task_end(self, event):
            self.tasks += event.name != "create-arrays"
            if self.killed_at is None and self.tasks > 3 and has_kernels(0) and has_kernels(1):
                self.killed_at = self.tasks
                nodes[0][0].kill()

    x, killer = Arrays(tmp_path, None, None).store(DATA, (1, 50)), Killer()
    executor = ShunterExecutor(dask={"address": address})
    result = cubed.mean(x * x, axis=0).compute(executor=executor, callbacks=[killer])
    np.testing.assert_allclose(result, (DATA * DATA).mean(0), 1e-14)
    assert 0 < killer.killed_at < 40 < killer.tasks == executor.summary.tasks.total()
    assert {route.where for route in executor.summary.tasks} == {"cpu:0"}
