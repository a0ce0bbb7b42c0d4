"""PyTorch models for the CPU and Vulkan."""

import subprocess

import pytest
import torch
from shunter.compile import CompileError, from_torch, hook
from shunter.compile.portable import toolchain
from torch import nn

TARGETS = ["cpu", "vulkan"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.mix = nn.Embedding(20, 16), nn.LayerNorm(16), nn.Linear(16, 48)

    def forward(self, tokens):
        heads = (
            self.mix(self.norm(self.embed(tokens))).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        )
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)


def check(module, model, *inputs):
    with torch.no_grad():
        module.check([each.numpy() for each in inputs], model(*inputs).numpy())


def test_attention_over_a_batch_and_a_sequence(everywhere, path):
    torch.manual_seed(0)
    model, ranges = Block().eval(), {"batch": (1, 8), "sequence": (1, 64)}
    from_torch(model, torch.randint(20, (2, 5)), path, targets=TARGETS, dimensions=ranges)
    module = everywhere(path, TARGETS)
    for shape in ((1, 1), (3, 19)):
        check(module, model, torch.randint(20, shape))


def test_weights_of_every_width_keep_their_values(everywhere, path):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.keep = torch.arange(300) % 3 == 0
            self.terms = [torch.arange(300).to(t) for t in (torch.int8, torch.half, torch.int64)]

        def forward(self, x):
            for term in self.terms:
                x = x * 0.5 + term
            return torch.where(self.keep, x, -x)

    x = torch.randn(300)
    check(everywhere(from_torch(Masked(), x, path, targets=TARGETS), TARGETS), Masked(), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_large_weights_bypass_iree_and_are_still_tiled_once(dtype, everywhere, path, monkeypatch):
    sizes, run = [], toolchain.run
    monkeypatch.setattr(toolchain, "run", lambda code, *r: sizes.append(len(code)) or run(code, *r))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(1001, 531), nn.Linear(531, 1001), nn.Linear(1001, 999))
    model[1].weight = model[0].weight
    tokens = torch.tensor([1000, 0, 7])
    from_torch(model.to(dtype), tokens, path, targets=["cpu"], dimensions={"n": (1, 9)})
    assert max(sizes) < 2**20
    manifest = subprocess.check_output(["shunter", "inspect", "--manifest", path], text=True)
    assert "mmt4d" in manifest
    assert path.stat().st_size < 1.1 * dtype.itemsize * 1001 * (2 * 531 + 999)
    with torch.no_grad():
        expected = model.float()(tokens).to(dtype).numpy()
    tolerance = 1e-3 if dtype == torch.float32 else 0.1
    everywhere(path, ["cpu"]).check([tokens.numpy()], expected, tolerance=tolerance)


def test_inductor_and_iree_share_one_module(client, everywhere, path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval(), torch.randn(3, 8)
    from_torch(model, x, path, targets=["cuda", *TARGETS], dimensions={"batch": (1, 9)})
    assert sorted(client.load(path).info.targets) == ["cpu", "cuda", "vulkan"]
    check(everywhere(path), model, x)


def test_a_size_that_depends_on_data_is_refused(path):
    class Positive(nn.Module):
        def forward(self, x):
            return x.nonzero()

    with pytest.raises(CompileError, match="nonzero"):
        from_torch(Positive(), torch.ones(3), path, targets=TARGETS)


def test_a_hook_is_refused_by_name(path):
    class Hooked(nn.Module):
        def forward(self, x):
            return hook(x + 1, "middle")

    with pytest.raises(CompileError, match=r"shunter\.hook"):
        from_torch(Hooked(), torch.ones(3), path, targets=TARGETS)
