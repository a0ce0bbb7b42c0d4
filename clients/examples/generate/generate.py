"""Continues a text with GPT-2, greedily, in one submission to a running daemon."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import shunter
import torch
import transformers
from program import Parts
from shunter.compile import CompileError


def generate(daemon: shunter.Daemon, options: argparse.Namespace, folder: Path) -> None:
    usable = {each.name: each.target for each in daemon.devices() if each.target != "vulkan"}
    device = options.device or next(iter(usable), "")
    if device not in usable:
        raise ValueError(f"the daemon's CPU and CUDA devices are {list(usable)}, not {device!r}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    prompt = np.array(tokenizer.encode(options.prompt), np.int32)
    if not 0 < len(prompt) < options.context:
        raise ValueError(
            f"the prompt has {len(prompt)} tokens; --context allows 1 to {options.context - 1}"
        )
    if options.tokens < 1:
        raise ValueError(f"--tokens is {options.tokens}; expected at least 1")

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    parts = Parts(model, options.context, usable[device], folder)
    parts.compile_prefill()
    parts.compile_step()
    parts.pack_record()
    program = daemon.load(parts.join(folder / "generate.shunt", options.stream), device=device)

    inputs = prompt, np.int32(tokenizer.eos_token_id), np.int32(min(options.tokens, parts.context))
    if options.stream:
        streamer = transformers.TextStreamer(tokenizer)
        streamer.put(prompt)
        program(*inputs, attach={"emit": lambda token: streamer.put(token.reshape(1))})
        streamer.end()
    else:
        print(tokenizer.decode([*prompt, *program(*inputs)["tokens"]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The first trains on the line")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most to add")
    parser.add_argument("--context", type=int, default=256, help="the most, with the prompt's")
    parser.add_argument("--stream", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--device", help="default: the daemon's first")
    parser.add_argument("--address", help="default: $SHUNTER_ADDRESS, or 127.0.0.1:8001")
    options = parser.parse_args()
    try:
        with shunter.connect(options.address) as daemon, tempfile.TemporaryDirectory() as folder:
            generate(daemon, options, Path(folder))
    except (shunter.Error, CompileError, OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
