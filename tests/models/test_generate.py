"""The example in clients/examples/generate gives the tokens that `transformers` does."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import shunter
import torch
import transformers

from tests.compile.emulator import Emulator
from tests.support.errors import fails
from tests.support.gpu import needs_gpu
from tests.support.networks import with_trained_look

sys.path.insert(0, str(Path(__file__).parents[2] / "clients/examples/generate"))

import gpt2
from program import Parts

TARGETS = ["cpu", pytest.param("cuda", marks=needs_gpu)]
CONTEXT = 24
PROMPT = [5, 280, 17, 99, 3]
NO_END = -1


@pytest.fixture(scope="module")
def tiny():
    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "n_positions": 32, "n_embd": 48, "n_layer": 2, "n_head": 3}
    # With the usual small weights it would repeat its last token, whatever the cache held.
    config = transformers.GPT2Config(
        **sizes, initializer_range=0.3, bos_token_id=None, eos_token_id=None
    )
    return with_trained_look(transformers.GPT2LMHeadModel(config)).eval()


def expected(model, prompt, limit):
    tokens = torch.tensor([prompt])
    text = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=limit)
    return text[0, len(prompt) :].tolist()


@pytest.fixture(scope="module", params=TARGETS)
def generate(request, tiny, shared_daemon, tmp_path_factory):
    """Runs the program with and without streaming, and gives the tokens that they agree on."""
    folder = tmp_path_factory.mktemp("generate")
    parts = Parts(tiny, CONTEXT, request.param, folder)
    parts.compile_prefill()
    parts.compile_step()
    parts.pack_record()
    with shunter.connect(shared_daemon.address) as client:
        streaming, silent = (
            client.load(parts.join(folder / f"{stream}.shunt", stream)) for stream in (True, False)
        )

        def run(prompt, end=NO_END, limit=CONTEXT):
            inputs, streamed = (np.int32(prompt), np.int32(end), np.int32(limit)), []
            result = streaming(*inputs, attach={"emit": lambda token: streamed.append(int(token))})
            assert result["tokens"].tolist() == streamed == silent(*inputs)["tokens"].tolist()
            return streamed

        yield run


def test_it_stops_at_the_limit_at_the_end_token_and_when_the_cache_is_full(generate, tiny):
    whole = expected(tiny, PROMPT, CONTEXT - len(PROMPT))
    assert len(set(whole)) > 8
    assert generate(PROMPT) == generate(PROMPT, limit=2**31 - 1) == whole
    for count in (1, 2, 7):
        assert generate(PROMPT, limit=count) == whole[:count]
    for end in (whole[0], whole[9]):
        assert generate(PROMPT, end) == whole[: whole.index(end) + 1]

    # In this test so that the modules are compiled once, however the tests are spread.
    for prompt in ([7], [7, 8], list(range(CONTEXT - 1))):
        assert generate(prompt) == expected(tiny, prompt, CONTEXT - len(prompt))
    for prompt in ([], list(range(CONTEXT))):
        with fails("INVALID_ARGUMENT", "prompt"):
            generate(prompt)


@torch.no_grad()
def test_the_cuda_passes_are_right_and_a_step_copies_nothing(tiny, tmp_path):
    parts = Parts(tiny, CONTEXT, "cuda", tmp_path)
    with Emulator() as prefill:
        parts.compile_prefill()
    with Emulator() as step:
        parts.compile_step()
    cache, prompt = torch.zeros(parts.cache_shape), torch.tensor(PROMPT, dtype=torch.int32)
    token, entries = prefill(prompt)
    cache.view(-1, CONTEXT)[:, : len(PROMPT)] = entries.T
    tokens = [token]
    for position in torch.arange(len(PROMPT), len(PROMPT) + 2, dtype=torch.int32):
        token, entries = step(tokens[-1], position, cache)
        wanted = gpt2.Step(tiny)(tokens[-1], position, cache)["entries"]
        torch.testing.assert_close(entries, wanted, atol=1e-4, rtol=1e-4)
        cache.view(-1, CONTEXT)[:, position] = entries[0]
        tokens.append(token)
    assert [*map(int, tokens)] == expected(tiny, PROMPT, 3)

    # Six for each layer; and the embedding, the logits, two for their maximum, and the entries.
    assert len(step.programs[0]["commands"]) == len(step.commands("dispatch")) <= 6 * 2 + 5
    assert step.contents.weights.keys() == prefill.contents.weights.keys()
    stored = sum(len(weight["data"].content) for weight in step.contents.weights.values())
    assert stored == sum(weight.nbytes for weight in tiny.parameters())


def run_example(daemon, *arguments):
    example = Path(gpt2.__file__).with_name("generate.py")
    command = [sys.executable, example, "--address", daemon.address, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("target", TARGETS)
def test_the_example_continues_a_text_as_distilgpt2_does(target, shared_daemon):
    name, text = "distilbert/distilgpt2", "The first trains on the line"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.encode(text)
    tokens = expected(transformers.AutoModelForCausalLM.from_pretrained(name), prompt, 40)
    done = run_example(shared_daemon, text, "--device", f"{target}:0", "--context", "64")
    assert done.stdout == tokenizer.decode(prompt + tokens) + "\n", done.stderr
