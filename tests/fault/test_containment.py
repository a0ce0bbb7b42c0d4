"""Each kind of fault, on each kind of device, while other clients keep calling.

The times go into a table at the end of the run. Each starts when the fault is provoked, or for a
hang when the watchdog's limit has passed, so it includes detection.
"""

import contextlib
import functools
import itertools
import os
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shunter

from tests.fault.faults import (
    PATIENCE,
    WEIGHT,
    Victim,
    X,
    check_innocent,
    milliseconds,
    pack_guilty,
)
from tests.support import vulkan
from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails

WATCHDOG_SECONDS = 2
HANG_SECONDS = 5

FAULTS = {
    "cpu": ["kill", "segfault", "hang"],
    "lavapipe": ["kill", "segfault", "hang"],
    # No shader can make a sound driver lose its device.
    "vulkan_stand_in": ["kill", "lost_device"],
    "vulkan_gpu": ["kill", "segfault", "hang"],
    "cuda": ["kill", "segfault", "illegal_address", "hang"],
}
FAILURES = {
    "kill": ("UNAVAILABLE", "signal 9"),
    "segfault": ("UNAVAILABLE", "signal 11"),
    "hang": ("UNAVAILABLE", "--watchdog"),
    "lost_device": ("INTERNAL", "VK_ERROR_DEVICE_LOST"),
    "illegal_address": ("INTERNAL", "CUDA_ERROR_ILLEGAL_ADDRESS"),
}


def start(kind, directory):
    flags = ["--watchdog", str(WATCHDOG_SECONDS)]
    if kind in ("cpu", "cuda"):
        return Daemon(
            directory, ["--devices", f"{kind},cpu@{min(os.sched_getaffinity(0))}", *flags]
        )
    if not vulkan.survey().devices:
        pytest.skip(f"no Vulkan: {vulkan.survey().problem}")
    if kind == "vulkan_gpu":
        # Without the validation layer, which would slow a worker's start.
        return Daemon(directory, ["--devices", "cpu,vulkan", *flags])
    return vulkan.start(directory, *flags, stand_in="plain" if kind == "vulkan_stand_in" else None)


def choose(kind, devices):
    for device in devices:
        if device.target == "vulkan":
            fits = kind == "lavapipe" if vulkan.is_software(device) else kind.startswith("vulkan")
        else:
            fits = device.target == kind
        if fits:
            return device
    required = {
        "vulkan_stand_in": True,
        "cuda": os.environ.get("SHUNTER_REQUIRE_GPU"),
        "vulkan_gpu": os.environ.get("SHUNTER_REQUIRE_VULKAN") == "hardware",
    }
    return (pytest.fail if required.get(kind) else pytest.skip)(f"there is no {kind} device")


class Scene:
    """One daemon meets all of a kind of device's faults in turn."""

    def __init__(self, kind, daemon, client, directory, innocent_file):
        devices = client.devices()
        device = choose(kind, devices)
        if device.target == "cuda" and not shutil.which(os.environ.get("NVCC", "nvcc")):
            pytest.skip("nvcc, which compiles the faulty kernel, is not on PATH")
        self.kind, self.target, self.victim = (
            kind,
            device.target,
            Victim(daemon, client, device.name),
        )
        self.other = Victim(daemon, client, [d for d in devices if d.target == "cpu"][-1].name)
        self.has_spare = kind not in ("cpu", "lavapipe")
        self.guilty_file = pack_guilty(directory, device.target)
        self.innocent = client.load(innocent_file, name="innocent", device=device.name)
        # The first worker tunes it, and later ones find that on disk.
        self.multiply()

    def multiply(self):
        product = self.innocent.using(entry="product", timeout=PATIENCE)
        np.testing.assert_array_equal(product(X), X @ WEIGHT)

    def input_to_hang(self, guilty):
        if self.target != "vulkan":
            return milliseconds(1000 * HANG_SECONDS)
        # Lavapipe cuts a long loop short, so it gets more workgroups in place of more passes.
        software = self.kind == "lavapipe"

        def scaled(size):
            if software:
                return np.full(min(int(size), 65535), 60_000, np.uint32)
            return np.array([min(int(size) << 12, 2**32 - 1)], np.uint32)

        def seconds(size):
            started = time.monotonic()
            guilty.using(entry="linger", timeout=PATIENCE)(scaled(size))
            return time.monotonic() - started

        seconds(1)
        size = 1
        while (taken := min(seconds(size), seconds(size))) < 0.05:
            size *= 2
        # The CPU may have been busier during the measurement.
        return scaled(size * HANG_SECONDS * (3 if software else 1) / taken)


