"""Configurations that are written as Triton needs them."""

import numpy as np

from tests.serving.configs import tensor
from tests.support.kserve import call
from tests.support.onnx_models import adds, parse

X = np.array([1, 2], np.float32)


def test_a_scalar_may_be_given_one_axis(grpc, deploy):
    total = parse("(float[n] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")
    model = deploy(total, tensor("input", "x") + tensor("output", "y", dims="1"))
    assert call(grpc, model, X).tolist() == [3]


def test_an_optional_input_keeps_its_initializer(server, grpc, deploy):
    shifts = parse("(float[n] x, float[1] k = {5}) => (float[n] y) { y = Add(x, k) }")
    model = deploy(
        shifts, tensor("input", "x") + tensor("input", "k", "FP32", "1", "optional: true")
    )
    assert call(grpc, model, X).tolist() == [6, 7]
    assert "not honoured: input.optional" in server.log


def test_batching_alone_gets_a_size_only_if_the_model_has_a_batch_axis(grpc, deploy):
    for shape, size in (("[n, 2]", 4), ("[1, 2]", 0)):
        model = deploy(adds(1, shape), "dynamic_batching {}", suffix=str(size))
        assert grpc.get_model_config(model).config.max_batch_size == size
