"""Puts a model under perf_analyzer's load, having checked its answers."""

import dataclasses
from typing import Any

import numpy as np

from tests.support import perf_analyzer
from tests.support.kserve import grpc_client, start, statistics


@dataclasses.dataclass(frozen=True)
class Workload:
    """`samples` are pairs of a request's inputs and the `output` that it must get."""

    output: str
    samples: list[tuple[dict[str, Any], Any]]
    tolerance: float
    window_milliseconds: int
    flags: tuple[object, ...] = ()

    def check(self, server, model):
        """Sends them all at once, so that they are batched as the load will be."""
        with grpc_client(server) as client:
            futures = [start(client, model, inputs) for inputs, _ in self.samples]
            for future, (_, expected) in zip(futures, self.samples, strict=True):
                got = future.result().as_numpy(self.output)
                np.testing.assert_allclose(got, expected, 0, self.tolerance, strict=True)
            if failed := statistics(client, model).inference_stats.fail.count:
                raise RuntimeError(f"{model} has failed {failed} requests")

    def measure(self, server, model, clients, protocol="grpc", flags=()):
        """Requests per second, and p99 in milliseconds, of closed-loop clients."""
        self.check(server, model)
        flags = "--measurement-interval", self.window_milliseconds, *self.flags, *flags
        report = perf_analyzer.profile(server, model, *flags, protocol=protocol, clients=clients)
        self.check(server, model)
        return {"rate": report["Inferences/Second"], "p99": report["p99 latency"] / 1e3}
