"""Well-known networks with seeded random weights, and comparing results with PyTorch's."""

import copy
import dataclasses
from collections.abc import Callable

import numpy as np
import shunter
import shunter.compile
import torch
from torch.utils import _pytree as pytree


@dataclasses.dataclass(frozen=True)
class Case:
    """A model, inputs for any sizes of its dimensions, and the sizes to try."""

    build: Callable[[], torch.nn.Module]
    inputs: Callable[..., tuple[torch.Tensor, ...]]
    dimensions: dict[str, tuple[int, int]]
    # The first is also the example that it is compiled from.
    shapes: list[tuple[int, ...]]
    dtype: torch.dtype = torch.float16
    options: dict = dataclasses.field(default_factory=dict)

    def model(self):
        torch.manual_seed(0)
        return with_trained_look(self.build()).to(self.dtype).eval()

    def arguments(self, shape):
        torch.manual_seed(1 + sum(shape))
        return tuple(t.to(self.dtype) if t.is_floating_point() else t for t in self.inputs(*shape))

    def compile(self, model, path, **options):
        options = {"dimensions": self.dimensions, "progress": False} | self.options | options
        return shunter.compile.from_torch(model, self.arguments(self.shapes[0]), path, **options)

    def check(self, model, call, device="cpu"):
        """Compares `call` with the model, which runs in at least f32, at every shape."""
        tolerance = {torch.float16: 1e-2, torch.bfloat16: 3e-2, torch.float32: 1e-4}
        wide = torch.promote_types(self.dtype, torch.float32)
        reference = copy.deepcopy(model).to(device, wide)
        for shape in self.shapes:
            inputs = self.arguments(shape)
            given = [t.to(device, wide if t.is_floating_point() else t.dtype) for t in inputs]
            with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                expected = [t for t in pytree.tree_leaves(reference(*given)) if t is not None]
            for got, wanted in zip(pytree.tree_leaves(call(*inputs)), expected, strict=True):
                error = relative_error(got, wanted)
                print(f"{shape}: relative error {error:.1e}")
                assert error < tolerance.get(self.dtype, 1e-10), f"{error} at {shape}"


def relative_error(got, expected):
    """The norm of the difference over that of `expected`. NaN if either holds one."""
    if isinstance(got, np.ndarray):
        bits = got.dtype == shunter.bfloat16
        got = torch.tensor(got.view(np.int16)).view(torch.bfloat16) if bits else torch.tensor(got)
    assert got.shape == expected.shape
    got, expected = got.detach().cpu().double(), expected.detach().cpu().double()
    return float((got - expected).norm() / expected.norm().clamp(min=1e-30))


@torch.no_grad()
def with_trained_look(model):
    """Fresh models have zero biases and identity normalisation, which would hide mistakes."""
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.8, 1.6)
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm | torch.nn.LayerNorm):
            module.weight.uniform_(0.6, 1.2)
        if isinstance(getattr(module, "bias", None), torch.nn.Parameter):
            module.bias.normal_(0, 0.05)
    return model


class Apply(torch.nn.Module):
    """Calls `function(*parts, *inputs)`, where the parts are layers and parameters."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.count = len(parts)
        for index, part in enumerate(parts):
            setattr(self, f"part{index}", part)

    def forward(self, *inputs):
        return self.function(*(getattr(self, f"part{i}") for i in range(self.count)), *inputs)


def _tokens(batch, sequence):
    return torch.randint(100, (batch, sequence))


def _padded_tokens(batch, sequence):
    lengths = torch.randint((sequence + 1) // 2, sequence + 1, (batch, 1))
    return _tokens(batch, sequence), (torch.arange(sequence) < lengths).long()


def network(name, tiny=False):
    """The published architecture, or with `tiny` the same design at a size for a CPU."""
    import timm
    import transformers

    size = 32 if tiny else 224
    text = {"batch": (1, 64), "sequence": (1, 512)}
    text_shapes = [(2, 9), (1, 1), (3, 16)] if tiny else [(8, 128), (1, 37), (64, 512), (1, 1)]
    small = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2} if tiny else {}
    wide = {"intermediate_size": 64} if tiny else {}
    words = {"vocab_size": 101} if tiny else {}

    def resnet():
        smaller = {"layers": (2, 1, 1, 1), "channels": (8, 8, 16, 16), "num_classes": 10}
        return timm.create_model("resnet50", **(smaller if tiny else {}))

    def vit():
        config = transformers.ViTConfig(image_size=size, num_labels=1000, **small, **wide)
        return transformers.ViTForImageClassification(config)

    def bert():
        return transformers.BertModel(transformers.BertConfig(**small, **wide, **words))

    def gpt2():
        config = transformers.GPT2Config(
            use_cache=False, bos_token_id=0, eos_token_id=0, **small, **words
        )
        return transformers.GPT2LMHeadModel(config)

    def images(batch):
        return (torch.randn(batch, 3, size, size),)

    image_shapes = [(2,), (1,), (3,)] if tiny else [(8,), (1,), (64,)]
    gpt2_shapes = text_shapes if tiny else [(4, 128), (1, 37), (2, 1024), (3, 1)]
    return {
        "resnet50": Case(resnet, images, {"batch": (1, 64)}, image_shapes),
        "vit_b16": Case(vit, images, {"batch": (1, 64)}, image_shapes),
        "bert_base": Case(bert, _padded_tokens, text, text_shapes),
        "gpt2": Case(
            gpt2, lambda *s: (_tokens(*s),), {"batch": (1, 16), "sequence": (1, 1024)}, gpt2_shapes
        ),
    }[name]


NETWORKS = ("resnet50", "vit_b16", "bert_base", "gpt2")
