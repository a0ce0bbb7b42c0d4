"""Small models that each reach one corner of the compiler. They run emulated and on a GPU."""

import dataclasses

import torch
from shunter.compile import hook
from torch import nn
from torch.nn import functional

from tests.support.networks import Apply, Case

BATCH = {"batch": (1, 16)}
TEXT = {"batch": (1, 16), "sequence": (1, 64)}
BATCHES = [(2,), (1,), (5,)]
TEXTS = [(2, 9), (1, 1), (1, 16), (3, 1)]


def _normal(*trailing, count=1):
    return lambda *leading: tuple(torch.randn(*leading, *trailing) for _ in range(count))


def _awkward_outputs(weight, x):
    doubled = x * 2
    views = x.transpose(1, 2), doubled[:, 1:], doubled[-1], x[:, :1].expand(-1, 3, -1)
    return x, weight, doubled, doubled, *views, x.sum(), x > 0, None


def _attention(query, key, values, mask=None, **options):
    heads = (t.unflatten(-1, (-1, 16)).transpose(1, 2) for t in (query, key, values))
    return functional.scaled_dot_product_attention(*heads, mask, **options)


def _masks(x, keep):
    positions = torch.arange(x.shape[1], device=x.device)
    distance = positions[:, None] - positions
    return (
        _attention(x, x, x, keep[:, None, None]),
        _attention(x, x, x, distance >= 0),
        # Causal in every example up to 12 tokens.
        _attention(x, x, x, (distance >= 0) & (distance < 12)),
        _attention(x, x, x, -distance.abs().to(x.dtype), scale=0.1),
        _attention(x, x[..., :16], x[..., 16:], is_causal=True, enable_gqa=True),
    )


def _masked_inputs(batch, sequence):
    keep = torch.rand(batch, sequence) < 0.7
    keep[0, 0] = True
    # A sequence that is all padding, for which PyTorch gives zeros.
    keep[1:2] = False
    return torch.randn(batch, sequence, 32), keep


def _products(first, second, shared, x):
    hidden = functional.gelu(first(x), approximate="tanh")
    gram = torch.baddbmm(x @ x.mT, hidden, hidden.mT, beta=0.5, alpha=2)
    residual = functional.relu(second(hidden) + x)
    return gram, residual, x @ shared + shared[0], functional.gelu(x[..., ::2] @ shared[:8])


def _convolutions(stem, norm, grouped, dilated, x):
    hidden = functional.relu(norm(stem(x)))
    return torch.cat([grouped(hidden), dilated(hidden) + hidden], 1)


def _indexing(table, x, indices):
    rows = table(indices)
    updated = x.clone()
    updated[:, 1:3] = rows[:, :2]
    return rows, updated.cumsum(1), x.gather(2, indices[..., None]), x.argmax(-1), x.unfold(2, 4, 2)


def _convolution_parts():
    return (
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.Conv2d(8, 8, 3, padding=2, dilation=2, bias=False),
    )


def _product_parts():
    return nn.Linear(16, 24), nn.Linear(24, 16), nn.Parameter(torch.randn(16, 5))


def hooked_layers(change):
    """With `change` in place of each hook. What a hook was given is used again, unchanged."""

    def forward(first, second, x):
        hidden = first(change(x, "input"))
        turned = change(hidden.relu().T, "turned")
        return second(change(hidden, "hidden")) + hidden[:, :16] + x, turned

    return Case(
        lambda: Apply(forward, *_product_parts()[:2]), _normal(16), BATCH, BATCHES, torch.float32
    )


_ENCODER = Case(
    lambda: nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), _normal(32), TEXT, TEXTS
)
_MASKS = Case(lambda: Apply(_masks), _masked_inputs, TEXT, TEXTS)
_CONVOLUTIONS = Case(
    lambda: Apply(_convolutions, *_convolution_parts()), _normal(3, 9, 12), BATCH, BATCHES
)

SMALL_MODELS = {
    "awkward_outputs": Case(
        lambda: Apply(_awkward_outputs, nn.Parameter(torch.randn(3, 5))),
        _normal(4, 6),
        {"batch": (1, 16)},
        BATCHES,
        torch.float32,
    ),
    "masks_f16": _MASKS,
    "masks_f32": dataclasses.replace(_MASKS, dtype=torch.float32),
    "products": Case(lambda: Apply(_products, *_product_parts()), _normal(16), TEXT, TEXTS),
    "encoder_with_padding": Case(
        lambda: Apply(lambda layer, x: layer(x, None, x[..., 0].cumsum(1) > 9), _ENCODER.build()),
        _normal(32),
        TEXT,
        TEXTS,
    ),
    "encoder_f64": dataclasses.replace(_ENCODER, dtype=torch.float64),
    "encoder_bf16": dataclasses.replace(_ENCODER, dtype=torch.bfloat16),
    "convolutions_f16": _CONVOLUTIONS,
    "convolutions_f32": dataclasses.replace(_CONVOLUTIONS, dtype=torch.float32),
    "convolutions_bf16": dataclasses.replace(_CONVOLUTIONS, dtype=torch.bfloat16),
    "any_image_size": Case(
        _CONVOLUTIONS.build,
        lambda height, width: (torch.randn(2, 3, height, width),),
        {"height": (5, 64), "width": (5, 64)},
        [(9, 12), (5, 5), (16, 7)],
        options={"axes": {"inputs_0": [None, None, "height", "width"]}},
    ),
    "one_and_three_axes": Case(
        lambda: Apply(
            lambda line, volume, x: (line(x.flatten(2)).relu(), volume(x)),
            nn.Conv1d(4, 8, 3, stride=2),
            nn.Conv3d(4, 8, 2),
        ),
        _normal(4, 3, 4, 5),
        BATCH,
        BATCHES,
    ),
    "indexing": Case(
        lambda: Apply(_indexing, nn.Embedding(8, 8)),
        lambda batch: (torch.randn(batch, 4, 8), torch.randint(8, (batch, 4))),
        BATCH,
        BATCHES,
        torch.float32,
    ),
    "specialized": dataclasses.replace(
        _ENCODER, options={"specialize": [{"batch": 1}, {"batch": 1, "sequence": 16}]}
    ),
    "empty_hooks": hooked_layers(hook),
    "fixed_shapes": Case(lambda: nn.Linear(7, 3), _normal(1, 7), {}, [()], torch.float32),
}