@pytest.fixture(scope="module")
def scene_for(tmp_path_factory, innocent_file):
    """Keeps one scene at a time."""
    with contextlib.ExitStack() as stack:

        @functools.lru_cache(maxsize=1)
        def scene_for(kind):
            scene_for.cache_clear()
            stack.close()
            directory = tmp_path_factory.mktemp(kind)
            daemon = stack.enter_context(start(kind, directory))
            client = stack.enter_context(shunter.connect(daemon.address))
            return Scene(kind, daemon, client, directory / "guilty", innocent_file)

        yield scene_for


@contextlib.contextmanager
def bystanders(scene, monkeypatch):
    """Clients of both devices, by both transports. They fail the test if they see any error."""
    stop = threading.Event()

    def keep_calling(model):
        for count in itertools.count():
            check_innocent(model, X + count)
            if stop.wait(0.002):
                return check_innocent(model)

    with contextlib.ExitStack() as stack:
        models = []
        for transport in ("ring", "grpc"):
            with monkeypatch.context() as patch:
                patch.setenv("SHUNTER_TRANSPORT", transport)
                client = stack.enter_context(shunter.connect(scene.victim.daemon.address))
                assert client.local == (transport == "ring")
            for device in (scene.victim, scene.other):
                models.append(client.model("innocent").using(device=device.name))
                check_innocent(models[-1])
        threads = stack.enter_context(ThreadPoolExecutor(len(models)))
        callers = [threads.submit(keep_calling, model) for model in models]
        try:
            yield
        finally:
            stop.set()
        for caller in callers:
            caller.result()


@pytest.mark.parametrize(
    ("kind", "fault"), [(kind, fault) for kind, faults in FAULTS.items() for fault in faults]
)
def test_a_fault_costs_one_worker_and_no_bystander_notices(
    scene_for, kind, fault, monkeypatch, request
):
    scene = scene_for(kind)
    victim, client = scene.victim, scene.victim.client
    # Loading it again forgives the last fault.
    guilty = client.load(scene.guilty_file, name="guilty", device=victim.name)
    given = scene.input_to_hang(guilty) if fault == "hang" else milliseconds(0)
    time_there, y = client.upload(victim.name, given), client.zeros(victim.name, [], np.uint32)
    kept, queue = client.upload(victim.name, X), client.queue(victim.name)
    never, owed = client.timeline(), client.timeline()
    entry = {"segfault": "segfault", "lost_device": "lose"}.get(fault, "linger")
    restarts, other_worker = (
        victim.metric("worker_restarts_total"),
        scene.other.describe().worker_pid,
    )
    if scene.has_spare:
        victim.await_spare()

    with bystanders(scene, monkeypatch):
        worker = victim.describe().worker_pid
        started = time.monotonic() + WATCHDOG_SECONDS * (fault == "hang")
        submission = queue.call(
            guilty.using(entry=entry),
            [time_there],
            [y],
            wait=[(never, 1)] * (fault == "kill"),
            signal=[(owed, 1)],
        )
        if fault == "kill":
            client.queue(victim.name).barrier().wait(PATIENCE)
            started = time.monotonic()
            victim.kill()
        with pytest.raises(shunter.Error):
            submission.wait(PATIENCE)
        check_innocent(scene.innocent)
        first = 1000 * (time.monotonic() - started)
        scene.multiply()
        library = 1000 * (time.monotonic() - started)
        eventually(lambda: victim.daemon.log.count(f"{victim.name} has a new worker") > restarts)
        parts = re.findall(r"has a new worker, after \d+ ms \((.*)\)", victim.daemon.log)[-1]
        row = scene.kind, fault, first, library, parts
        request.node.user_properties.append(("recovery", row))
        print(f"{scene.kind}, {fault}: answers after {first:.0f} ms, gemm after {library:.0f} ms")

    for attempt in (submission.wait, functools.partial(owed.wait, 1)):
        with fails(*FAILURES[fault]):
            attempt(PATIENCE)
    assert victim.describe().worker_pid not in (0, worker)
    assert victim.metric("worker_restarts_total") == restarts + 1
    assert scene.other.describe().worker_pid == other_worker
    assert victim.daemon.get("/readyz")[0] == 200

    if fault == "kill":
        assert y.numpy() == 0
    else:
        with fails("DATA_LOSS", "suspect"):
            y.numpy()
    if scene.kind.startswith("vulkan") and fault in ("hang", "lost_device"):
        with fails("DATA_LOSS", "suspect"):
            kept.numpy()
        kept.write(X)
    # The old queue and buffers serve the new worker.
    outputs = client.zeros(victim.name, X.shape, X.dtype), client.upload(victim.name, 0 * WEIGHT)
    queue.call(scene.innocent, [kept], outputs).wait(PATIENCE)
    np.testing.assert_array_equal(outputs[0].numpy(), X)
    np.testing.assert_array_equal(outputs[1].numpy(), WEIGHT)
