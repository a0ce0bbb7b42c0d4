"""A daemon under steady work of every kind: by rings and by KServe, batched, queued and failing."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import shunter

from tests.serving.configs import x_to_y
from tests.support import kserve
from tests.support.daemon import Daemon
from tests.support.onnx_models import adds, looks_up
from tests.support.repository import Repository
from tests.support.wire import Wire

BATCHED = x_to_y("FP32", "4", 8) + "dynamic_batching { max_queue_delay_microseconds: 2000 }"


def connect(daemon, tenant):
    return shunter.connect(daemon.address, token=daemon.token(tenant))


def infer(daemon, client, model, x):
    headers = {"authorization": f"Bearer {daemon.token('web')}"}
    return kserve.call(client, model, x, headers=headers)


@contextlib.contextmanager
def named_session(daemon, name, tenant=None):
    wire = Wire(daemon.address, tenant and daemon.token(tenant))
    events = wire.stream("OpenSession", [{"client_name": name}], timeout=600)
    try:
        yield next(events).session
    finally:
        events.cancel()


@contextlib.contextmanager
def repeating(*actions):
    """Does each again and again, on a thread of its own."""
    stop = threading.Event()

    def repeat(action):
        while not stop.wait(0.01):
            action()

    with ThreadPoolExecutor(len(actions)) as threads:
        running = [threads.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            stop.set()
        for each in running:
            each.result()


@contextlib.contextmanager
def loaded_daemon(directory, sample_module, batched_name="batched"):
    """Its tenants are `web` and `batch`. One submission waits for a signal that never comes."""
    repository = Repository(directory / "models")
    repository.add(batched_name, adds(1, "[n, 4]"), BATCHED)
    repository.add("lookup", looks_up())
    flags = ["--devices", "cpu", "--drain", "0", *repository.flags]
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        daemon = enter(Daemon(directory / "daemon", flags, tenants={"web": {}, "batch": {}}))
        local, remote = enter(connect(daemon, "batch")), enter(kserve.grpc_client(daemon))
        model, queue = local.load(sample_module, name="sample"), local.queue("cpu:0")
        x, y = (local.zeros("cpu:0", [1 << 16], np.float32) for _ in "xy")
        held = [queue.allocate(1 << 20), local.timeline(), local.queue("cpu:0", 7)]
        held.append(held[2].barrier(wait=[(held[1], 1)]))

        def fail():
            with kserve.rejected():
                infer(daemon, remote, "lookup", np.array([[9]]))

        def call():
            assert infer(daemon, remote, batched_name, np.ones((2, 4), np.float32)).sum() == 16

        enter(repeating(lambda: queue.call(model, [x], [y]).wait(), call, call, fail))
        yield daemon
