"""A seeded sample of ONNX's node tests. survey.py runs them all."""

import functools

import pytest

from tests.portable import node_cases
from tests.support import vulkan

SAMPLE = 40
# Of the sample, on each device. Refusing more would be a regression.
LEAST_RUN = 20


@functools.cache
def cases():
    return node_cases.sample(SAMPLE)


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_each_passes_or_is_refused_by_name(target, client, tmp_path):
    if target == "vulkan" and not vulkan.survey().devices:
        pytest.skip(f"no Vulkan: {vulkan.survey().problem}")
    verdicts = {c.name: node_cases.judge(c, client, f"{target}:0", tmp_path) for c in cases()}
    assert not {name: v.detail for name, v in verdicts.items() if v.outcome == node_cases.WRONG}
    assert sum(v.outcome != node_cases.REFUSED for v in verdicts.values()) >= LEAST_RUN
