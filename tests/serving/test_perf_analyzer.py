"""Triton's load generator measures the server without any change."""

import json

import pytest

from tests.support import perf_analyzer
from tests.support.kserve import statistics
from tests.support.onnx_models import adds

pytestmark = pytest.mark.skipif(not perf_analyzer.PROGRAM, reason=perf_analyzer.WHY_MISSING)


@pytest.fixture
def profile(server, grpc):
    """Runs it briefly, and checks that the server saw its requests and failed none."""

    def profile(model, *flags, protocol="grpc"):
        before = statistics(grpc, model).inference_stats
        flags = *perf_analyzer.BRIEFLY, *flags
        report = perf_analyzer.profile(server, model, *flags, protocol=protocol, clients=4)
        after = statistics(grpc, model).inference_stats
        assert after.success.count > before.success.count
        assert after.fail.count == before.fail.count
        return report

    return profile


@pytest.mark.parametrize(
    ("protocol", "flags"),
    [
        ("grpc", "--sync -b 2"),
        ("grpc", "--async"),
        ("grpc", "--async --streaming"),
        ("grpc", "--shared-memory system"),
        ("http", "--sync -b 2"),
        ("http", "--async --input-tensor-format json --output-tensor-format json"),
        ("http", "--shared-memory system"),
    ],
)
def test_it_reports_throughput_and_the_servers_times(profile, protocol, flags):
    report = profile("add_sub", *flags.split(), protocol=protocol)
    assert report["Inferences/Second"] > 0
    assert {"Server Queue", "Server Compute Infer", "p99 latency"} <= report.keys()


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_it_validates_the_outputs_of_a_model_without_a_config(profile, deploy, tmp_path, protocol):
    data = {"data": [{"x": [1.0, 2.0]}], "validation_data": [{"y": [2.0, 3.0]}]}
    (tmp_path / "data.json").write_text(json.dumps(data))
    model = deploy(adds(1, "[2]"))
    report = profile(model, "--input-data", tmp_path / "data.json", protocol=protocol)
    assert report["Inferences/Second"] > 0
