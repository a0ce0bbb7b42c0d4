"""Compiles GPT-2's passes, and joins them into one program that generates a whole text."""

import shutil
import string
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gpt2
import torch
from shunter.compile import Builder, from_torch


@dataclass(frozen=True)
class Parts:
    """Three modules for one target. The prompt and the new tokens together fit in `context`."""

    model: Any
    context: int
    target: str
    folder: Path

    def __post_init__(self) -> None:
        config = self.model.config
        if config.model_type != "gpt2":
            raise ValueError(f"the model is a {config.model_type}; expected a gpt2")
        if config.scale_attn_by_inverse_layer_idx or not config.scale_attn_weights:
            raise ValueError("the model does not scale its attention as GPT-2 does")
        if not 3 <= self.context <= config.n_positions:
            raise ValueError(f"the context is {self.context}; expected 3 to {config.n_positions}")

    @property
    def cache_shape(self) -> list[int]:
        config = self.model.config
        return [config.n_layer, 2, config.n_head, config.n_embd // config.n_head, self.context]

    @property
    def features(self) -> int:
        """The numbers that the cache holds for each token."""
        return int(self.model.config.n_layer * 2 * self.model.config.n_embd)

    def compile_prefill(self) -> None:
        prompt = torch.zeros(min(16, self.context - 1), dtype=torch.int32)
        path, sizes = self.folder / "prefill.shunt", {"n": (1, self.context - 1)}
        from_torch(gpt2.Prefill(self.model), prompt, path, targets=[self.target], dimensions=sizes)

    def compile_step(self) -> None:
        last, position = torch.zeros([], dtype=torch.int32), torch.ones([], dtype=torch.int32)
        inputs = last, position, torch.zeros(self.cache_shape)
        from_torch(gpt2.Step(self.model), inputs, self.folder / "step.shunt", targets=[self.target])

    def pack_record(self) -> None:
        for name in ("record.c", "record.cu"):
            shutil.copy(Path(__file__).with_name(name), self.folder)
        template = string.Template(Path(__file__).with_name("record.txtpb").read_text())
        manifest = template.substitute(context=self.context, features=self.features)
        (self.folder / "record.txtpb").write_text(manifest)
        command = ["shunter", "pack", "record.txtpb", "-o", "record.shunt", "--target", self.target]
        subprocess.run(command, cwd=self.folder, check=True)

    def join(self, path: Path, stream: bool) -> Path:
        """The program makes at least one token, and stops after `end` or `limit` of them."""
        b = Builder({"n": (1, self.context - 1)})
        prompt = b.input("prompt", "i32", ["n"])
        stops = {"end": b.input("end", "i32", []), "limit": b.input("limit", "i32", [])}
        cache, tokens = b.zeros("f32", self.cache_shape), b.zeros("i32", [self.context])
        # These stay on the device. Reading the position would take a new plan for each value.
        kept = {name: b.zeros("i32", []) for name in ("position", "last", "count", "going")}
        kept |= {"cache": cache.reshape([self.features, self.context]), "tokens": tokens}

        def record(results: dict[str, Any]) -> None:
            b.call(self.folder / "record.shunt", results | stops, out=kept)
            if stream:
                b.callback("emit", read=[kept["last"]])

        record(b.call(self.folder / "prefill.shunt", prompt))
        with b.while_(kept["going"], cap=self.context):
            record(b.call(self.folder / "step.shunt", [kept["last"], kept["position"], cache]))
        b.output("tokens", tokens, length="count")
        b.output("count", kept["count"])
        return b.save(path)
