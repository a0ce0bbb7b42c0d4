"""Pretrained models from the Hugging Face hub do their jobs on real inputs, through gRPC."""

import os
import re
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest
import shunter.compile
import skimage.data
import timm
import torch
import transformers

from tests.support.gpu import loaded, needs_gpu
from tests.support.networks import relative_error

pytestmark = needs_gpu

# Photographs that ship with scikit-image, and the ImageNet classes that describe them.
PHOTOGRAPHS = {
    "chelsea": {"tabby", "tiger cat", "Egyptian cat"},
    "coffee": {"espresso", "cup"},
    "camera": {"tripod"},
}

# Each is closest in meaning to its neighbour in the same pair.
SENTENCES = [
    *("A man is playing a guitar on stage.", "The musician performs a song at a concert."),
    *("How do I reset my password?", "I forgot my login details and cannot get into my account."),
    *("Heavy rain is expected tomorrow.", "The forecast says storms."),
]


@pytest.fixture
def over_grpc(monkeypatch):
    monkeypatch.setenv("SHUNTER_TRANSPORT", "grpc")


def test_resnet18_labels_photographs(shared_daemon, tmp_path, over_grpc):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photographs = [PIL.Image.fromarray(getattr(skimage.data, name)()) for name in PHOTOGRAPHS]
    images = torch.stack([prepare(photograph.convert("RGB")) for photograph in photographs])
    with torch.no_grad():
        expected = model(images)

    path = tmp_path / "resnet18.shunt"
    shunter.compile.from_torch(model.half(), images.half(), path, dimensions={"batch": (1, 64)})
    with loaded(shared_daemon, path) as module:
        logits = module(images.half())

    classes = timm.data.ImageNetInfo()
    labels = [classes.index_to_description(int(i)).split(",")[0] for i in logits.argmax(1)]
    print(labels, relative_error(logits, expected))
    assert relative_error(logits, expected) < 1e-2
    assert logits.argmax(1).tolist() == expected.argmax(1).tolist()
    assert all(label in right for label, right in zip(labels, PHOTOGRAPHS.values(), strict=True))


class Embedder(torch.nn.Module):
    """The encoder with the mean pooling and normalisation that its model card prescribes."""

    def __init__(self, name):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state.float()
        return torch.nn.functional.normalize((tokens * attention_mask[..., None]).sum(1))


def test_minilm_embeds_sentences(shared_daemon, tmp_path, over_grpc):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    inputs = tokens["input_ids"], tokens["attention_mask"]
    model = Embedder(name).eval()
    with torch.no_grad():
        expected = model(*inputs)

    path = tmp_path / "minilm.shunt"
    dimensions = {"batch": (1, 64), "sequence": (2, 256)}
    shunter.compile.from_torch(model.half(), inputs, path, dimensions=dimensions)
    with loaded(shared_daemon, path) as module:
        embeddings = torch.tensor(module(*inputs))

    print(relative_error(embeddings, expected))
    assert relative_error(embeddings, expected) < 1e-2
    nearest = (embeddings @ embeddings.T).fill_diagonal_(-1).argmax(1)
    assert nearest.tolist() == [1, 0, 3, 2, 5, 4]


@pytest.mark.parametrize(("index", "answer"), [(0, "Egyptian cat"), (1, "1")])
def test_example_in_the_readme(index, answer, shared_daemon, tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    example = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[index]
    environment = os.environ | {"SHUNTER_ADDRESS": shared_daemon.address}
    command = [sys.executable, "-c", example]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert printed.strip() == answer
