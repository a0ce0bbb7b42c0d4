"""The two passes of GPT-2, as plain PyTorch on the weights of a `transformers` model.

Each gives the likeliest next token, and the keys and values of the tokens that it took. Neither
writes the cache, which is [layers, 2, heads, depth, positions].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# From a layer's number, and its queries, keys and values as [tokens, heads, depth].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Pass(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.body, self.head = model.transformer, model.lm_head

    def predict(self, tokens: Tensor, positions: Tensor, attend: Attend) -> dict[str, Tensor]:
        x = self.body.wte(tokens) + self.body.wpe(positions)
        entries = []
        for layer, block in enumerate(self.body.h):
            parts = block.attn.c_attn(block.ln_1(x)).unflatten(1, (3, block.attn.num_heads, -1))
            entries.append(parts[:, 1:].flatten(1))
            x = x + block.attn.c_proj(attend(layer, *parts.unbind(1)).flatten(1))
            x = x + block.mlp(block.ln_2(x))
        logits = self.head(self.body.ln_f(x[-1][None]))
        return {"token": argmax(logits[0]), "entries": torch.cat(entries, 1)}


class Prefill(Pass):
    def forward(self, prompt: Tensor) -> dict[str, Tensor]:
        def attend(_: int, *parts: Tensor) -> Tensor:
            query, key, value = (part.transpose(0, 1) for part in parts)
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            return mixed.transpose(0, 1)

        return self.predict(prompt, torch.arange(prompt.shape[0], device=prompt.device), attend)


class Step(Pass):
    def forward(self, last: Tensor, position: Tensor, cache: Tensor) -> dict[str, Tensor]:
        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = cache[layer]
            here = torch.arange(keys.shape[-1], device=keys.device) == position
            keys = torch.where(here, key[..., None], keys)
            values = torch.where(here, value[..., None], values)
            return attend_up_to(position, query, keys, values)

        return self.predict(last[None], position[None], attend)


def attend_up_to(position: Tensor, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Sums, unlike products, fuse with what feeds them, so this is two kernels and no copy."""
    scores = (query[..., None] * keys).sum(-2, keepdim=True) * query.shape[-1] ** -0.5
    later = torch.arange(keys.shape[-1], device=keys.device) > position
    return (scores.masked_fill(later, -torch.inf).expand_as(values).softmax(-1) * values).sum(-1)


def argmax(logits: Tensor, width: int = 256) -> Tensor:
    """In two rounds, since a GPU would give one long search to a single block."""
    rows = functional.pad(logits, (0, -len(logits) % width), value=-torch.inf).view(-1, width)
    best, columns = rows.max(1)
    row = best.argmax(0, keepdim=True)
    return (row * width + columns.gather(0, row))[0].int()
