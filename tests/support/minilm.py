"""all-MiniLM-L6-v2, as it is published in ONNX."""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

NAME = "Xenova/all-MiniLM-L6-v2"
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
OUTPUT = "last_hidden_state"
# Each is closest in meaning to its neighbour in the same pair.
SENTENCES = [
    *("The dog chased a ball across the park.", "A puppy is playing fetch outside."),
    *("Interest rates went up again.", "The central bank has made borrowing more expensive."),
]


def download(file: str = "onnx/model.onnx") -> Path:
    return Path(hf_hub_download(NAME, file))


def encode():
    """The inputs for SENTENCES."""
    # The serving benchmark has no tokenizers.
    import tokenizers

    encoded = tokenizers.Tokenizer.from_file(str(download("tokenizer.json"))).encode_batch(
        SENTENCES
    )
    fields = zip(INPUTS, ("ids", "attention_mask", "type_ids"), strict=True)
    return {name: np.array([getattr(each, field) for each in encoded]) for name, field in fields}


def nearest(tokens, inputs):
    """For each sentence, which other is closest to it."""
    embeddings = (tokens * inputs["attention_mask"][..., None]).sum(1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    return (embeddings @ embeddings.T - 2 * np.eye(len(tokens))).argmax(1).tolist()
