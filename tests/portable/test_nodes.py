"""A seeded sample of ONNX's node tests, and those that show IREE's faults. survey.py runs all."""

import functools

import pytest

from tests.portable import node_cases
from tests.support import vulkan

SAMPLE = 40
# Of the sample, on each device. Refusing more would be a regression.
LEAST_RUN = 20
REPAIRED = """argmax_keepdims_random bitshift_right_int8_shift_ge_width matmulinteger
    dynamicquantizelinear_zero_input hammingwindow_alpha_beta l2normalization_axis_0
    logsoftmax_axis_0_expanded lrn_float16_large_values mod_float_edge_cases_fmod_0_float32
    qlinearmatmul_2D_int8_float16 sce_mean_weight shape_start_1_end_2
    spacetodepth_crd_mode_example dynamicquantizelinear center_crop_pad_crop_and_pad"""
BEYOND_REPAIR = """det_2d gridsample_nearest lstm_with_peepholes qlinearmatmul_3D_uint8_float32
    constant_pad_negative_pads scatter_elements_mean_integer"""


@functools.cache
def cases():
    return {case.name.removeprefix("test_"): case for case in node_cases.sample()}


@pytest.fixture(params=["cpu", "vulkan"])
def judge(request, client, tmp_path):
    if request.param == "vulkan" and not vulkan.survey().devices:
        pytest.skip(f"no Vulkan: {vulkan.survey().problem}")
    return lambda name: node_cases.judge(cases()[name], client, f"{request.param}:0", tmp_path)


def test_each_of_a_sample_passes_or_is_refused_by_name(judge):
    verdicts = {name: judge(name) for name in list(cases())[:SAMPLE]}
    assert not {name: v.detail for name, v in verdicts.items() if v.outcome == node_cases.WRONG}
    assert sum(v.outcome != node_cases.REFUSED for v in verdicts.values()) >= LEAST_RUN


@pytest.mark.parametrize("name", REPAIRED.split())
def test_a_fault_is_repaired(judge, name):
    assert judge(name) == node_cases.Verdict(node_cases.PASSES)


@pytest.mark.parametrize("name", BEYOND_REPAIR.split())
def test_a_fault_is_refused(judge, name):
    assert judge(name).outcome == node_cases.REFUSED
