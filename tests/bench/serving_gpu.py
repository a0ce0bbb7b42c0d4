"""What dynamic batching gains on a GPU: many batch-1 clients of ResNet-50 against one."""

import functools

import numpy as np

from tests.bench.models import compile_module
from tests.bench.rig import compare, take_turns
from tests.bench.serving_load import Workload
from tests.support.daemon import Daemon
from tests.support.kserve import grpc_client, infer
from tests.support.repository import Repository

CLIENTS = 32
MODEL = "resnet50"


def workload_of(daemon):
    """Each image must get in a batch what it gets alone."""
    images = np.random.default_rng(0).normal(size=(CLIENTS, 1, 224, 224, 3)).astype(np.float16)
    with grpc_client(daemon) as client:
        metadata = client.get_model_metadata(MODEL)
        output = metadata.outputs[0].name
        requests = [{metadata.inputs[0].name: image} for image in images]
        samples = [(each, infer(client, MODEL, each).as_numpy(output)) for each in requests]
    tolerance = 1e-2 * float(np.abs(samples[0][1]).max())
    # Random bytes would be full of NaNs as f16.
    return Workload(output, samples, tolerance, 1000, ("--input-data", "zero"))


def measure(directory):
    repository = Repository(directory / "models")
    module = compile_module(MODEL, "specialized", directory)
    repository.add(MODEL, module, f"max_batch_size: {CLIENTS} dynamic_batching {{}}")
    flags = ["--devices", "cuda", "--allow-system-shared-memory", *repository.flags]
    figures = {}
    with Daemon(directory / "daemon", flags) as daemon:
        load = functools.partial(workload_of(daemon).measure, daemon, MODEL)
        for key, label, memory in (
            ("batching_speedup", "inline", "none"),
            ("shared_memory_batching_speedup", "shared memory", "system"),
        ):
            options = {"flags": ("--shared-memory", memory)}
            many, one = take_turns(*(functools.partial(load, n, **options) for n in (CLIENTS, 1)))
            label = f"ResNet-50, {label}: {CLIENTS} clients / 1"
            figures[key] = compare(label, many["rate"], one["rate"], "4.00", "/s")
    return figures
