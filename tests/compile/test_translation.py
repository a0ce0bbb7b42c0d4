"""Compiled models give PyTorch's results when their modules are emulated on the CPU."""

import pytest
import torch
from torch import nn

from tests.compile.emulator import Emulator
from tests.support.networks import Apply, Case, network
from tests.support.small_models import SMALL_MODELS, hooked_layers


@pytest.fixture
def emulate(tmp_path):
    """Compiles a case, checks its results at each of its shapes, and returns the module."""

    def compile_and_check(case):
        model = case.model()
        with Emulator() as module:
            case.compile(model, tmp_path / "model.shunt", architectures=["sm_90"])
        case.check(model, module)
        return module

    return compile_and_check


# The rest have tests of their own below, or are bf16.
@pytest.mark.parametrize(
    "name",
    [
        "awkward_outputs",
        "masks_f32",
        "products",
        "encoder_f64",
        "convolutions_f16",
        "convolutions_f32",
        "any_image_size",
        "one_and_three_axes",
        "indexing",
        "fixed_shapes",
    ],
)
def test_small_model_matches_pytorch(name, emulate):
    emulate(SMALL_MODELS[name])


def test_only_a_mask_that_is_causal_at_every_length_becomes_the_flag(emulate):
    calls = emulate(SMALL_MODELS["masks_f16"]).commands("attention")
    padding, triangle, window, additive, flagged = (("bias" in c, c["causal"]) for c in calls)
    assert padding == window == additive == (True, False)
    assert triangle == flagged == (False, True)


def test_a_hook_changes_its_own_result_and_nothing_else(emulate):
    module, reached = emulate(SMALL_MODELS["empty_hooks"]), []
    module.splice = lambda name, tensor: (reached.append(name), tensor.copy_(tensor.flip(1) * 2))
    changed = hooked_layers(lambda tensor, _: tensor.flip(1) * 2)
    changed.check(changed.model(), module)
    assert set(reached) == {"input", "turned", "hidden"}
    assert not module.commands("copy")


def test_most_specific_program_is_chosen(emulate):
    module = emulate(SMALL_MODELS["specialized"])
    assert module.program(batch=1, sequence=16) is module.programs[0]
    assert module.program(batch=1, sequence=15) is module.programs[1]
    assert module.program(batch=2, sequence=16) is module.programs[2]


def test_resnet_needs_kernels_only_for_its_input_and_pooling(emulate):
    assert len(emulate(network("resnet50", tiny=True)).commands("dispatch")) == 3


def test_vit_has_fused_attention_without_a_mask(emulate):
    calls = emulate(network("vit_b16", tiny=True)).commands("attention")
    assert ["bias" in call for call in calls] == [False, False]


def test_bert_has_four_products_a_layer_and_keeps_exact_gelu(emulate):
    module = emulate(network("bert_base", tiny=True))
    layer = ["identity", "identity", "gelu", "identity"]
    assert [call["activation"] for call in module.commands("gemm")] == [*layer, *layer, "identity"]
    assert len({call["bias"]["buffer"] for call in module.commands("attention")}) == 1


def test_gpt2_has_causal_attention_and_fused_gelu(emulate):
    module = emulate(network("gpt2", tiny=True))
    assert [("bias" in c, c["causal"]) for c in module.commands("attention")] == [(False, True)] * 2
    assert [call["activation"] for call in module.commands("gemm")].count("gelu_tanh") == 2


def test_sizes_past_32_bits_get_a_program_with_wide_indices(emulate):
    module = emulate(
        Case(
            lambda: Apply(torch.neg),
            lambda batch: (torch.randn(batch, 1024),),
            {"batch": (0, 2**22)},
            [(2,), (1,), (3,)],
        )
    )

    def count_type(batch):
        (command,) = module.program(batch=batch)["commands"]
        return next(iter(command["dispatch"]["arguments"][2]))

    assert [count_type(2**21 - 1), count_type(2**21), count_type(2**22)] == ["i32", "i64", "i64"]


def test_long_scan_clears_its_workspace(tmp_path):
    case = Case(
        lambda: Apply(lambda x: x.cumsum(0)), lambda: (torch.randn(2**20),), {}, [()], torch.float32
    )
    with Emulator() as module:
        case.compile(case.model(), tmp_path / "scan.shunt", architectures=["sm_90"])
    ((fill,), (dispatch,)) = module.commands("fill"), module.commands("dispatch")
    assert {"write": fill["to"]} in dispatch["arguments"]


def test_embedding_index_out_of_range_gives_nan(emulate):
    case = Case(lambda: nn.Embedding(5, 4), lambda: (torch.tensor([0, 1, 2, 4]),), {}, [()])
    (rows,) = emulate(case)(torch.tensor([-1, 4, 5, 2**40]))
    assert rows.isnan().all(1).tolist() == [True, False, True, True]


def _index_in_every_way(x, at):
    rows = at[:, None].expand(-1, 3)
    return (
        x[at],
        x.index_select(0, at),
        x.gather(0, rows),
        x.index_put((at,), x[:2]),
        x.index_add(0, at, x[:2]),
        x.scatter(0, rows, 1.0),
        x.scatter_add(0, rows, x[:2]),
    )


def test_other_indices_out_of_range_are_clamped(emulate):
    x = torch.randn(4, 3)
    module = emulate(
        Case(
            lambda: Apply(_index_in_every_way),
            lambda: (x, torch.tensor([2, 1])),
            {},
            [()],
            torch.float32,
        )
    )
    expected = _index_in_every_way(x, torch.tensor([0, 3]))
    torch.testing.assert_close(module(x, torch.tensor([-5, 2**40])), expected)
